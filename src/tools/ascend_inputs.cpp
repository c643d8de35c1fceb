#include "tools/ascend_inputs.h"

#include <cmath>
#include <numeric>
#include <random>

#include "ascend/model/storage.h"

namespace fourstroke::ascend {
namespace {

template <class Data>
BasicTensor<Data> dense(Data* data, DType dtype, const Shape& shape) {
  return {data, dtype, {shape.extents.begin(), shape.extents.begin() + shape.rank}};
}

/// Dense. `count(sequence)` gives the tokens to fill, and `locate(batch, token)` their places.
template <class Count, class Locate>
fourstroke::Buffer normal_values(const Problem& problem, const Shape& shape, Layout layout, std::mt19937& random,
                                 Count count, Locate locate) {
  std::normal_distribution<float> normal;
  fourstroke::Buffer values(shape, problem.dtype);
  std::memset(values.tensor().data, model::Storage::kPoison, size_in_bytes(values.tensor()));
  const MutableHeads view = values.heads(layout);
  for (int64_t batch = 0; batch < problem.batch(); ++batch) {
    for (int64_t token = 0; token < count(problem.sequences[batch]); ++token) {
      const Slot slot = locate(batch, token);
      for (int64_t head = 0; head < view.heads; ++head) {
        std::byte* row = view.row(slot.batch, slot.token, head);
        for (int64_t d = 0; d < view.width; ++d) write_float(row + d * view.dim_stride, view.dtype, normal(random));
      }
    }
  }
  return values;
}

Operand encoded(const Tensor& values, const Encoding& encoding, Role role, Layout layout) {
  if (!encoding.format) return values;
  Quantization how{*encoding.format};
  if (how.format == Format::int8 && encoding.column_scales) how.granularity = Granularity::channel;
  return quantize(values, how, role, layout);
}

/// The relative error that a quantized kernel adds on purpose, by rounding values of its own.
double quantization_error(const Workload& workload) {
  // E4M3 rounds by up to 2^-4, evenly spread. int8 has 127 steps up to the largest of a row, which for normal values is
  // under four times the typical one. P in int8 has a second plane, so only float16 on its way there rounds it.
  const double e4m3 = 0x1p-4 / std::sqrt(3.0), int8 = 4.0 / 127 / std::sqrt(12.0);
  const double weights = workload.numbers == Numbers::mxfp8 ? e4m3 : workload.numbers == Numbers::int8 ? 0x1p-11 : 0;
  return std::hypot(weights, workload.output == OutputType::mxfp8  ? e4m3
                             : workload.output == OutputType::int8 ? int8
                                                                   : 0);
}

}  // namespace

SeededInputs::SeededInputs(const Problem& problem, const Workload& workload, const Tables& tables, uint32_t seed)
    : tables_(tables) {
  std::mt19937 random(seed);
  const auto queries = [](const Sequence& sequence) { return sequence.q_len; };
  const auto keys = [](const Sequence& sequence) { return sequence.valid_keys.end; };
  const auto query_slot = [&](int64_t batch, int64_t token) {
    return Slot{batch, problem.sequences[batch].q_begin + token};
  };
  const auto stored_at = [&](int64_t batch, int64_t key) { return key_slot(problem, tables, batch, key); };
  const auto add = [&](fourstroke::Buffer values, const Encoding& encoding, Role role, Layout layout) {
    inputs_.push_back(encoded(values.tensor(), encoding, role, layout));
    memory_.push_back(std::move(values));
  };
  const Layout kv_layout = problem.kv_layout();
  add(normal_values(problem, problem.q_shape, problem.layout, random, queries, query_slot), problem.q_encoding, Role::q,
      problem.layout);
  add(normal_values(problem, problem.k_shape, kv_layout, random, keys, stored_at), problem.k_encoding, Role::k,
      kv_layout);
  if (!workload.latent)
    add(normal_values(problem, problem.v_shape, kv_layout, random, keys, stored_at), problem.v_encoding, Role::v,
        kv_layout);
  if (problem.rope_dim == 0) return;
  const auto rope = [&](Shape shape, Layout layout, auto count, auto locate) {
    shape.extents.at(shape.rank - 1) = problem.rope_dim;
    const MutableHeads view =
        memory_.emplace_back(normal_values(problem, shape, layout, random, count, locate)).heads(layout);
    return Table{
        view.data, view.dtype, true, {view.batch_stride, view.token_stride, view.head_stride, view.dim_stride}};
  };
  tables_.q_rope = rope(problem.q_shape, problem.layout, queries, query_slot);
  tables_.k_rope = rope(problem.k_shape, kv_layout, keys, stored_at);
}

Operands SeededInputs::operands(const Problem& problem, std::vector<double>& out, std::vector<float>& lse) const {
  lse.resize((problem.layout == Layout::thd ? 1 : problem.batch()) * problem.heads * problem.q_tokens);
  out.resize(lse.size() * problem.v_head_dim);
  const Layout layout = problem.layout;
  const Input k = input_view("k", inputs_[1], problem.kv_layout());
  Input v = input_view("v", inputs_.back(), problem.kv_layout());
  v.width = problem.v_head_dim;
  const Shape out_shape = problem.out_shape();
  const Shape lse_shape = problem.lse_shape();
  return {input_view("q", inputs_[0], layout),
          k,
          v,
          output_view("out", dense<void>(out.data(), DType::float64, out_shape), layout, out_shape),
          writable(lse_view("lse", dense<void>(lse.data(), DType::float32, lse_shape), layout, lse_shape)),
          tables_};
}

double squared_norm(const std::vector<double>& values) {
  return std::inner_product(values.begin(), values.end(), values.begin(), std::numeric_limits<double>::min());
}

Tolerance::Tolerance(const Workload& workload, DType dtype, const std::vector<double>& exact)
    : allowance(quantization_error(workload)) {
  const double norm = squared_norm(exact);
  double count = 0;
  for (const double value : exact) {
    uint64_t rounded = 0;
    write_float(&rounded, dtype, value);
    count += value != 0 ? 1 : 0;
    rounding += std::pow(read_float(&rounded, dtype) - value, 2);
  }
  rounding = std::sqrt(rounding / norm);
  const double last_place = dtype == DType::float16 ? 0x1p-10 : 0x1p-7;
  if (workload.key_columns) {
    // V0 rounds K to 16 bits after it has applied the scales, which moves the scores.
    allowance += last_place / 2;
    lse_tolerance = 2 * last_place;
  }
  // A few elements may all round luckily. They get one unit in the last place of a typical V each.
  tolerance = count >= 256 ? 2 * rounding + allowance : (last_place + 4 * allowance) * std::sqrt(count / norm);
}

}  // namespace fourstroke::ascend
