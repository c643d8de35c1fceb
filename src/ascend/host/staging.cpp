#include "ascend/host/staging.h"

#include <cfloat>

#include "ascend/host/arguments.h"

namespace fourstroke::ascend {
namespace {

/// The form of a view's copy, without an address.
struct Dense : MutableHeads {
  Dense(const Heads& view, DType type, Layout layout)
      : MutableHeads{nullptr, type, view.batches, view.tokens, view.heads, view.width} {
    const auto place = [&](int64_t extent, int64_t& stride) { stride = std::exchange(bytes, bytes * extent); };
    place(width, dim_stride);
    layout == Layout::bhsd ? place(tokens, token_stride) : place(heads, head_stride);
    layout == Layout::bhsd ? place(heads, head_stride) : place(tokens, token_stride);
    place(batches, batch_stride);
    for (auto [extent, stride] : {std::pair{batches, &batch_stride}, {tokens, &token_stride}, {heads, &head_stride}}) {
      if (extent == 1) *stride = 0;
    }
  }

  [[nodiscard]] MutableHeads at(void* address) const {
    MutableHeads view = *this;
    view.data = static_cast<std::byte*>(address);
    return view;
  }

  int64_t bytes = size_of(dtype);
};

/// Between types, a finite number stays finite: a mask may hold the lowest float64.
void copy_elements(const Heads& from, const MutableHeads& to) {
  for_each_element(to, [&](int64_t batch, int64_t token, int64_t head, int64_t column) {
    const std::byte* source = from.row(batch, token, head) + column * from.dim_stride;
    std::byte* target = to.row(batch, token, head) + column * to.dim_stride;
    if (from.dtype == to.dtype) return void(std::memcpy(target, source, size_of(to.dtype)));
    const double value = read_float(source, from.dtype);
    write_float(target, to.dtype, std::isfinite(value) ? std::clamp<double>(value, -FLT_MAX, FLT_MAX) : value);
  });
}

Heads readable(const MutableHeads& view) { return std::bit_cast<Heads>(view); }

/// One element stands for all along an axis that is broadcast.
Heads without_repeats(Heads view, bool whole_rows) {
  const auto shorten = [](int64_t& extent, int64_t stride) {
    extent = stride == 0 ? std::min<int64_t>(extent, 1) : extent;
  };
  shorten(view.batches, view.batch_stride);
  shorten(view.tokens, view.token_stride);
  shorten(view.heads, view.head_stride);
  if (!whole_rows) shorten(view.width, view.dim_stride);
  return view;
}

/// A table's axes stand in for those of a view, in their order.
Heads heads_of(const Table& table, std::array<int64_t, 4> extents) {
  const auto [first, second, third, fourth] = table.strides;
  return {table.data, table.dtype, extents[0], extents[1], extents[2], extents[3], first, second, third, fourth};
}

Table table_of(const Heads& view) {
  return {view.data, view.dtype, true, {view.batch_stride, view.token_stride, view.head_stride, view.dim_stride}};
}

Heads lse_of(const Problem& problem, const Operands& operands) {
  const int64_t batches = problem.layout == Layout::thd ? 1 : problem.batch();
  return heads_of(std::bit_cast<Table>(operands.lse), {batches, problem.heads, problem.q_tokens, 1});
}

struct ResultForms {
  ResultForms(const Problem& problem, const Operands& operands)
      : out(readable(MutableHeads(operands.out)), problem.out_format ? operands.out.dtype : problem.dtype,
            problem.layout),
        scales(without_repeats(readable(operands.out.scales), false), operands.out.scales.dtype, problem.layout),
        lse(lse_of(problem, operands), DType::float32, Layout::bshd) {}

  Dense out, scales, lse;
};

class Stager {
 public:
  Stager(Allocator& device, const Problem& problem) : device_(device), problem_(problem) {}

