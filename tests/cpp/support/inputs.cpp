#include "support/inputs.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "core/visibility.h"
#include "support/random.h"

namespace fourstroke::test {
namespace {

bool mask_hides(const MaskSpec& mask, std::uint64_t seed, int64_t query, int64_t key) {
  if (mask.pattern == MaskSpec::Pattern::speckled) return hash(seed, query, key) % 3 == 0;
  if (mask.pattern == MaskSpec::Pattern::patches) return hash(seed, query / 37, key / 150) % 3 == 0;
  return hash(seed, 'q', query) % 9 == 0 || hash(seed, 'k', key) % 4 == 0;
}

double mask_value(const MaskSpec& mask, std::uint64_t seed, int64_t query, int64_t key) {
  const bool hidden = mask_hides(mask, seed, query, key);
  if (mask.dtype == DType::boolean) return hidden ? 0 : 1;
  if (hidden) return -kInfinity;
  return mask.pattern == MaskSpec::Pattern::patches ? 0 : normal(hash(seed, 'a', query, key));
}

bool masks_hide(const Problem& problem, const Tables& tables, int64_t batch, int64_t head, int64_t query, int64_t key) {
  const BlockSize size = problem.block_size;
  const Table& blocks = tables.block_mask;
  if (blocks && *blocks.at(batch, head, query / size.rows, key / size.keys) == std::byte{0}) return true;
  if (!tables.mask) return false;
  if (tables.mask.dtype == DType::boolean) return *tables.mask.at(batch, head, query, key) == std::byte{0};
  return tables.mask.number(batch, head, query, key) == -kInfinity;
}

/// Whether any row of one KV head sees each key.
std::vector<bool> seen_keys(const Problem& problem, const Tables& tables, int64_t batch, int64_t kv_head) {
  const Sequence& sequence = problem.sequences[batch];
  std::vector<bool> seen(sequence.valid_keys.end);
  for (int64_t query = 0; query < sequence.q_len; ++query) {
    const VisibleKeys visible = seen_by(problem, sequence, query);
    for (int64_t n = 0; n < (problem.indices ? problem.indices_per_query : sequence.valid_keys.end); ++n) {
      const int64_t key = problem.indices ? tables.indices.index(batch, sequence.q_begin + query, n, kv_head) : n;
      if (!visible.contains(key)) continue;
      for (int64_t row = 0; row < problem.group && !seen[key]; ++row) {
        seen[key] = !masks_hide(problem, tables, batch, kv_head * problem.group + row, query, key);
      }
    }
  }
  return seen;
}

class InputBuilder {
 public:
  InputBuilder(const Scenario& scenario, const Storage& storage)
      : scenario_(scenario), storage_(storage), random_(hash(storage.scramble, storage.page_size)) {
    options() = scenario.rules;
    options().layout = storage.layout;
    inputs_.scramble = storage.scramble;
  }

  Inputs build() && {
    lay_out_queries();
    storage_.page_size > 0 ? lay_out_pages() : lay_out_keys();
    add_lengths();
    add_head_options();
    const std::optional<BlockSize> block_size = std::exchange(options().block_size, {});
    const Problem geometry = inputs_.problem();
    if (scenario_.mask) options().mask = mask(*scenario_.mask, geometry.max_q_len, geometry.kv_capacity);
    if (scenario_.block_mask && block_size) {
      options().block_size = block_size;
      options().block_mask = mask(*scenario_.block_mask, ceil_div(geometry.max_q_len, block_size->rows),
                                  ceil_div(geometry.kv_capacity, block_size->keys));
    }
    if (scenario_.indices) add_indices(geometry, *scenario_.indices);
    const Problem problem = inputs_.problem();
    for (int64_t index = 0; index < batch() && storage_.values; ++index) {
      write_queries(problem, index);
      for (int64_t head = 0; head < scenario_.kv_heads; ++head) write_keys(problem, index, head);
    }
    return std::move(inputs_);
  }

 private:
  Options& options() { return inputs_.options; }
  [[nodiscard]] int64_t batch() const { return std::ssize(scenario_.sequences); }
  [[nodiscard]] bool packed() const { return storage_.layout == Layout::thd; }

