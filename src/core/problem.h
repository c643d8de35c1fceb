// The description of an attention call, validated once. Planners and kernels trust everything in it. It holds no
// pointer, so it serves any number of runs.
#pragma once

#include <vector>

#include "core/checks.h"
#include "core/dropout.h"
#include "core/encoded.h"
#include "core/features.h"
#include "fourstroke/attention.h"

namespace fourstroke {

/// The layout of K and V: packed queries go with pages in bshd.
inline Layout kv_layout(Layout layout, bool paged) { return paged && layout == Layout::thd ? Layout::bshd : layout; }
inline Layout kv_layout(const Options& options) { return kv_layout(options.layout, options.block_table.has_value()); }

/// One entry of the batch. Queries and keys are numbered from 0 within it.
struct Sequence {
  int64_t q_len = 0;
  Range valid_keys;      ///< kv_starts to kv_lens.
  int64_t q_offset = 0;  ///< Query i stands at position i + q_offset.
  int64_t q_begin = 0;   ///< Where it starts on a packed token axis; otherwise 0.
  int64_t kv_begin = 0;
  int64_t first_page = 0;  ///< Where it starts in its row of the block table. A cache puts all sequences in one row.
};

/// The options that say where sequences lie, for a kernel that reads them itself.
template <class AnyTable>
struct Lengths {
  AnyTable cu_seqlens_q, cu_seqlens_k, kv_lens, kv_starts, q_offset;
};

/// A window side that no distance between a position and a key can reach.
inline constexpr int64_t kOpen = int64_t{1} << 40;

struct Problem {
  Features features;
  Layout layout = Layout::bshd;
  DType dtype = DType::float32;  ///< Of the values of q.
  DType out_dtype = DType::float32;
  Precision precision = Precision::exact;  ///< It only permits, so it is no feature: every kernel may stay exact.
  Encoding q_encoding, k_encoding, v_encoding;
  std::optional<Format> out_format;
  Shape q_shape, k_shape, v_shape;  ///< Of the values.
  int64_t heads = 0, kv_heads = 0;
  int64_t group = 0;  ///< Query heads to a KV head. Row r of a KV head is token r / group, head r % group.
  int64_t head_dim = 0, v_head_dim = 0;
  int64_t rope_dim = 0;  ///< The width of q_rope and k_rope.
  int64_t q_tokens = 0;  ///< The extent of q's token axis.
  Range owned_tokens;    ///< Packed, the part of it that belongs to sequences.
  int64_t max_q_len = 0;
  int64_t kv_capacity = 0;  ///< The most keys that a sequence could have: Sk of the masks.
  std::vector<Sequence> sequences;
  /// On a device, the host reads no tensor. Then max_q_len and kv_capacity are bounds, and `sequences` is a guess.
  Device device;
  Lengths<TableForm> lengths;
  std::optional<int64_t> q_offset;  ///< If it is one number for all sequences.

  double scale = 1;
  double softcap = 0;  ///< 0: none.
  bool causal = false;
  int64_t window_left = kOpen, window_right = kOpen;
  int64_t keep_first = 0;
  int64_t chunk = 0;  ///< 0: none.
  Dropout dropout;

  // The tensors themselves, and the seed of dropout, belong to a run: see Tables.
  TableForm mask, alibi_slopes, sinks, block_table, block_mask, indices, q_rope, k_rope;
  int64_t page_size = 0, pool_pages = 0;
  int64_t table_pages = 0;  ///< In a row of the block table.
  BlockSize block_size;
  double block_density = 1;  ///< Set only for a planner that weighs it: see sample_block_density().
  int64_t indices_per_query = 0;

  /// One token's KV heads lie side by side in memory, as in a contiguous bshd tensor.
  bool heads_interleaved = false;
  /// V is the leading columns of K, as in absorbed MLA. For estimates only: kernels look at the operands.
  bool v_is_view_of_k = false;
  /// K or V has scales for its columns that differ from one batch entry or page to the next.
  bool column_scales_by_batch = false;

  [[nodiscard]] int64_t batch() const { return static_cast<int64_t>(sequences.size()); }
  [[nodiscard]] bool on_host() const { return device.kind == DeviceKind::cpu; }
  [[nodiscard]] bool quantized() const {
    return q_encoding.format || k_encoding.format || v_encoding.format || out_format;
  }
  [[nodiscard]] bool all_in(Format format) const {
    return q_encoding.format == format && k_encoding.format == format && v_encoding.format == format;
  }
  [[nodiscard]] bool windowed() const { return window_left != kOpen || window_right != kOpen; }
  [[nodiscard]] Layout kv_layout() const { return fourstroke::kv_layout(layout, static_cast<bool>(block_table)); }
  [[nodiscard]] Shape out_shape() const { return heads_shape(layout, batch(), q_tokens, heads, v_head_dim); }
  [[nodiscard]] Shape lse_shape() const { return fourstroke::lse_shape(layout, batch(), q_tokens, heads); }
  [[nodiscard]] Shape scores_shape() const { return {batch(), heads, max_q_len, kv_capacity}; }
};

/// `out` is the type of the result's array, where the caller has one. Options::out_dtype goes before it.
Problem make_problem(const Operand& q, const Operand& k, const Operand& v, const Options& options,
                     std::optional<DType> out = {});

/// What a cache knows of its block table beyond the options.
struct PageRows {
  /// The longest sequence. It becomes kv_capacity, so that the shape of a mask does not depend on the page size.
  int64_t longest = 0;
  std::span<const int64_t> first_pages;
};

/// The same for views that the library made or has already checked.
Problem make_problem(const Input& q, const Input& k, const Input& v, DType dtype, const Options& options,
                     std::optional<DType> out, std::optional<PageRows> rows = {}, Device device = {});

}  // namespace fourstroke
