#include "reference/reference.h"

#include <cmath>
#include <set>
#include <vector>

#include "plan/json.h"

namespace fourstroke::reference {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

struct Row {
  int64_t batch, query, head;
};

struct Score {
  Slot slot;
  double value;
};

int64_t chunk_of(int64_t position, int64_t chunk) {
  return position >= 0 ? position / chunk : (position + 1) / chunk - 1;
}

/// What the masks add to a score, or kHidden.
double bias(const Problem& problem, const Row& row, int64_t key) {
  const int64_t position = row.query + problem.sequences[row.batch].q_offset;
  const bool in_window = position - problem.window_left <= key && key <= position + problem.window_right;
  if (problem.causal && key > position) return kHidden;
  if (!in_window && key >= problem.keep_first) return kHidden;
  if (problem.chunk != 0 && chunk_of(key, problem.chunk) != chunk_of(position, problem.chunk)) return kHidden;
  if (problem.block_mask && *problem.block_mask.at(row.batch, row.head, row.query / problem.block_size.rows,
                                                   key / problem.block_size.keys) == std::byte{0}) {
    return kHidden;
  }
  double added = 0;
  if (problem.mask && problem.mask.dtype == DType::boolean) {
    added = *problem.mask.at(row.batch, row.head, row.query, key) == std::byte{0} ? kHidden : 0;
  } else if (problem.mask) {
    added = problem.mask.number(row.batch, row.head, row.query, key);
  }
  if (added == kHidden || !problem.alibi_slopes) return added;
  return added - problem.alibi_slopes.number(row.batch, row.head) * static_cast<double>(std::abs(position - key));
}

std::vector<Score> visible_scores(const Problem& problem, const Operands& operands, const Row& row) {
  const Sequence& sequence = problem.sequences[row.batch];
  const Slot query{row.batch, sequence.q_begin + row.query};
  std::vector<double> q(problem.head_dim);
  for (int64_t d = 0; d < problem.head_dim; ++d) q[d] = read_value(operands.q, query, row.head, d);
  std::set<int64_t> chosen;
  for (int64_t n = 0; n < problem.indices_per_query; ++n)
    chosen.insert(problem.indices.index(row.batch, query.token, n));

  std::vector<Score> scores;
  for (int64_t key = sequence.valid_keys.begin; key < sequence.valid_keys.end; ++key) {
    const double added = bias(problem, row, key);
    if (added == kHidden || (problem.indices && !chosen.contains(key))) continue;
    const Slot slot = problem.slot(row.batch, key);
    double score = 0;
    for (int64_t d = 0; d < problem.head_dim; ++d)
      score += q[d] * read_value(operands.k, slot, row.head / problem.group, d);
    score *= problem.scale;
    if (problem.softcap != 0) score = problem.softcap * std::tanh(score / problem.softcap);
    if (score + added != kHidden) scores.push_back({slot, score + added});
  }
  return scores;
}

void attend_row(const Problem& problem, const Operands& operands, const Row& row) {
  const std::vector<Score> scores = visible_scores(problem, operands, row);
  const double sink = problem.sinks ? problem.sinks.number(row.head) : kHidden;
  double max = sink;
  for (const Score& score : scores) max = std::max(max, score.value);

  double sum = sink == kHidden ? 0 : std::exp(sink - max);
  std::vector<double> out(problem.v_head_dim);
  for (const Score& score : scores) {
    const double weight = std::exp(score.value - max);
    sum += weight;
    for (int64_t d = 0; d < problem.v_head_dim; ++d) {
      out[d] += weight * read_value(operands.v, score.slot, row.head / problem.group, d);
    }
  }

  const int64_t token = problem.sequences[row.batch].q_begin + row.query;
  std::byte* target = operands.out.row(row.batch, token, row.head);
  for (int64_t d = 0; d < problem.v_head_dim; ++d) {
    write_float(target + d * operands.out.dim_stride, operands.out.dtype, scores.empty() ? 0 : out[d] / sum);
  }
  if (operands.lse) write_float(operands.lse.at(row.batch, row.head, token), DType::float32, max + std::log(sum));
}

class ReferencePlan final : public BackendPlan {
 public:
  [[nodiscard]] std::string to_json(const Problem& /*problem*/) const override {
    return JsonObject().add("kernel", "reference").text();
  }
  [[nodiscard]] std::string report(const Problem& /*problem*/) const override {
    return "The reference computes one row at a time in float64, on one thread.\n";
  }
  [[nodiscard]] std::size_t workspace_bytes() const override { return 0; }
  void run(const Problem& problem, const Operands& operands, std::byte* /*workspace*/,
           Executor& /*executor*/) const override {
    attend(problem, operands);
  }
};

}  // namespace

void attend(const Problem& problem, const Operands& operands) {
  for (int64_t batch = 0; batch < problem.batch(); ++batch) {
    for (int64_t head = 0; head < problem.heads; ++head) {
      for (int64_t query = 0; query < problem.sequences[batch].q_len; ++query) {
        attend_row(problem, operands, {batch, query, head});
      }
    }
  }
}

Backend backend() {
  return {.info = {"reference", "run on hardware", ""},
          .target = "reference",
          .refusal =
              [](const Problem& problem) {
                return problem.out_format ? "backend 'reference' has no out_format; quantize its result" : "";
              },
          .plan = [](const Problem&, const Overrides&, int) { return std::make_unique<ReferencePlan>(); }};
}

}  // namespace fourstroke::reference
