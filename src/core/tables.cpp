#include "core/tables.h"

#include <random>

#include "core/interruption.h"
#include "core/visibility.h"

namespace fourstroke {
namespace {

/// An exact shape, with or without memory.
Table integers_view(const char* name, const Tensor& tensor, const Shape& shape, Device device) {
  check_integer(name, tensor);
  check_shape(name, tensor, shape);
  return broadcast_view(name, tensor, shape, "", device);
}

Table mask_view(const Problem& problem, const Tensor& mask) {
  if (mask.dtype != DType::boolean && !is_float(mask.dtype)) {
    fail<TypeError>("mask is ", name_of(mask.dtype),
                    "; expected bool (true = visible) or an additive float type: for ones and zeros, pass mask != 0");
  }
  return broadcast_view("mask", mask, problem.scores_shape(), "[B, Hq, Sq, Sk]", problem.device);
}

Table block_mask_view(const Problem& problem, const Tensor& block_mask) {
  check_dtype("block_mask", block_mask, DType::boolean);
  const Shape blocks{problem.batch(), problem.heads, ceil_div(problem.max_q_len, problem.block_size.rows),
                     ceil_div(problem.kv_capacity, problem.block_size.keys)};
  return broadcast_view("block_mask", block_mask, blocks, "[B, Hq, row blocks, key blocks]", problem.device);
}

/// The caller's axes are the batch, which packed queries lack; the KV head, which is optional; the query; and n.
Table indices_view(const Problem& problem, const Tensor& indices) {
  const bool packed = problem.layout == Layout::thd;
  const int64_t count = problem.indices_per_query;
  const bool by_head = indices.rank == (packed ? 3 : 4);
  const int64_t heads = by_head && indices.shape[indices.rank - 3] == 1 ? 1 : problem.kv_heads;
  const Shape shared = packed ? Shape{problem.q_tokens, count} : Shape{problem.batch(), problem.q_tokens, count};
  const Shape own =
      packed ? Shape{heads, problem.q_tokens, count} : Shape{problem.batch(), heads, problem.q_tokens, count};
  Table table = integers_view("indices", indices, by_head ? own : shared, problem.device);
  const auto from_end = [&](int axis) { return table.strides[indices.rank - axis]; };
  table.strides = {packed ? 0 : table.strides[0], from_end(2), from_end(1), by_head && heads > 1 ? from_end(3) : 0};
  return table;
}

/// `shape` is that of the tensor whose rows it continues.
Table rope_view(const char* name, const Problem& problem, const Tensor& rope, Shape shape, Layout layout) {
  shape.extents.at(shape.rank - 1) = problem.rope_dim;
  check_dtype(name, rope, problem.dtype);
  check_shape(name, rope, shape);
  const Heads view = heads_view(name, rope, layout, problem.device);
  return {view.data, view.dtype, true, {view.batch_stride, view.token_stride, view.head_stride, view.dim_stride}};
}

Lengths<Table> lengths_view(const Problem& problem, const Arguments& arguments) {
  const auto offsets = [&](const char* name, const std::optional<Tensor>& tensor) {
    return tensor ? integers_view(name, *tensor, {problem.batch() + 1}, problem.device) : Table{};
  };
  const auto per_sequence = [&](const char* name, const std::optional<Tensor>& tensor) {
    if (tensor) check_integer(name, *tensor);
    return tensor ? broadcast_view(name, *tensor, {problem.batch()}, "[B]", problem.device) : Table{};
  };
  return {offsets("cu_seqlens_q", arguments.cu_seqlens_q), offsets("cu_seqlens_k", arguments.cu_seqlens_k),
          per_sequence("kv_lens", arguments.kv_lens), per_sequence("kv_starts", arguments.kv_starts),
          per_sequence("q_offset", arguments.q_offset)};
}

void check_planned(const char* name, const TableForm& planned, const std::optional<Tensor>& given) {
  if (given && !planned) fail(name, " is given, but the plan was made without one");
  if (planned && !given) fail(name, " is missing; the plan was made with one");
  if (given) check_has_data(name, *given);
}

void check_planned_mod(const Problem& problem, Feature feature, const Mod* given) {
  const bool planned = problem.features.has(feature);
  if (given != nullptr && !planned) fail(name_of(feature), " is given, but the plan was made without one");
  if (planned && given == nullptr) fail(name_of(feature), " is missing; the plan was made with one");
}

void refuse_length(const char* name, const std::optional<Tensor>& given) {
  if (given) fail(name, " is given to a run; on the host, lengths are part of the plan: make one with these");
}

/// A plan may rely on a block mask that several heads, sequences or rows share, and on a backend taking a mask's type.
void check_forms(const Problem& problem, const Tables& tables) {
  for (int axis = 0; axis < kMaxRank && problem.block_mask; ++axis) {
    if (problem.block_mask.strides[axis] == 0 && tables.block_mask.strides[axis] != 0) {
      fail("block_mask has elements of its own along axis ", axis,
           "; the plan was made for one that is broadcast there");
    }
  }
  if (problem.indices.strides[3] == 0 && tables.indices.strides[3] != 0) {
    fail("indices differ between KV heads; the plan was made for ones that all heads share");
  }
  if (tables.mask.dtype == DType::float64 && problem.mask.dtype != DType::float64) {
    fail<TypeError>("mask is float64; the plan was made for ", name_of(problem.mask.dtype));
  }
}

/// A table with strides of 0 can have billions of entries, so checking it must be open to interruption too.
void count_entries(int64_t& unpolled, int64_t entries) {
  constexpr int64_t kEntriesPerPoll = 1 << 20;
  unpolled += entries + 1;
  if (unpolled < kEntriesPerPoll) return;
  unpolled = 0;
  throw_if_interrupted();
}

/// Only the pages that hold valid keys: engines leave anything in the rest of a table.
void check_page_ids(const Problem& problem, const Table& block_table) {
  int64_t unpolled = 0;
  for (int64_t sequence = 0; sequence < problem.batch(); ++sequence) {
    const Range keys = problem.sequences[sequence].valid_keys;
    if (keys.empty()) continue;
    count_entries(unpolled, keys.size() / problem.page_size);
    const int64_t end = ceil_div(keys.end, problem.page_size);
    for (int64_t page = keys.begin / problem.page_size; page < end; ++page) {
      const int64_t id = block_table.index(sequence, problem.sequences[sequence].first_page + page);
      if (id < 0 || id >= problem.pool_pages) {
        fail("block_table[", sequence, ", ", page, "] is ", id, "; the pool has pages 0 to ", problem.pool_pages - 1);
      }
    }
  }
}

void check_indices(const Problem& problem, const Table& indices, int64_t kv_head, int64_t& unpolled) {
  for (int64_t index = 0; index < problem.batch(); ++index) {
    const Sequence& sequence = problem.sequences[index];
    for (int64_t query = 0; query < sequence.q_len; ++query) {
      count_entries(unpolled, problem.indices_per_query);
      for (int64_t n = 0; n < problem.indices_per_query; ++n) {
        const int64_t key = indices.index(index, sequence.q_begin + query, n, kv_head);
        if (key >= problem.kv_capacity) {
          fail("indices holds ", key, " for query ", query, " of sequence ", index, "; expected a key below ",
               problem.kv_capacity, ", or a negative value for none");
        }
      }
    }
  }
}

void check_indices(const Problem& problem, const Table& indices) {
  int64_t unpolled = 0;
  const int64_t heads = indices.strides[3] != 0 ? problem.kv_heads : 1;
  for (int64_t head = 0; head < heads; ++head) check_indices(problem, indices, head, unpolled);
}

}  // namespace

Arguments arguments_of(const Options& options, Device device) {
  Arguments arguments{.seed = options.seed, .executor = options.executor};
  arguments.mask_mod = options.mask_mod;
  arguments.score_mod = options.score_mod;
  for_each_table([](const char* /*name*/, auto& to, const auto& from) { to = from; }, arguments, options);
  if (device.kind == DeviceKind::cpu) return arguments;
  arguments.cu_seqlens_q = options.cu_seqlens_q;
  arguments.cu_seqlens_k = options.cu_seqlens_k;
  arguments.kv_lens = options.kv_lens;
  arguments.kv_starts = options.kv_starts;
  if (const auto* offsets = std::get_if<Tensor>(&options.q_offset)) arguments.q_offset = *offsets;
  return arguments;
}

Arguments with_defaults(Arguments given, const Arguments& defaults) {
  const auto fill = [](const char* /*name*/, auto& own, const auto& fallback) {
    if (!own && fallback) own = fallback;
  };
  for_each_table(fill, given, defaults);
  for_each_length(fill, given, defaults);
  fill("seed", given.seed, defaults.seed);
  fill("executor", given.executor, defaults.executor);
  fill("mask_mod", given.mask_mod, defaults.mask_mod);
  fill("score_mod", given.score_mod, defaults.score_mod);
  return given;
}

Tables view_tables(const Problem& problem, const Arguments& arguments) {
  Tables tables;
  if (const auto& slopes = arguments.alibi_slopes) {
    check_float("alibi_slopes", *slopes);
    tables.alibi_slopes =
        broadcast_view("alibi_slopes", *slopes, {problem.batch(), problem.heads}, "[B, Hq]", problem.device);
  }
  if (const auto& sinks = arguments.sinks) {
    check_float("sinks", *sinks);
    check_shape("sinks", *sinks, {problem.heads});
    tables.sinks = broadcast_view("sinks", *sinks, {problem.heads}, "", problem.device);
  }
  if (const auto& pages = arguments.block_table) {
    tables.block_table = integers_view("block_table", *pages, {problem.batch(), problem.table_pages}, problem.device);
  }
  if (arguments.mask) tables.mask = mask_view(problem, *arguments.mask);
  if (arguments.block_mask) tables.block_mask = block_mask_view(problem, *arguments.block_mask);
  if (arguments.indices) tables.indices = indices_view(problem, *arguments.indices);
  if (arguments.q_rope)
    tables.q_rope = rope_view("q_rope", problem, *arguments.q_rope, problem.q_shape, problem.layout);
  if (arguments.k_rope)
    tables.k_rope = rope_view("k_rope", problem, *arguments.k_rope, problem.k_shape, problem.kv_layout());
  if (!problem.on_host()) tables.lengths = lengths_view(problem, arguments);
  tables.seed = arguments.seed.value_or(0);
  tables.mask_mod = arguments.mask_mod;
  tables.score_mod = arguments.score_mod;
  return tables;
}

Tables bind_tables(const Problem& problem, const Arguments& arguments) {
  for_each_table(check_planned, problem, arguments);
  check_planned_mod(problem, Feature::mask_mod, arguments.mask_mod);
  check_planned_mod(problem, Feature::score_mod, arguments.score_mod);
  problem.on_host() ? for_each_length(refuse_length, arguments)
                    : for_each_length(check_planned, problem.lengths, arguments);
  if (problem.dropout && !arguments.seed) {
    fail("dropout_p is ", problem.dropout.probability, " but there is no seed; expected one");
  }
  const Tables tables = view_tables(problem, arguments);
  check_forms(problem, tables);
  if (problem.on_host() && problem.block_table) check_page_ids(problem, tables.block_table);
  if (problem.on_host() && problem.indices) check_indices(problem, tables.indices);
  return tables;
}

double sample_block_density(const Problem& problem, const Table& block_mask) {
  constexpr int kSamples = 512;
  if (block_mask.data == nullptr || !problem.on_host() || problem.max_q_len == 0 || problem.batch() == 0) return 1;
  std::minstd_rand random;
  double seen = 0, visible = 0;
  for (int n = 0; n < kSamples; ++n) {
    const int64_t batch = static_cast<int64_t>(random()) % problem.batch();
    const Sequence& sequence = problem.sequences[batch];
    if (sequence.q_len == 0) continue;
    const int64_t query = static_cast<int64_t>(random()) % sequence.q_len;
    const Range keys = seen_by(problem, sequence, query).near;
    if (keys.empty()) continue;
    const int64_t key = keys.begin + static_cast<int64_t>(random()) % keys.size();
    const std::byte* block =
        block_mask.at(batch, n % problem.heads, query / problem.block_size.rows, key / problem.block_size.keys);
    seen += static_cast<double>(keys.size());
    visible += *block != std::byte{0} ? static_cast<double>(keys.size()) : 0;
  }
  return visible > 0 ? visible / seen : 1.0 / kSamples;
}

}  // namespace fourstroke
