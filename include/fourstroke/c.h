/* Fourstroke's C interface: exact attention for engines, in C99. This header needs no other of ours.
 *
 *     once a step:    fourstroke_plan_create(&description, &plan)
 *     for each layer: fourstroke_write_kv(&write), then fourstroke_run(plan, &arguments)
 *     at the end:     fourstroke_plan_destroy(plan)
 *
 * Errors. Every call that can fail returns a status, and no exception leaves the library. After a failure nothing has
 * been written, and fourstroke_last_error() says why.
 *
 * Structs. Each struct that can grow begins with its own size. Set that to sizeof, and zero whatever you do not use:
 * zero and NULL always mean "absent" or "the default". In C99 that is `fourstroke_x x = {.size = sizeof x, ...}`.
 * Fields are only ever appended, so a program keeps working with every later library. An older library takes a longer
 * struct if all that it does not know is zero, and refuses it otherwise.
 *
 * Memory and threads. No pointer is kept after a call returns, and every call may be made from any thread.
 */
#ifndef FOURSTROKE_C_H
#define FOURSTROKE_C_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C. */

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(_WIN32) && defined(FOURSTROKE_EXPORTS)
#define FOURSTROKE_API __declspec(dllexport)
#elif defined(__GNUC__)
#define FOURSTROKE_API __attribute__((visibility("default")))
#else
#define FOURSTROKE_API
#endif

/* ---- Statuses and versions ---- */

typedef int32_t fourstroke_status;
enum {
  FOURSTROKE_OK = 0,
  FOURSTROKE_INVALID_ARGUMENT = 1, /* Also an option that the backend does not take. */
  FOURSTROKE_WRONG_TYPE = 2,
  FOURSTROKE_OUT_OF_MEMORY = 3,
  FOURSTROKE_INTERNAL_ERROR = 4
};

/* The message of this thread's last failure, or "". It lasts until this thread's next failure. */
FOURSTROKE_API const char* fourstroke_last_error(void);

/* The release of the library, such as "0.1.0". */
FOURSTROKE_API const char* fourstroke_version(void);

/* ---- Tensors ---- */

/* The numbers of DLPack's DLDeviceType. Memory that CUDA has pinned counts as the CPU's, and managed memory as a
 * device's. */
enum { FOURSTROKE_CPU = 1, FOURSTROKE_CUDA = 2, FOURSTROKE_CUDA_HOST = 3, FOURSTROKE_CUDA_MANAGED = 13 };

typedef struct fourstroke_device {
  int32_t device_type;
  int32_t device_id;
} fourstroke_device;

/* The numbers of DLPack's DLDataTypeCode. */
enum {
  FOURSTROKE_INT = 0,          /* 32 or 64 bits for lengths and indices, 8 for codes. */
  FOURSTROKE_UINT = 1,         /* 8 bits, for codes and MX scales. */
  FOURSTROKE_FLOAT = 2,        /* 16 or 32 bits; 64 for masks, slopes, sinks and the reference backend. */
  FOURSTROKE_BFLOAT = 4,       /* 16 bits. */
  FOURSTROKE_BOOL = 6,         /* 8 bits. */
  FOURSTROKE_FLOAT8_E4M3 = 10, /* 8 bits, without infinities. */
  FOURSTROKE_FLOAT8_E8M0 = 14  /* 8 bits. */
};

typedef struct fourstroke_dtype {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes; /* 1. */
} fourstroke_dtype;

/* DLPack's DLTensor, field for field, so it has no size and never grows. */
typedef struct fourstroke_tensor {
  void* data;
  fourstroke_device device;
  int32_t ndim; /* At most 4. */
  fourstroke_dtype dtype;
  const int64_t* shape;
  const int64_t* strides; /* In elements, and of any sign. NULL: contiguous and row-major. */
  uint64_t byte_offset;
} fourstroke_tensor;

enum {
  FOURSTROKE_PLAIN = 0,
  FOURSTROKE_MXFP8 = 1,
  FOURSTROKE_INT8 = 2,
  FOURSTROKE_FP8_E4M3 = 3,
  FOURSTROKE_Q8_0 = 4, /* ggml's blocks, as rows of bytes. */
  FOURSTROKE_Q4_0 = 5
};

