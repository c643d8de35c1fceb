#include "reference/reference.h"

#include <cmath>
#include <set>
#include <utility>
#include <vector>

#include "core/interruption.h"
#include "plan/json.h"

namespace fourstroke::reference {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

struct Row {
  int64_t batch, query, head;
};

struct Score {
  int64_t key;
  double value;
  double slope;      ///< Of the soft cap.
  double kept;       ///< What dropout multiplies the weight by.
  float unmodified;  ///< What a ScoreMod received.
};

/// A tile of one row and one key. Mods work in float32, so what passes through them is rounded to that.
class Pair {
 public:
  Pair(const Problem& problem, const Row& row, int64_t key)
      : head_(static_cast<int32_t>(row.head)),
        query_(static_cast<int32_t>(row.query)),
        key_(static_cast<int32_t>(key)),
        sequence_(row.batch),
        q_offset_(problem.sequences[row.batch].q_offset) {}

  [[nodiscard]] ScoreTile tile(const float* bias = nullptr) const {
    return {sequence_, q_offset_, {&head_, 1}, {&query_, 1}, {&key_, 1}, 1, 1, bias};
  }

 private:
  int32_t head_, query_, key_;
  int64_t sequence_, q_offset_;
};

/// Plain float32 skips read_value(), which would take most of the time.
void dequantize_row(const Input& tensor, Slot slot, int64_t head, double* values) {
  if (tensor.dtype == DType::float32) {
    const std::byte* row = tensor.row(slot.batch, slot.token, head);
    for (int64_t d = 0; d < tensor.width; ++d) values[d] = read<float>(row + d * tensor.dim_stride);
  } else {
    for (int64_t d = 0; d < tensor.width; ++d) values[d] = read_value(tensor, slot, head, d);
  }
}

std::vector<double> read_row(const Input& tensor, Slot slot, int64_t head) {
  std::vector<double> values(tensor.width);
  dequantize_row(tensor, slot, head, values.data());
  return values;
}

/// One head of a sequence's K or V, in float64. Dequantizing would take most of the time, so recent rows are kept. A
/// row that nobody asks for is never read.
class DequantizedRows {
 public:
  DequantizedRows(const Problem& problem, const Tables& tables, const Input& tensor, int64_t batch, int64_t head)
      : problem_(problem),
        tables_(tables),
        tensor_(tensor),
        batch_(batch),
        head_(head),
        keys_(std::min(problem.sequences[batch].valid_keys.size(), kMostRows), -1),
        values_(keys_.size() * tensor.width) {}

  /// Valid until the next call.
  const double* row(int64_t key) {
    const int64_t place = key % std::ssize(keys_);
    double* values = &values_[place * tensor_.width];
    if (std::exchange(keys_[place], key) != key)
      dequantize_row(tensor_, key_slot(problem_, tables_, batch_, key), head_, values);
    return values;
  }

 private:
  static constexpr int64_t kMostRows = 2048;

  const Problem& problem_;
  const Tables& tables_;
  const Input& tensor_;
  int64_t batch_, head_;
  std::vector<int64_t> keys_;
  std::vector<double> values_;
};

struct KvHead {
  KvHead(const Problem& problem, const Operands& operands, int64_t batch, int64_t head)
      : k(problem, operands.tables, operands.k, batch, head), v(problem, operands.tables, operands.v, batch, head) {}