  Input input(const char* name, const char* scales_name, Input tensor, Layout layout) {
    static_cast<Heads&>(tensor) = upload(name, tensor, layout, true);
    if (tensor.encoding.format) tensor.scales = upload(scales_name, tensor.scales, layout, false);
    return tensor;
  }

  Tables tables(const Tables& given, const Input& q, const Input& k, const TilingData& tiling) {
    const int64_t batch = problem_.batch(), heads = problem_.heads, rope = problem_.rope_dim;
    Tables tables;
    tables.mask = values("mask", given.mask, {batch, heads, problem_.max_q_len, problem_.kv_capacity});
    tables.q_rope = values("q_rope", given.q_rope, {q.batches, q.tokens, q.heads, rope});
    tables.k_rope = values("k_rope", given.k_rope, {k.batches, k.tokens, k.heads, rope});
    tables.sinks = values("sinks", given.sinks, {heads, 1, 1, 1});
    if (given.block_mask) {
      const Heads blocks =
          heads_of(given.block_mask, {batch, heads, ceil_div(problem_.max_q_len, problem_.block_size.rows),
                                      ceil_div(problem_.kv_capacity, problem_.block_size.keys)});
      const Dense form(without_repeats(blocks, false), blocks.dtype, Layout::bshd);
      tables.block_mask = table_of(as_given(form, device_.upload("block_mask", bytes_of(blocks, form)), blocks));
    }
    if (given.block_table)
      tables.block_table = page_table(given.block_table, ceil_div(tiling.most_keys, problem_.page_size));
    tables.lengths = lengths(tiling);
    return tables;
  }

 private:
  static std::vector<uint8_t> bytes_of(const Heads& view, const Dense& form) {
    std::vector<uint8_t> bytes(form.bytes);
    copy_elements(view, form.at(bytes.data()));
    return bytes;
  }

  /// The copy with the extents of the original.
  static Heads as_given(const Dense& form, const std::byte* address, const Heads& given) {
    return {address,           form.dtype,
            given.batches,     given.tokens,
            given.heads,       given.width,
            form.batch_stride, form.token_stride,
            form.head_stride,  form.width == given.width ? form.dim_stride : 0};
  }

  Heads upload(const char* name, const Heads& view, Layout layout, bool whole_rows) {
    const Dense form(without_repeats(view, whole_rows), view.dtype == DType::float64 ? DType::float32 : view.dtype,
                     layout);
    return as_given(form, device_.upload_values(name, form.bytes, [&] { return bytes_of(view, form); }), view);
  }

  Table values(const char* name, const Table& table, std::array<int64_t, 4> extents) {
    return table ? table_of(upload(name, heads_of(table, extents), Layout::bshd, true)) : Table{};
  }

  Table integers(const char* name, const std::vector<int64_t>& numbers, int64_t row = 1) {
    const auto* first = reinterpret_cast<const uint8_t*>(numbers.data());
    return {device_.upload(name, {first, first + 8 * numbers.size()}), DType::int64, true, {8 * row, 8}};
  }

  /// With only the entries that a valid key uses.
  Table page_table(const Table& given, int64_t pages) {
    std::vector<int64_t> table(problem_.batch() * pages);
    for (int64_t batch = 0; batch < problem_.batch(); ++batch) {
      const Range keys = problem_.sequences[batch].valid_keys;
      for (int64_t page = keys.begin / problem_.page_size; !keys.empty() && page * problem_.page_size < keys.end;
           ++page)
        table[batch * pages + page] = page_of(problem_, given, batch, page);
    }
    return integers("block_table", table, pages);
  }

