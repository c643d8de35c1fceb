// Everything that the planner tells the kernel. Plain C++17 data, compiled for both the host and the device.
#pragma once

#include <cstdint>

#include "core/position.h"

namespace fourstroke::ascend {

constexpr uint32_t kBlockBytes = 32;  ///< Copies and alignment go by blocks. Softmax state takes one block a row.
constexpr uint32_t kBlockFloats = 8;
constexpr uint32_t kFractal = 16;     ///< The cube multiplies matrices of 16 x 16.
constexpr uint32_t kLanes = 64;       ///< Floats in one vector repeat. Key tiles are padded to it.
constexpr uint32_t kVectorCores = 2;  ///< To each cube core.
constexpr uint32_t kCombineRows = 8;  ///< Rows that a vector core merges at a time after split-KV.
constexpr uint32_t kMxBlock = 32;     ///< Values that share an MX scale. The cube takes scales in pairs.
constexpr uint32_t kMxPair = 64;
constexpr uint32_t kStagedRuns = 256;  ///< Scales that the prepare kernel moves at a time.
constexpr uint32_t kTileRing = 8;      ///< Tiles that the main loop remembers: a power of two above every lag.

/// Cross-core flag ids, one for each meaning. P needs no "free" flag: see Schedule::tiles_in_flight.
constexpr uint16_t kScoresReady = 0, kScoresFree = 1, kWeightsReady = 2, kProductsReady = 3, kProductsFree = 4;
constexpr uint16_t kWidenedReady = 5;               ///< Needs none either: see BufferLayout::widened.
constexpr uint16_t kTaskReady = 6, kTaskTaken = 7;  ///< With dynamic balance.
/// In mode 4 the cube core adds this to an id to address the second vector core.
constexpr uint16_t kSecondVectorCore = 16;

/// What the cube multiplies.
enum class Numbers : uint8_t {
  plain,      ///< Q, K, V and P in 16 bits.
  antiquant,  ///< The same, after the vector cores have widened the int8 codes of K and V.
  int8,
  mxfp8,
};

enum class OutputType : uint8_t { float16, bfloat16, float32, mxfp8, int8 };

/// Which core takes which task: in turn with every other round backwards, in turn, or whichever is free first.
enum class Balance : uint8_t { zigzag, round_robin, dynamic };

/// Up to this softcap, tanh can come from one exponential. Its error of 1e-7 is then small enough in a score.
constexpr float kQuickSoftcap = 64;

enum class Memory : uint8_t { gm, l1, l0a, l0b, l0c, ub };

/// Equal slots side by side. In the workspace, each owner (an AI core, or a task) has `slots` of them.
struct Buffer {
  uint64_t offset = 0;
  uint32_t slot_bytes = 0;
  uint32_t slots = 0;
  Memory memory = Memory::gm;
};

/// Where everything lives. The kernel allocates nothing, so the planner's totals are the kernel's.
struct BufferLayout {
  Buffer queries, keys_values;
  Buffer weights_staging;  ///< P on its way from GM to L0A. Rotates with keys_values.
  Buffer left, right, results;

  Buffer scores;    ///< S, from C1 to V1.
  Buffer weights;   ///< P, from V1 to C2.
  Buffer products;  ///< PV, from C2 to V2.

  Buffer inbox;  ///< Row slices of S and PV on their way in from GM.
  Buffer row_max, row_sum;
  Buffer rescale;     ///< exp(old max - new max), from V1 to V2.
  Buffer scratch;     ///< For the steps of one slice.
  Buffer mask_inbox;  ///< Slices of a boolean or additive mask on their way in.
  Buffer accumulator;
  Buffer accumulator_inbox;
  Buffer outbox, outbox_lse;  ///< Row slices on their way out of UB.

  Buffer query_scales, key_value_scales, weight_scales;  ///< MX scales in L1. Each rotates with its data.
  Buffer outbox_scales;                                  ///< Those of P or of the output. Rotates with outbox.
  Buffer side_inbox;                                     ///< int8 scales and codes on their way in from GM.
  Buffer weight_steps;  ///< What one step of a row of P is worth, from V1 to V2. Rotates with rescale.
  /// K and V of a tile in 16 bits, from V0 to C2. V2 follows C2, so a slot for each tile from V0 to V2 is enough.
  Buffer widened;