/* Says that a tensor holds codes, and how to read them. docs/formats.md defines the formats. */
typedef struct fourstroke_quantization {
  size_t size;
  const fourstroke_tensor* scales;      /* They broadcast to the codes. None for q8_0 and q4_0. */
  const fourstroke_tensor* zero_points; /* Only for asymmetric int8. */
  int64_t head_dim;                     /* Default: as many values as a row of codes holds. */
  int32_t format;
  fourstroke_dtype dtype; /* Of the values that the codes stand for. Default: float32. */
} fourstroke_quantization;

/* The order of axes: batch, sequence, head, head_dim. THD packs the tokens of all sequences along one axis. */
enum { FOURSTROKE_BSHD = 0, FOURSTROKE_BHSD = 1, FOURSTROKE_THD = 2 };

/* ---- Attention of the caller's own design, on the CPU. docs/programmable.md has examples. ---- */

/* Some rows of one sequence against some of its keys. An array for the tile has the pair of row r and key k at
 * r * row_stride + k * key_stride. One of the two strides is 1, and which depends on the kernel. */
typedef struct fourstroke_score_tile {
  size_t size;
  int64_t sequence;
  int64_t q_offset;               /* Query i stands at position i + q_offset. */
  const int32_t *heads, *queries; /* Of each row. Queries count from 0 within the sequence. */
  const int32_t* keys;            /* Ascending. */
  int64_t row_count, key_count;
  int64_t row_stride, key_stride;
  /* What the masks and ALiBi are going to add: -INFINITY for a hidden pair. NULL for mask_mod, and if all are 0. */
  const float* bias;
  int32_t worker; /* Below the number of threads. Calls of one run that overlap in time have different workers. */
} fourstroke_score_tile;

/* Several threads call these at once, a pair may come more than once, and they must treat it alike whichever tile it
 * comes in. Each returns 0. Anything else stops the run with FOURSTROKE_INVALID_ARGUMENT, and the outputs then hold
 * anything. Planning only notes which of the first two are set. */
typedef struct fourstroke_mods {
  size_t size;
  void* context;
  /* Before the scores are computed: writes -INFINITY for each hidden pair, and 0 for the others. */
  int32_t (*mask_mod)(void* context, const fourstroke_score_tile* tile, float* bias);
  /* Changes scores after the scale and the soft cap, and before the masks and ALiBi. -INFINITY hides a key. */
  int32_t (*score_mod)(void* context, const fourstroke_score_tile* tile, float* scores);
  /* For the backward pass: multiplies each gradient by the derivative of score_mod at `scores`. A hidden pair has a
   * gradient of 0. Each visible pair comes exactly once with `accumulate` set: that is when to add to the gradients of
   * the mod's parameters. */
  int32_t (*differentiate)(void* context, const fourstroke_score_tile* tile, const float* scores, float* gradients,
                           int32_t accumulate);
} fourstroke_mods;

/* ---- Inputs ---- */

/* The tensors that attention reads, except for the lengths. */
typedef struct fourstroke_inputs {
  size_t size;
  /* Each may have a float type of its own. With a block_table, the batch axis of k and v counts pages. */
  const fourstroke_tensor *q, *k, *v;
  const fourstroke_quantization *q_quantization, *k_quantization, *v_quantization;
  const fourstroke_tensor* mask;         /* Boolean (true = visible) or additive; broadcasts to [B, Hq, Sq, Sk]. */
  const fourstroke_tensor* alibi_slopes; /* [Hq] or [B, Hq]. */
  const fourstroke_tensor* sinks;        /* [Hq]: one more logit in each head's denominator. */
  const fourstroke_tensor* block_table;  /* [B, pages]. */
  const fourstroke_tensor* block_mask;   /* Boolean; broadcasts to [B, Hq, row blocks, key blocks]. */
  /* [B, Sq, n] (THD: [T, n]): the only keys a query sees; negative = unused. For each KV head, [B, Hkv, Sq, n]
   * (THD: [Hkv, T, n]). */
  const fourstroke_tensor* indices;
  const fourstroke_mods* mods;
} fourstroke_inputs;

