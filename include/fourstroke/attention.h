// Attention, its plan, and the merge of partial results. docs/api.md says what a result means.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "fourstroke/mods.h"
#include "fourstroke/quantize.h"
#include "fourstroke/runtime.h"
#include "fourstroke/tensor.h"

namespace fourstroke {

/// A query at position p sees keys p - left to p + right, ends included. A side without a value is open.
struct Window {
  std::optional<std::int64_t> left{};
  std::optional<std::int64_t> right{};
};

/// The queries and keys that one element of a block mask covers.
struct BlockSize {
  std::int64_t rows = 0;
  std::int64_t keys = 0;
};

/// How exact a result has to be.
enum class Precision : std::uint8_t {
  exact,  ///< Within the tolerance of the result's type.
  /// Products may run on bfloat16 or integer instructions, for a relative L2 error of at most 1e-2 on normal data.
  /// Where a backend has nothing faster, this is `exact`.
  fast,
};

/// Integer tensors are int32 or int64. All restrictions intersect.
struct Options {
  Layout layout = Layout::bshd;
  std::optional<double> scale{};  ///< Default: 1 / sqrt(D).
  bool causal = false;
  /// Query i stands at position i + q_offset: one number, or [B]. Default, per sequence: keys - queries.
  std::variant<std::monostate, std::int64_t, Tensor> q_offset{};
  Window window{};
  std::int64_t keep_first = 0;           ///< Keys below this index stay visible outside the window.
  std::optional<std::int64_t> chunk{};   ///< A query sees only the keys of its own chunk of positions.
  std::optional<Tensor> mask{};          ///< Boolean (true = visible) or additive; broadcasts to [B, Hq, Sq, Sk].
  std::optional<double> softcap{};       ///< A score s becomes softcap * tanh(s / softcap).
  std::optional<Tensor> alibi_slopes{};  ///< [Hq] or [B, Hq].
  std::optional<Tensor> sinks{};         ///< [Hq]: one more logit in each head's denominator.
  std::optional<Tensor> kv_lens{};       ///< [B]: the valid keys are kv_starts <= j < kv_lens.
  std::optional<Tensor> kv_starts{};
  std::optional<Tensor> cu_seqlens_q{};  ///< [B + 1], with Layout::thd: where each sequence starts.
  std::optional<Tensor> cu_seqlens_k{};
  std::optional<Tensor> block_table{};  ///< [B, pages]; the batch axis of k and v then counts pages.
  std::optional<Tensor> block_mask{};   ///< Boolean; broadcasts to [B, Hq, row blocks, key blocks].
  std::optional<BlockSize> block_size{};
  /// [B, Sq, n] (thd: [T, n]): the only keys a query sees; negative = unused. For each KV head, [B, Hkv, Sq, n]
  /// (thd: [Hkv, T, n]).
  std::optional<Tensor> indices{};
  double dropout_p = 0;
  std::optional<std::uint64_t> seed{};  ///< Needed with dropout_p. The same seed drops the same weights.
  std::optional<Format> out_format{};   ///< Quantizes each row of the result, as quantize() does for Role::q.
  std::string backend = "auto";         ///< Or a name from info().backends.
  Executor* executor = nullptr;
  /// The type of the result, for a plan; by default that of q. attention() takes it from `out`.
  std::optional<DType> out_dtype{};
  Precision precision = Precision::exact;
  MaskMod* mask_mod = nullptr;
  ScoreMod* score_mod = nullptr;
  /// More columns of q and of k, kept in tensors of their own as MLA's callers do. They count in the default scale.
  std::optional<Tensor> q_rope{}, k_rope{};
};

struct Outputs {
  MutableTensor out;                   ///< The shape of q with the width of v. It may have a float type of its own.
  std::optional<MutableTensor> lse{};  ///< float32, natural log, [B, Hq, Sq] (thd: [Hq, T]).
  /// With out_format, `out` receives the codes and this their scales, in the shapes and types that quantize() gives.
  std::optional<MutableTensor> scales{};
  /// On a device: the cudaStream_t or aclrtStream that the work is queued on. The call returns without waiting for it.
  void* stream = nullptr;
};

/// The shapes and types of the outputs for these queries, contiguous and without memory, for a caller who allocates.
Outputs describe_outputs(const Operand& q, std::int64_t v_head_dim, const Options& options = {});

/// Each of q, k and v may have a float type of its own, and is read in place.
void attention(const Operand& q, const Operand& k, const Operand& v, const Outputs& outputs,
               const Options& options = {});

/// Joins results for the same queries over disjoint sets of keys. On a CUDA device, there may be up to 32.
void merge(std::span<const Tensor> outs, std::span<const Tensor> lses, const Outputs& outputs,
           Layout layout = Layout::bshd, Executor* executor = nullptr);

/// Decisions that replace the planner's own, by their names in Plan::to_json().
using Overrides = std::map<std::string, std::string>;

/// What may differ between two runs of a plan, besides q, k, v and the outputs. The names are those of Options, and a
/// tensor may be given only if the plan was made with one. Whatever is left out is taken from the plan's options, so
/// the memory of those must still be there.
struct Arguments {
  std::optional<Tensor> mask{}, alibi_slopes{}, sinks{}, block_table{}, block_mask{}, indices{};
  /// Only on a device, where the kernel reads them. On the host, lengths are part of the plan.
  std::optional<Tensor> cu_seqlens_q{}, cu_seqlens_k{}, kv_lens{}, kv_starts{}, q_offset{};
  std::optional<std::uint64_t> seed{};
  /// At least workspace_bytes(), where the tensors lie; concurrent runs need one each. With it, a run on the CPU
  /// allocates nothing. Without it, the library finds the memory.
  std::optional<std::span<std::byte>> workspace{};
  /// A run uses no more workers than were planned for.
  Executor* executor = nullptr;
  MaskMod* mask_mod = nullptr;
  ScoreMod* score_mod = nullptr;
  std::optional<Tensor> q_rope{}, k_rope{};
};

/// How one problem is cut up for one chip. Immutable, cheap to copy, and safe to run from several threads.
class Plan {
 public:
  [[nodiscard]] std::string to_json() const;
  [[nodiscard]] std::string report() const;  ///< Markdown.
  [[nodiscard]] std::size_t workspace_bytes() const;

  /// Runs on tensors of the planned shapes and types, with any strides.
  void run_with(const Operand& q, const Operand& k, const Operand& v, const Outputs& outputs,
                const Arguments& arguments) const;
  /// The same with no argument but a workspace.
  void run(const Operand& q, const Operand& k, const Operand& v, const Outputs& outputs,
           std::span<std::byte> workspace) const;

 private:
  struct State;
  friend Plan plan(const Operand&, const Operand&, const Operand&, const Options&, const std::string&,
                   const Overrides&);
  explicit Plan(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

/// It reads the lengths and offsets that lie on the host, and for Ascend's estimates a block mask that has memory.
/// Other tensors count only by their shapes, types and strides, and need no memory. If k and v begin at one address
/// other than null, the plan is for a v that is the first columns of k, and on CUDA and Ascend its runs may need the
/// same. It plans for the workers of options.executor. An empty target means the chip of options.backend.
Plan plan(const Operand& q, const Operand& k, const Operand& v, const Options& options = {},
          const std::string& target = {}, const Overrides& overrides = {});

}  // namespace fourstroke
