#include "plan/ascend/workload.h"

#include <random>
#include <utility>

#include "core/visibility.h"

namespace fourstroke::ascend {
namespace {

const char* missing_feature(const Problem& problem) {
  const auto starts_late = [](const Sequence& sequence) { return sequence.valid_keys.begin != 0; };
  if (problem.quantized()) return "quantized tensors";
  if (problem.chunk != 0) return "chunk";
  if (problem.mask) return "mask";
  if (problem.indices) return "indices";
  if (problem.softcap != 0) return "softcap";
  if (problem.alibi_slopes) return "alibi_slopes";
  if (problem.sinks) return "sinks";
  if (std::any_of(problem.sequences.begin(), problem.sequences.end(), starts_late)) return "kv_starts";
  return nullptr;
}

Visibility visibility_of(const Problem& problem) {
  Visibility rule{problem.causal, problem.window_left, problem.window_right, problem.keep_first, 0, 0, {}};
  if (!problem.block_mask) return rule;
  rule.block_rows = problem.block_size.rows;
  rule.block_keys = problem.block_size.keys;
  uint64_t size = ceil_div(problem.kv_capacity, rule.block_keys);
  const auto axis = [&](int index, int64_t extent) {
    return problem.block_mask.strides.at(index) == 0 ? 0 : std::exchange(size, size * extent);
  };
  rule.blocks.token = axis(2, ceil_div(problem.max_q_len, rule.block_rows));
  rule.blocks.head = axis(1, problem.heads);
  rule.blocks.batch = axis(0, problem.batch());
  return rule;
}

/// Planning must stay quick, so this looks at a fixed number of the keys that queries see by position.
double sample_block_density(const Problem& problem) {
  constexpr int kSamples = 512;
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
    const std::byte* block = problem.block_mask.at(batch, n % problem.heads, query / problem.block_size.rows, key / problem.block_size.keys);
    seen += static_cast<double>(keys.size());
    visible += *block != std::byte{0} ? static_cast<double>(keys.size()) : 0;
  }
  return visible > 0 ? visible / seen : 1.0 / kSamples;
}

}  // namespace

std::string refusal(const Problem& problem) {
  if (problem.dtype != DType::float16 && problem.dtype != DType::bfloat16) {
    return concat("q is ", name_of(problem.dtype), "; the Ascend kernel takes float16 or bfloat16");
  }
  // A strided copy to GM counts the bytes between two tokens in 32 bits.
  if (constexpr int64_t kMaxHeads = 1 << 20; problem.heads > kMaxHeads) {
    return concat("q has ", problem.heads, " heads; the Ascend kernel takes up to ", kMaxHeads);
  }
  const char* feature = missing_feature(problem);
  return feature != nullptr ? concat("the Ascend kernel does not take ", feature) : "";
}

Workload::Workload(const Problem& problem)
    : batch(problem.batch()),
      kv_heads(problem.kv_heads),
      group(problem.group),
      head_dim(problem.head_dim),
      v_head_dim(problem.v_head_dim),
      q_len(problem.max_q_len),
      kv_batches(problem.kv_layout() == Layout::thd ? 1 : problem.k_shape.extents[0]),
      kv_tokens(problem.k_shape.extents[problem.kv_layout() == Layout::thd ? 0 : problem.kv_layout() == Layout::bshd ? 1 : 2]),
      dtype(problem.dtype),
      layout(problem.layout),
      kv_layout(problem.kv_layout()),
      scale(static_cast<float>(problem.scale)),
      paged(problem.block_table),
      latent(problem.v_is_view_of_k),
      visibility(visibility_of(problem)) {
  if (paged) pages = problem.kv_capacity / problem.page_size;
  for (const Sequence& sequence : problem.sequences) {
    if (sequence.q_len == 0) continue;
    ++q_lens[sequence.q_len];
    queries += static_cast<double>(sequence.q_len);
    const int64_t samples = std::min<int64_t>(sequence.q_len, edges() == 0 ? 1 : 32);
    int64_t most = seen_by(problem, sequence, sequence.q_len - 1).count();
    for (int64_t n = 0; n < samples; ++n) {
      const int64_t keys = seen_by(problem, sequence, (2 * n + 1) * sequence.q_len / (2 * samples)).count();
      mean_keys += static_cast<double>(keys) * static_cast<double>(sequence.q_len) / static_cast<double>(samples);
      most = std::max(most, keys);
    }
    longest_keys = std::max<int64_t>(longest_keys, most);
    stored_keys += static_cast<double>(seen_by_any(problem, sequence, {0, sequence.q_len}).count());
  }
  mean_keys /= std::max(queries, 1.0);
  q_tokens = layout == Layout::thd ? static_cast<uint32_t>(queries) : q_len;
  if (problem.block_mask && problem.block_mask.data != nullptr && queries > 0) block_density = sample_block_density(problem);
}

}  // namespace fourstroke::ascend