/* Where the sequences lie. On the CPU these are read when planning. On a CUDA device each run reads them. */
typedef struct fourstroke_lengths {
  size_t size;
  const fourstroke_tensor *cu_seqlens_q, *cu_seqlens_k; /* [B + 1], with THD: where each sequence starts. */
  const fourstroke_tensor *kv_lens, *kv_starts;         /* [B]: the valid keys are kv_starts <= j < kv_lens. */
  const fourstroke_tensor* q_offset; /* [B] or [1]: query i stands at position i + q_offset. Default: keys - queries. */
} fourstroke_lengths;

/* ---- Threads ---- */

typedef void (*fourstroke_job)(void* context, int32_t worker);
typedef struct fourstroke_team fourstroke_team;

/* Whose threads a call runs on. Without one, it takes the library's own. There are three kinds:
 *
 * - `count` is 1: the calling thread alone.
 * - `run` is set: the host's parallel loop. It calls job(context, w) once for each w below `jobs`, in any order and on
 *   any threads, and returns when all have. Jobs never wait for each other.
 * - `team` is set: the host enters on `count` threads, and each makes the same calls in the same order with its own
 *   `index`. A call returns on every thread when its work is done, with the same status. Threads may arrive at
 *   any time, even one after the other. `count` may change only while no thread is inside a call or still due for one.
 *
 * Planning reads only `count`, and is done on one thread. */
typedef struct fourstroke_executor {
  size_t size;
  void (*run)(void* pool, int32_t jobs, fourstroke_job job, void* context);
  void* pool;
  fourstroke_team* team;
  int32_t count;
  int32_t index;
} fourstroke_executor;

/* For up to `capacity` threads. Destroy it when all have left; NULL is allowed there. */
FOURSTROKE_API fourstroke_status fourstroke_team_create(int32_t capacity, fourstroke_team** team);
FOURSTROKE_API fourstroke_status fourstroke_team_destroy(fourstroke_team* team);

/* The number of the library's own threads, for the whole process. */
FOURSTROKE_API fourstroke_status fourstroke_set_num_threads(int32_t count);

/* ---- Plans ---- */

enum {
  FOURSTROKE_FORWARD = 0,
  FOURSTROKE_BACKWARD = 1,          /* The gradients of q, k, v and the sinks. */
  FOURSTROKE_BACKWARD_WITH_MASK = 2 /* And that of an additive mask, which must then keep its shape. */
};

enum {
  FOURSTROKE_EXACT = 0, /* Within the tolerance of the result's type. */
  FOURSTROKE_FAST = 1   /* Products may run on bfloat16 or integer instructions: a relative L2 error of up to 1e-2. */
};

/* One attention call. docs/api.md says what each option means; all restrictions intersect. Where 0 is a value like any
 * other, the field is a pointer. */
typedef struct fourstroke_description {
  size_t size;
  /* Only their shapes, types and strides count, so `data` may be NULL. If k and v begin at one address other than NULL,
   * the plan is for a v that is the first columns of k, as in absorbed MLA, and on CUDA and Ascend its runs may need
   * the same. */
  const fourstroke_inputs* inputs;
  const fourstroke_lengths* lengths;
  const fourstroke_executor* executor;       /* A run uses at most this one's `count` threads. */
  const char* backend;                       /* Default: the fastest for the tensors' device. */
  const double* scale;                       /* Default: 1 / sqrt(head_dim). */
  const int64_t *window_left, *window_right; /* A query at p sees keys p - left to p + right. Default: open. */
  int64_t keep_first;                        /* Keys below this index stay visible outside the window. */
  int64_t chunk;                             /* A query sees only the keys of its own chunk of positions. */
  int64_t block_rows, block_keys;            /* What one element of the block mask covers. */
  double softcap;                            /* A score s becomes softcap * tanh(s / softcap). */
  double dropout_p;
  int32_t pass;
  int32_t layout;
  int32_t causal;
  int32_t out_format;         /* Quantizes each row of the result. */
  fourstroke_dtype out_dtype; /* Default: that of q. */
  int32_t precision;
} fourstroke_description;

/* Immutable, and safe to run from several threads. It holds none of the description's pointers. */
typedef struct fourstroke_plan fourstroke_plan;

/* Whatever the backend does not take is refused here, by name. After a failure, *plan is NULL. */
FOURSTROKE_API fourstroke_status fourstroke_plan_create(const fourstroke_description* description,
                                                        fourstroke_plan** plan);