  [[nodiscard]] int64_t capacity() const {
    int64_t longest = 0;
    for (const SequenceSpec& sequence : scenario_.sequences) longest = std::max(longest, sequence.kv_len);
    return longest + storage_.spare_keys;
  }

  Array array(DType dtype, const std::vector<int64_t>& extents) {
    return {dtype, extents, storage_.scramble != 0 ? random_.bits() : 0};
  }

  Array heads(Layout layout, int64_t batches, int64_t tokens, int64_t count, int64_t width) {
    const Shape shape = heads_shape(layout, batches, tokens, count, width);
    return array(scenario_.dtype, {shape.extents.begin(), shape.extents.begin() + shape.rank});
  }

  void encode(Role role, Layout layout, const Array& like) {
    const std::optional<CodeSpec>& spec = scenario_.codes[static_cast<int>(role)];
    if (!spec) return;
    Codes& codes = inputs_.codes[static_cast<int>(role)].emplace(
        *spec, role, layout, heads_view("like", like, layout), [&](DType dtype, const Shape& shape) {
          return array(dtype, {shape.extents.begin(), shape.extents.begin() + shape.rank});
        });
    if (!storage_.poison) codes.fill_with_zeros();
  }

  Tensor per_sequence(const std::function<int64_t(const SequenceSpec&)>& value) {
    return inputs_.hold(array(storage_.index_type, {batch()}).filled([&](const Index& index) {
      return static_cast<double>(value(scenario_.sequences[index[0]]));
    }));
  }

  /// Returns the extent of the packed axis.
  int64_t pack(std::optional<Tensor>& option, int64_t SequenceSpec::*length, int64_t spare) {
    const Array offsets = array(storage_.index_type, {batch() + 1});
    int64_t offset = storage_.spare_rows;
    for (int64_t index = 0; index <= batch(); ++index) {
      offsets.set({index}, static_cast<double>(offset));
      if (index < batch()) offset += scenario_.sequences[index].*length + spare;
    }
    option = inputs_.hold(offsets);
    return offset + storage_.spare_rows;
  }

  void lay_out_queries() {
    const int64_t tokens = packed() ? pack(options().cu_seqlens_q, &SequenceSpec::q_len, 0)
                                    : (batch() > 0 ? scenario_.sequences[0].q_len : 1);
    inputs_.q = heads(storage_.layout, batch(), tokens, scenario_.heads(), scenario_.head_dim);
    encode(Role::q, storage_.layout, inputs_.q);
  }

  void allocate_cache(Layout layout, int64_t batches, int64_t tokens) {
    inputs_.k = heads(layout, batches, tokens, scenario_.kv_heads, scenario_.head_dim);
    inputs_.v = scenario_.v_is_view_of_k ? inputs_.k.slice(inputs_.k.rank - 1, {0, scenario_.v_head_dim})
                                         : heads(layout, batches, tokens, scenario_.kv_heads, scenario_.v_head_dim);
    encode(Role::k, layout, inputs_.k);
    if (!scenario_.v_is_view_of_k) {
      encode(Role::v, layout, inputs_.v);
    } else if (const std::optional<Codes>& keys = inputs_.codes[1]) {
      inputs_.codes[2] = keys->leading_columns(scenario_.v_head_dim);
    }
    if (storage_.poison) return;
    inputs_.k = inputs_.k.filled(0);
    inputs_.v = inputs_.v.filled(0);
  }

  void lay_out_keys() {
    allocate_cache(storage_.layout, batch(),
                   packed() ? pack(options().cu_seqlens_k, &SequenceSpec::kv_len, storage_.spare_keys) : capacity());
  }