  Buffer tickets;  ///< For dynamic balance: the shared counter, then for each AI core the task that it has drawn.

  Buffer partial_out, partial_max, partial_sum;
  /// The prepare kernel and the combine kernel each have UB to themselves.
  Buffer prepare_inbox, prepare_outbox;
  Buffer combine_inbox, combine_inbox_state, combine_out, combine_max, combine_sum, combine_outbox, combine_outbox_lse;
  Buffer combine_outbox_scales, combine_scratch;
};

/// The scales in the workspace, where the prepare kernel puts them so that one copy fetches what a stroke needs.
/// MX scales are pairs of bytes, with a row for each 64 steps of the sum that they belong to; the others are floats.
struct ScaleLayout {
  Buffer queries;  ///< For each task before split-KV: [D / 64, row], or one for each row.
  /// For each KV head and tile: [D / 64, key] and [keys / 64, Dv], or one for each key.
  Buffer keys, values;
  Buffer key_columns, value_columns;  ///< For each sequence and KV head, if int8 scales run along the width.
  uint32_t tiles = 0;                 ///< Of one sequence; 0 if the keys are packed.
  uint64_t all_tiles = 0;             ///< Of one KV head.
};

/// How many tiles each stroke trails C1.
struct Schedule {
  uint32_t v1_lag = 0, c2_lag = 0, v2_lag = 0;
  bool v2_before_v1 = false;
  uint32_t v0_lead = 0;  ///< How many tiles the widening of codes runs ahead of C1.
  /// The most tiles that have had V1 but not V2. V2 waits for C2, so with this many slots V1 always finds a free one
  /// for P, for the rescale factors and for a new task's state.
  uint32_t tiles_in_flight = 0;
};

struct TilingData {
  uint32_t batch = 0, kv_heads = 0, group = 0, head_dim = 0, rope_dim = 0, v_head_dim = 0;
  /// In L1, the columns of the rope tensors follow those of Q and K from rope_column on. padded_dim counts them too.
  uint32_t rope_column = 0, padded_dim = 0, padded_v_dim = 0;
  uint32_t row_step = kFractal;  ///< Rows are padded to it.
  Numbers numbers = Numbers::plain;
  bool bfloat16 = false;  ///< The cube's 16-bit type.
  OutputType output = OutputType::float16;
  float scale = 1, softcap = 0;

  /// The kernel reads the lengths itself, and keeps whatever they say within these bounds.
  bool packed = false;
  uint32_t q_tokens = 0, kv_tokens = 0;      ///< The token axes. In a paged pool the second is the page size.
  uint32_t most_queries = 0, most_keys = 0;  ///< Of one sequence.
  uint32_t pool_pages = 0;                   ///< 0 without a page table.
  bool has_q_offset = false;
  int64_t q_offset = 0;
  PositionRule position;
  uint32_t block_rows = 0, block_keys = 0;  ///< What one byte of the block mask covers; 0 without one.
  bool latent = false;                      ///< V is the leading columns of K, and one load serves both products.

  uint32_t block_q = 0, block_kv = 0, heads_per_task = 0;
  uint32_t k_base = 0, n_base = 0;                ///< The base block: what passes through L0 at once.
  uint32_t slice_rows = 0;                        ///< The rows that V1 and V2 take at once: the override `chunk_rows`.
  uint32_t score_stride = 0, product_stride = 0;  ///< Between rows in the workspace, in elements.
  uint32_t vector_cores = kVectorCores;           ///< Of each AI core, those that work.
  bool softmax_by_api = false;                    ///< SoftmaxFlashV2, and not the basic calls.

  uint32_t head_blocks = 0, kv_splits = 0, cores = 0;
  uint64_t tasks = 0;  ///< If the batch is packed, some have no rows.
  Balance balance = Balance::zigzag;

  Schedule schedule;
  BufferLayout layout;
  ScaleLayout scales;
};

}  // namespace fourstroke::ascend