/* NULL is allowed. */
FOURSTROKE_API fourstroke_status fourstroke_plan_destroy(fourstroke_plan* plan);
FOURSTROKE_API fourstroke_status fourstroke_plan_workspace_bytes(const fourstroke_plan* plan, size_t* bytes);
/* The planner's decisions. The text lasts as long as the plan. */
FOURSTROKE_API fourstroke_status fourstroke_plan_json(const fourstroke_plan* plan, const char** json);

/* ---- Runs ---- */

typedef struct fourstroke_arguments {
  size_t size;
  /* The same tensors as were planned for. q, k and v have the planned shapes and types, with any strides. */
  const fourstroke_inputs* inputs;
  const fourstroke_lengths* lengths;   /* Only on a CUDA device. */
  const fourstroke_tensor* out;        /* The shape of q with the head_dim of v. With out_format, the codes. */
  const fourstroke_tensor* out_scales; /* With an out_format that has scales. */
  const fourstroke_tensor* lse;        /* Optional: float32, natural log, [B, Hq, Sq] (THD: [Hq, T]). */
  /* Where the tensors lie, with any alignment; concurrent runs need one each. With it, a run on the CPU allocates
   * nothing. Without it, the library finds the memory. */
  void* workspace;
  size_t workspace_bytes;
  const fourstroke_executor* executor;
  void* stream;  /* On a CUDA device, the cudaStream_t. The call returns without waiting for it. */
  uint64_t seed; /* With dropout_p, the same seed drops the same weights. */
} fourstroke_arguments;

FOURSTROKE_API fourstroke_status fourstroke_run(const fourstroke_plan* plan, const fourstroke_arguments* arguments);

typedef struct fourstroke_gradients {
  size_t size;
  const fourstroke_tensor *d_out, *d_lse;    /* The loss's gradients with respect to out and, optionally, the lse. */
  const fourstroke_tensor *dq, *dk, *dv;     /* Overwritten. Each has the shape and type of its input. */
  const fourstroke_tensor *d_mask, *d_sinks; /* Optional, float32, overwritten. */
} fourstroke_gradients;

/* `arguments` are those of the forward run, whose out and lse are now read. The workspace is this plan's. */
FOURSTROKE_API fourstroke_status fourstroke_backward(const fourstroke_plan* plan, const fourstroke_arguments* arguments,
                                                     const fourstroke_gradients* gradients);

/* Results for the same queries over disjoint sets of keys, on the CPU or on a CUDA device. */
typedef struct fourstroke_merge_arguments {
  size_t size;
  const fourstroke_tensor *outs, *lses; /* `count` of each. */
  const fourstroke_tensor *out, *lse;   /* They may be one of the parts. The lse is optional. */
  const fourstroke_executor* executor;
  int32_t count;
  int32_t layout;
  void* stream; /* On a CUDA device, a cudaStream_t. */
} fourstroke_merge_arguments;

FOURSTROKE_API fourstroke_status fourstroke_merge(const fourstroke_merge_arguments* arguments);

/* New tokens, converted or quantized into the caller's pages, on the CPU or on a CUDA device. A scale that belongs to
 * one row, and an MX scale, is fitted to the new values. One that several rows share is used as it is. */
typedef struct fourstroke_write_kv_arguments {
  size_t size;
  const fourstroke_tensor *k, *v;           /* [T, Hkv, head_dim]. A latent cache has neither v nor v_pool. */
  const fourstroke_tensor *k_pool, *v_pool; /* As attention takes them with a block_table. */
  const fourstroke_quantization *k_quantization, *v_quantization; /* Of the pools. */
  /* [T]: page * page_size + offset. A negative slot skips its token, and of several tokens for one slot the last stays.
   */
  const fourstroke_tensor* slots;
  const fourstroke_executor* executor;
  int32_t layout;   /* Of the pools. */
  int32_t reserved; /* 0. */
  void* stream;     /* On a CUDA device, a cudaStream_t. */
} fourstroke_write_kv_arguments;

FOURSTROKE_API fourstroke_status fourstroke_write_kv(const fourstroke_write_kv_arguments* arguments);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*, readability-identifier-naming) */

#endif