  /// A table that would say only what the kernel assumes without it is left out.
  Lengths<Table> lengths(const TilingData& tiling) {
    Lengths<std::vector<int64_t>> all;
    bool cut = false, padded = false, shifted = false;
    for (const Sequence& sequence : problem_.sequences) {
      all.cu_seqlens_q.push_back(sequence.q_begin);
      all.cu_seqlens_k.push_back(sequence.kv_begin);
      all.kv_lens.push_back(sequence.valid_keys.end);
      all.kv_starts.push_back(sequence.valid_keys.begin);
      all.q_offset.push_back(sequence.q_offset);
      cut = cut || tiling.packed || sequence.valid_keys.end != tiling.most_keys;
      padded = padded || sequence.valid_keys.begin != 0;
      shifted = shifted || sequence.q_offset != problem_.q_offset.value_or(sequence.valid_keys.end - sequence.q_len);
    }
    all.cu_seqlens_q.push_back(problem_.sequences.empty() ? 0
                                                          : all.cu_seqlens_q.back() + problem_.sequences.back().q_len);
    all.cu_seqlens_k.push_back(tiling.kv_tokens);
    return {tiling.packed ? integers("cu_seqlens_q", all.cu_seqlens_q) : Table{},
            tiling.packed && !problem_.block_table ? integers("cu_seqlens_k", all.cu_seqlens_k) : Table{},
            cut ? integers("kv_lens", all.kv_lens) : Table{}, padded ? integers("kv_starts", all.kv_starts) : Table{},
            shifted ? integers("q_offset", all.q_offset) : Table{}};
  }

  Allocator& device_;
  const Problem& problem_;
};

}  // namespace

KernelArguments stage(Allocator& device, const KernelPlan& plan, const Problem& problem, const Operands& operands) {
  Stager stager(device, problem);
  Operands staged{stager.input("q", "q_scales", operands.q, problem.layout),
                  stager.input("k", "k_scales", operands.k, problem.kv_layout()),
                  {},
                  {},
                  {}};
  // A plan for a latent V refuses one that is not, when it makes the kernel's arguments.
  const bool latent = plan.tiling.latent && is_view_of(operands.v, operands.k);
  staged.v = latent ? staged.k : stager.input("v", "v_scales", operands.v, problem.kv_layout());
  staged.v.width = operands.v.width;
  staged.tables = stager.tables(operands.tables, operands.q, operands.k, plan.tiling);

  const ResultForms forms(problem, operands);
  staged.out = forms.out.at(device.allocate("out", forms.out.bytes));
  staged.out.encoding = operands.out.encoding;
  if (problem.out_format) staged.out.scales = forms.scales.at(device.allocate("out_scales", forms.scales.bytes));
  if (operands.lse)
    staged.lse = std::bit_cast<MutableTable>(table_of(readable(forms.lse.at(device.allocate("lse", forms.lse.bytes)))));
  return kernel_arguments(problem, plan.tiling, staged, device.allocate("workspace", plan.workspace_bytes()));
}

Results execute(Runtime& runtime, const KernelPlan& plan, const Problem& problem, const Operands& operands) {
  if (plan.tiling.tasks == 0) return {};
  const KernelArguments arguments = stage(runtime, plan, problem, operands);
  runtime.launch(plan, arguments);
  const auto download = [&](const Array& array, const Dense& form) {
    return array.address == 0 ? std::vector<uint8_t>()
                              : runtime.download(std::bit_cast<const std::byte*>(array.address), form.bytes);
  };
  const ResultForms forms(problem, operands);
  return {download(arguments.out, forms.out), download(arguments.out_scales, forms.scales),
          download(arguments.lse, forms.lse)};
}

void store(const Results& results, const Problem& problem, const Operands& operands) {
  const auto put = [](const std::vector<uint8_t>& bytes, const Dense& form, const MutableHeads& target) {
    if (!bytes.empty()) copy_elements(readable(form.at(const_cast<uint8_t*>(bytes.data()))), target);
  };
  const ResultForms forms(problem, operands);
  put(results.out, forms.out, operands.out);
  MutableHeads scales = operands.out.scales;
  scales.width = forms.scales.width;
  put(results.out_scales, forms.scales, scales);
  put(results.lse, forms.lse, std::bit_cast<MutableHeads>(lse_of(problem, operands)));
}

}  // namespace fourstroke::ascend