  DequantizedRows k, v;
};

int64_t chunk_of(int64_t position, int64_t chunk) {
  return position >= 0 ? position / chunk : (position + 1) / chunk - 1;
}

/// What the masks add to a score, or kHidden.
double bias(const Problem& problem, const Tables& tables, const Row& row, int64_t key) {
  const int64_t position = row.query + problem.sequences[row.batch].q_offset;
  const bool in_window = position - problem.window_left <= key && key <= position + problem.window_right;
  if (problem.causal && key > position) return kHidden;
  if (!in_window && key >= problem.keep_first) return kHidden;
  if (problem.chunk != 0 && chunk_of(key, problem.chunk) != chunk_of(position, problem.chunk)) return kHidden;
  if (problem.block_mask && *tables.block_mask.at(row.batch, row.head, row.query / problem.block_size.rows,
                                                  key / problem.block_size.keys) == std::byte{0}) {
    return kHidden;
  }
  if (float hiding = 0; tables.mask_mod != nullptr && tables.mask_mod->mask(Pair(problem, row, key).tile(), &hiding)) {
    if (hiding == kHidden) return kHidden;
  }
  double added = 0;
  if (tables.mask && tables.mask.dtype == DType::boolean) {
    added = *tables.mask.at(row.batch, row.head, row.query, key) == std::byte{0} ? kHidden : 0;
  } else if (tables.mask) {
    added = tables.mask.number(row.batch, row.head, row.query, key);
  }
  if (added == kHidden || !problem.alibi_slopes) return added;
  return added - tables.alibi_slopes.number(row.batch, row.head) * static_cast<double>(std::abs(position - key));
}

std::vector<Score> visible_scores(const Problem& problem, const Operands& operands, KvHead& kv, const Row& row) {
  const Sequence& sequence = problem.sequences[row.batch];
  const Slot query{row.batch, sequence.q_begin + row.query};
  const std::vector<double> q = read_row(operands.q, query, row.head);
  std::set<int64_t> chosen;
  for (int64_t n = 0; n < problem.indices_per_query; ++n)
    chosen.insert(operands.tables.indices.index(row.batch, query.token, n, row.head / problem.group));

  const DropoutStream stream = Dropout::stream(operands.tables.seed, row.batch, row.head, row.query);
  std::vector<Score> scores;
  for (int64_t key = sequence.valid_keys.begin; key < sequence.valid_keys.end; ++key) {
    if ((key - sequence.valid_keys.begin) % 1024 == 0) throw_if_interrupted();
    const double added = bias(problem, operands.tables, row, key);
    if (added == kHidden || (problem.indices && !chosen.contains(key))) continue;
    const double* k = kv.k.row(key);
    double score = 0;
    for (int64_t d = 0; d < problem.head_dim; ++d) score += q[d] * k[d];
    for (int64_t d = 0; d < problem.rope_dim; ++d) {
      const Slot slot = key_slot(problem, operands.tables, row.batch, key);
      score += operands.tables.q_rope.number(query.batch, query.token, row.head, d) *
               operands.tables.k_rope.number(slot.batch, slot.token, row.head / problem.group, d);
    }
    score *= problem.scale;
    const double tangent = problem.softcap != 0 ? std::tanh(score / problem.softcap) : 0;
    if (problem.softcap != 0) score = problem.softcap * tangent;
    const auto unmodified = static_cast<float>(score);
    if (ScoreMod* mod = operands.tables.score_mod) {
      float modified = unmodified;
      const auto own_bias = static_cast<float>(added);
      mod->modify(Pair(problem, row, key).tile(&own_bias), &modified);
      score = modified;
    }
    const bool kept = stream.draw(static_cast<std::uint32_t>(key)) >= problem.dropout.threshold();
    if (score + added == kHidden) continue;
    scores.push_back({key, score + added, 1 - tangent * tangent, kept ? problem.dropout.gain() : 0, unmodified});
  }
  return scores;
}

struct Softmax {
  std::vector<Score> scores;  ///< With their weights in place of their values.
  double sink_weight = 0, lse = kHidden;
};

Softmax softmax(const Problem& problem, const Operands& operands, KvHead& kv, const Row& row) {
  Softmax result{visible_scores(problem, operands, kv, row)};
  const double sink = problem.sinks ? operands.tables.sinks.number(row.head) : kHidden;
  double max = sink;
  for (const Score& score : result.scores) max = std::max(max, score.value);
  double sum = sink == kHidden ? 0 : std::exp(sink - max);
  for (Score& score : result.scores) sum += score.value = std::exp(score.value - max);
  for (Score& score : result.scores) score.value /= sum;
  result.sink_weight = sink == kHidden ? 0 : std::exp(sink - max) / sum;
  result.lse = max + std::log(sum);
  return result;
}

void write_row(const double* values, const MutableHeads& tensor, Slot slot, int64_t head) {
  for (int64_t d = 0; d < tensor.width; ++d)
    write_float(tensor.row(slot, head) + d * tensor.dim_stride, tensor.dtype, values[d]);
}

void attend_row(const Problem& problem, const Operands& operands, KvHead& kv, const Row& row) {
  const Softmax weights = softmax(problem, operands, kv, row);
  std::vector<double> out(problem.v_head_dim);
  for (const Score& weight : weights.scores) {
    const double factor = weight.value * weight.kept;
    const double* v = kv.v.row(weight.key);
    for (int64_t d = 0; d < problem.v_head_dim; ++d) out[d] += factor * v[d];
  }
  const int64_t token = problem.sequences[row.batch].q_begin + row.query;
  write_row(out.data(), operands.out, {row.batch, token}, row.head);
  if (operands.lse) write_float(operands.lse.at(row.batch, row.head, token), DType::float32, weights.lse);
}

/// Writes the row's dQ and adds to the rest. dk and dv have a row for each key of the sequence.
void differentiate_row(const Problem& problem, const BackwardOperands& operands, KvHead& kv, const Row& row, double* dk,
                       double* dv) {
  const Operands& inputs = operands.inputs;
  const Softmax weights = softmax(problem, inputs, kv, row);
  const Slot query{row.batch, problem.sequences[row.batch].q_begin + row.query};
  const std::vector<double> q = read_row(inputs.q, query, row.head);
  const std::vector<double> d_outs = read_row(operands.d_out, query, row.head);
  const auto add = [](std::byte* sum, double value) { write_float(sum, DType::float32, read<float>(sum) + value); };

  std::vector<double> d_weights;
  double delta = operands.d_lse ? -operands.d_lse.number(row.batch, row.head, query.token) : 0;
  for (const Score& weight : weights.scores) {
    double& d_weight = d_weights.emplace_back();
    const double* v = kv.v.row(weight.key);
    for (int64_t d = 0; d < problem.v_head_dim; ++d) {
      const double d_out = weight.kept * d_outs[d];
      d_weight += d_out * v[d];
      dv[weight.key * problem.v_head_dim + d] += weight.value * d_out;
    }
    delta += weight.value * d_weight;
  }
  std::vector<double> dq(problem.head_dim);
  for (std::size_t n = 0; n < d_weights.size(); ++n) {
    const Score& weight = weights.scores[n];
    double d_score = weight.value * (d_weights[n] - delta);
    if (operands.d_mask) add(operands.d_mask.at(row.batch, row.head, row.query, weight.key), d_score);
    if (ScoreMod* mod = inputs.tables.score_mod) {
      auto gradient = static_cast<float>(d_score);
      mod->differentiate(Pair(problem, row, weight.key).tile(), &weight.unmodified, &gradient, /*accumulate=*/true);
      d_score = gradient;
    }
    const double* k = kv.k.row(weight.key);
    for (int64_t d = 0; d < problem.head_dim; ++d) {
      const double d_product = d_score * weight.slope * problem.scale;
      dq[d] += d_product * k[d];
      dk[weight.key * problem.head_dim + d] += d_product * q[d];
    }
  }
  write_row(dq.data(), operands.dq, query, row.head);
  if (operands.d_sinks) add(operands.d_sinks.at(row.head), -weights.sink_weight * delta);
}

void differentiate(const Problem& problem, const BackwardOperands& operands) {
  operands.inputs.tables.start_mods(1);
  for (int64_t batch = 0; batch < problem.batch(); ++batch) {
    const Range keys = problem.sequences[batch].valid_keys;
    for (int64_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      KvHead kv(problem, operands.inputs, batch, kv_head);
      std::vector<double> dk(keys.end * problem.head_dim);
      std::vector<double> dv(keys.end * problem.v_head_dim);
      for (int64_t row = 0; row < problem.sequences[batch].q_len * problem.group; ++row) {
        const int64_t head = kv_head * problem.group + row % problem.group;
        differentiate_row(problem, operands, kv, {batch, row / problem.group, head}, dk.data(), dv.data());
      }
      for (int64_t key = keys.begin; key < keys.end; ++key) {
        write_row(&dk[key * problem.head_dim], operands.dk, key_slot(problem, operands.inputs.tables, batch, key),
                  kv_head);
        write_row(&dv[key * problem.v_head_dim], operands.dv, key_slot(problem, operands.inputs.tables, batch, key),
                  kv_head);
      }
    }
  }
}

void key_mass(const Problem& problem, const Operands& operands, const MutableTable& mass, Executor& /*executor*/) {
  operands.tables.start_mods(1);
  for (int64_t batch = 0; batch < problem.batch(); ++batch) {
    const Sequence& sequence = problem.sequences[batch];
    for (int64_t head = 0; head < problem.heads; ++head) {
      KvHead kv(problem, operands, batch, head / problem.group);
      std::vector<double> sums(sequence.valid_keys.end);
      for (int64_t query = 0; query < sequence.q_len; ++query) {
        const Softmax weights = softmax(problem, operands, kv, {batch, query, head});
        for (const Score& weight : weights.scores) sums[weight.key] += weight.value;
      }
      for (int64_t key = 0; key < std::ssize(sums); ++key)
        write(mass.at(batch, head, key), static_cast<float>(sums[key]));
    }
  }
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

class ReferenceBackwardPlan final : public BackendBackwardPlan {
 public:
  [[nodiscard]] std::string to_json() const override {
    return JsonObject().add("version", 1).add("kernel", "reference").text();
  }
  [[nodiscard]] std::size_t workspace_bytes() const override { return 0; }
  void run(const Problem& problem, const BackwardOperands& operands, std::byte* /*workspace*/,
           Executor& /*executor*/) const override {
    differentiate(problem, operands);
  }
};

}  // namespace

void attend(const Problem& problem, const Operands& operands) {
  attend(problem, operands, [](int64_t, int64_t, int64_t) { return true; });
}

void attend(const Problem& problem, const Operands& operands, const RowFilter& wanted) {
  operands.tables.start_mods(1);
  for (int64_t batch = 0; batch < problem.batch(); ++batch) {
    for (int64_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      KvHead kv(problem, operands, batch, kv_head);
      for (int64_t row = 0; row < problem.sequences[batch].q_len * problem.group; ++row) {
        const int64_t query = row / problem.group, head = kv_head * problem.group + row % problem.group;
        if (wanted(batch, query, head)) attend_row(problem, operands, kv, {batch, query, head});
      }
    }
  }
}

Backend backend() {
  using enum Feature;
  const Features differentiable{mixed_types, packed,       kv_starts,  causal,  window,       keep_first, chunk,
                                mask,        float64_mask, block_mask, softcap, alibi_slopes, sinks,      dropout};
  const Features mods{mask_mod, score_mod};
  return {
      .info = {"reference", "run on hardware", ""},
      .target = "reference",
      .features = differentiable | mods |
                  Features{quantized_q, int8, fp8_e4m3, mxfp8, q8_0, q4_0, zero_points, channel_scales, block_table,
                           rope, indices, share_prefix, mla},
      .plan = [](const Problem&, const Overrides&, int) { return std::make_unique<ReferencePlan>(); },
      .backward_features = differentiable | mods,
      .plan_backward = [](const Problem&, const TableForm&, int) { return std::make_unique<ReferenceBackwardPlan>(); },
      .key_mass = key_mass};
}

}  // namespace fourstroke::reference