  /// Pages are shuffled, and entries of the table that hold no valid key name pages that do not exist.
  void lay_out_pages() {
    const int64_t size = storage_.page_size;
    const Array table = array(storage_.index_type, {batch(), ceil_div(capacity(), size)});
    std::vector<int64_t> pool(1);
    for (const SequenceSpec& sequence : scenario_.sequences) pool.resize(pool.size() + ceil_div(sequence.kv_len, size));
    std::iota(pool.begin(), pool.end(), 0);
    for (int64_t n = 1; n < std::ssize(pool); ++n) std::swap(pool[n], pool[random_.between(0, n)]);
    allocate_cache(packed() ? Layout::bshd : storage_.layout, std::ssize(pool), size);
    auto next = pool.begin();
    options().block_table = inputs_.hold(table.filled([&](const Index& index) {
      const SequenceSpec& sequence = scenario_.sequences[index[0]];
      const Range keys = intersect({sequence.kv_start, sequence.kv_len}, Range{0, size}.shifted(index[1] * size));
      return static_cast<double>(keys.empty() ? random_.pick({-1, 1 << 30}) : *next++);
    }));
  }

  /// An option that would only repeat its default is left out.
  void add_lengths() {
    const auto any = [&](auto holds) {
      return std::any_of(scenario_.sequences.begin(), scenario_.sequences.end(), holds);
    };
    const int64_t stored = capacity();
    if (packed() && storage_.page_size > 0 && storage_.spare_keys == 0) {
      pack(options().cu_seqlens_k, &SequenceSpec::kv_len, 0);
    } else if (storage_.page_size > 0 || storage_.spare_keys > 0 ||
               (!packed() && any([&](const SequenceSpec& s) { return s.kv_len != stored; }))) {
      options().kv_lens = per_sequence([](const SequenceSpec& s) { return s.kv_len; });
    }
    if (any([](const SequenceSpec& s) { return s.kv_start != 0; })) {
      options().kv_starts = per_sequence([](const SequenceSpec& s) { return s.kv_start; });
    }
    const auto offset = [](const SequenceSpec& s) { return s.kv_len - s.q_len + s.shift; };
    if (!any([](const SequenceSpec& s) { return s.shift != 0; })) return;
    options().q_offset = per_sequence(offset);
    if (batch() == 1) options().q_offset = offset(scenario_.sequences[0]);
  }

  void add_head_options() {
    // Slopes keep the bias below 32 over 3000 keys. Float32 scores of greater size are too coarse for the tolerance.
    const auto slope = [](std::uint64_t seed, int64_t head) {
      return 1e-4 * static_cast<double>(hash(seed, head) % 100);
    };
    if (scenario_.alibi && scenario_.alibi_per_sequence) {
      options().alibi_slopes =
          inputs_.hold(array(*scenario_.alibi, {batch(), scenario_.heads()}).filled([&](const Index& index) {
            return slope(scenario_.sequences[index[0]].seed, index[1]);
          }));
    } else if (scenario_.alibi) {
      options().alibi_slopes = inputs_.hold(
          array(*scenario_.alibi, {scenario_.heads()}).filled([&](const Index& index) { return slope(0, index[0]); }));
    }
    if (scenario_.sinks) {
      options().sinks = inputs_.hold(array(*scenario_.sinks, {scenario_.heads()}).filled([](const Index& index) {
        return index[0] % 5 == 3 ? -kInfinity : 3 * normal(hash('s', index[0]));
      }));
    }
  }

  Tensor mask(const MaskSpec& spec, int64_t rows, int64_t columns) {
    std::vector<int64_t> extents{batch(), scenario_.heads(), rows, columns};
    for (int axis = 0; axis < kMaxRank; ++axis) {
      if (spec.broadcast[axis]) extents[axis] = 1;
    }
    Tensor tensor = inputs_.hold(array(spec.dtype, extents).filled([&](const Index& index) {
      const std::uint64_t seed = spec.broadcast[0] ? 0 : scenario_.sequences[index[0]].seed;
      return mask_value(spec, hash(seed, 'm', index[1]), index[2], index[3]);
    }));
    for (; tensor.rank > 0 && tensor.shape[0] == 1 && random_.one_in(2); --tensor.rank) {
      std::shift_left(tensor.shape.begin(), tensor.shape.end(), 1);
      std::shift_left(tensor.strides.begin(), tensor.strides.end(), 1);
    }
    return tensor;
  }

