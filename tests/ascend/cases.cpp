#include "cases.h"

#include "plan/ascend/checklist.h"

namespace fourstroke::ascend {
namespace {

std::string list(const std::vector<model::Hazard>& hazards) {
  std::string text;
  for (const model::Hazard& hazard : hazards) text += "\n" + hazard.text();
  return text;
}

Shape stored_shape(const Case& c, Layout layout, int64_t width) {
  return c.page_size != 0 ? heads_shape(layout, std::ssize(c.block_table), c.page_size, c.kv_heads, width)
                          : heads_shape(layout, c.batch, c.kv_len, c.kv_heads, width);
}

}  // namespace

void add_mask(Case& setup, DType dtype, Dice& dice) {
  Shape shape = setup.problem().scores_shape();
  for (int axis = 0; axis < 3; ++axis) shape.extents.at(axis) = dice.one_in(2) ? 1 : shape.extents.at(axis);
  const MutableTensor mask = setup.mask.emplace(shape, dtype).tensor();
  for (int64_t offset = 0; offset < size_in_bytes(mask); offset += size_of(dtype)) {
    std::byte* element = static_cast<std::byte*>(mask.data) + offset;
    const double bias = dice.one_in(3) ? -kInfinity : std::normal_distribution<double>()(dice.random);
    dtype == DType::boolean ? write(element, std::isfinite(bias)) : write_float(element, dtype, bias);
  }
}

std::string Case::text() const {
  std::string text =
      concat(chip, " seed ", seed, ": batch ", batch, ", heads ", heads, "/", kv_heads, ", ", q_len, " x ", kv_len,
             ", widths ", dim, "/", v_dim, ", ", name_of(dtype), causal ? ", causal" : "", ", ", name_of(numbers),
             latent ? ", latent" : "", mask ? ", mask" : "", rope_dim != 0 ? ", rope" : "",
             sinks.empty() ? "" : ", sinks", softcap ? ", softcap" : "", kv_starts.empty() ? "" : ", kv_starts",
             page_size != 0 ? ", paged" : "", ", ", name_of(layout), out_format ? name_of(*out_format) : "");
  for (const auto& [name, value] : set) text += concat(" ", name, "=", value);
  return text;
}

Options Case::options() const {
  Options options{.layout = layout, .scale = scale, .causal = causal, .window = window, .keep_first = keep_first};
  const auto list = [](const std::vector<int64_t>& values) {
    return values.empty() ? std::nullopt : std::optional(Tensor(values.data(), DType::int64, {std::ssize(values)}));
  };
  options.chunk = chunk;
  if (q_offset) options.q_offset = *q_offset;
  options.out_format = out_format;
  options.softcap = softcap;
  if (mask) options.mask = mask->tensor();
  if (!sinks.empty()) options.sinks = Tensor(sinks.data(), DType::float32, {heads});
  options.kv_starts = list(kv_starts);
  options.kv_lens = list(kv_lens);
  options.cu_seqlens_q = list(cu_seqlens_q);
  options.cu_seqlens_k = list(cu_seqlens_k);
  if (page_size != 0) options.block_table = Tensor(block_table.data(), DType::int64, {batch, kv_len / page_size});
  if (!block_mask.empty()) {
    const int64_t rows = ceil_div(q_len, block_size.rows), keys = ceil_div(kv_len, block_size.keys);
    options.block_mask =
        Tensor(block_mask.data(), DType::boolean, {batch, std::ssize(block_mask) / batch / rows / keys, rows, keys});
    options.block_size = block_size;
  }
  if (rope_dim != 0) {
    options.q_rope = placeholder(heads_shape(layout, batch, q_len, heads, rope_dim), dtype);
    options.k_rope = placeholder(stored_shape(*this, kv_layout(options), rope_dim), dtype);
  }
  return options;
}

Problem Case::problem() const {
  const Options described = options();
  const auto operand = [&](Role role, Layout order, const Shape& shape, bool columns) -> Operand {
    if (numbers == Numbers::plain || (numbers == Numbers::antiquant && role == Role::q))
      return Tensor(placeholder(shape, dtype));
    Quantization how{numbers == Numbers::mxfp8 ? Format::mxfp8 : Format::int8};
    if (columns) how.granularity = Granularity::channel;
    return describe_quantized(shape, dtype, how, role, order);
  };
  const Layout order = kv_layout(described);
  Problem problem = make_problem(operand(Role::q, layout, heads_shape(layout, batch, q_len, heads, dim), false),
                                 operand(Role::k, order, stored_shape(*this, order, dim), key_columns),
                                 operand(Role::v, order, stored_shape(*this, order, v_dim), value_columns), described);
  problem.v_is_view_of_k = latent;
  if (problem.block_mask)
    problem.block_density = sample_block_density(problem, view_tables(problem, arguments_of(described)).block_mask);
  return problem;
}

void expect_clean(const Case& setup) {
  Trial trial = setup.trial();
  trial.with_lse = setup.seed % 3 != 0;
  const Outcome outcome = trial.run();
  EXPECT_TRUE(clean(outcome)) << setup.text();
  EXPECT_EQ(outcome.simulation.statistics.full_barriers, planned_barriers(trial.plan.tiling)) << setup.text();
}

testing::AssertionResult found(const Outcome& outcome, model::HazardKind kind, const std::string& place) {
  const auto& hazards = outcome.simulation.hazards;
  for (const model::Hazard& hazard : hazards) {
    if (hazard.kind == kind && hazard.buffer.find(place) != std::string::npos) return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "no " << name_of(kind) << " in '" << place << "' among:" << list(hazards);
}

testing::AssertionResult clean(const Outcome& outcome) {
  if (!outcome.simulation.hazards.empty()) return testing::AssertionFailure() << list(outcome.simulation.hazards);
  if (outcome.accurate() && outcome.error <= 2 * outcome.rounding + outcome.allowance)
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "error " << outcome.error << ", rounding " << outcome.rounding << ", lse error "
                                     << outcome.lse_error;
}

}  // namespace fourstroke::ascend