  /// Unsorted, with repeats and unused entries. Spare entries name slots past the valid keys.
  void add_indices(const Problem& geometry, int64_t count) {
    const int64_t padded = count + storage_.spare_keys;
    const int64_t heads = scenario_.indices_per_head ? scenario_.kv_heads : 1;
    const Array indices = packed() ? array(storage_.index_type, {heads, geometry.q_tokens, padded})
                                   : array(storage_.index_type, {batch(), heads, geometry.q_tokens, padded});
    for (int64_t index = 0; index < batch(); ++index) {
      const SequenceSpec& sequence = scenario_.sequences[index];
      for (int64_t row = 0; row < heads * sequence.q_len; ++row) {
        const int64_t head = row / sequence.q_len;
        const int64_t token = geometry.sequences[index].q_begin + row % sequence.q_len;
        for (int64_t n = 0; n < padded; ++n) {
          const auto drawn = static_cast<int64_t>(hash(sequence.seed, 'i', row, n) % (sequence.kv_len + 3)) - 3;
          const int64_t key = n < count ? drawn : sequence.kv_len + n - count;
          indices.set(packed() ? Index{head, token, n} : Index{index, head, token, n}, static_cast<double>(key));
        }
      }
    }
    Tensor view = inputs_.hold(indices);
    if (!scenario_.indices_per_head) {
      const int head_axis = --view.rank - 2;
      for (auto* axes : {&view.shape, &view.strides}) std::shift_left(axes->begin() + head_axis, axes->end(), 1);
    }
    options().indices = view;
  }

  void write_row(Role role, const Heads& tensor, Slot slot, int64_t head, std::uint64_t seed,
                 bool with_nan = false) const {
    if (const auto& codes = inputs_.codes[static_cast<int>(role)]) return codes->write_row(slot, head, seed, with_nan);
    auto* row = const_cast<std::byte*>(tensor.row(slot.batch, slot.token, head));
    for (int64_t d = 0; d < tensor.width; ++d) {
      const double value = with_nan && d == tensor.width / 2 ? std::nan("") : normal(hash(seed, d));
      write_float(row + d * tensor.dim_stride, tensor.dtype, value);
    }
  }

  void write_queries(const Problem& problem, int64_t index) const {
    const SequenceSpec& sequence = scenario_.sequences[index];
    const Heads q = heads_view("q", inputs_.q, problem.layout);
    for (int64_t query = 0; query < sequence.q_len; ++query) {
      for (int64_t head = 0; head < q.heads; ++head) {
        write_row(Role::q, q, {index, problem.sequences[index].q_begin + query}, head,
                  hash(sequence.seed, 'q', query, head));
      }
    }
  }

  void write_keys(const Problem& problem, int64_t index, int64_t head) const {
    const SequenceSpec& sequence = scenario_.sequences[index];
    const Heads k = heads_view("k", inputs_.k, problem.kv_layout());
    const Heads v = heads_view("v", inputs_.v, problem.kv_layout());
    const Tables tables = view_tables(problem, arguments_of(inputs_.options));
    const std::vector<bool> seen = seen_keys(problem, tables, index, head);
    for (int64_t key = sequence.kv_start; key < sequence.kv_len; ++key) {
      if (storage_.poison && storage_.poison_hidden && !seen[key]) continue;
      const Slot slot = key_slot(problem, tables, index, key);
      const bool nan = scenario_.nan_key == key;
      write_row(Role::k, k, slot, head, hash(sequence.seed, 'k', key, head), nan && key % 2 == 0);
      if (!scenario_.v_is_view_of_k) {
        write_row(Role::v, v, slot, head, hash(sequence.seed, 'v', key, head), nan && key % 2 == 1);
      }
    }
  }

  const Scenario& scenario_;
  const Storage& storage_;
  Random random_;
  Inputs inputs_;
};

}  // namespace

Inputs make_inputs(const Scenario& scenario, const Storage& storage) { return InputBuilder(scenario, storage).build(); }

}  // namespace fourstroke::test
