#include "plan/ascend/summary.h"

#include "core/visibility.h"

namespace fourstroke::ascend {
namespace {

std::optional<Numbers> numbers_of(const Problem& problem) {
  if (problem.all_in(Format::mxfp8)) return Numbers::mxfp8;
  if (problem.all_in(Format::int8)) return Numbers::int8;
  if (problem.q_encoding.format || problem.k_encoding.format != problem.v_encoding.format) return std::nullopt;
  if (problem.k_encoding.format == Format::int8) return Numbers::antiquant;
  return problem.k_encoding.format ? std::nullopt : std::optional(Numbers::plain);
}

OutputType output_of(const Problem& problem) {
  if (problem.out_format) return problem.out_format == Format::int8 ? OutputType::int8 : OutputType::mxfp8;
  if (problem.dtype == DType::float32) return OutputType::float32;
  return problem.dtype == DType::float16 ? OutputType::float16 : OutputType::bfloat16;
}

std::string mx_refusal(const Problem& problem) {
  const auto straddles = [](const Sequence& sequence) {
    return sequence.kv_begin % kScaleBlock != 0 && !sequence.valid_keys.empty();
  };
  if (problem.page_size % kScaleBlock != 0) {
    return concat("k has pages of ", problem.page_size,
                  " keys; on Ascend, mxfp8 needs a multiple of the 32 that share a scale of v");
  }
  if (!problem.on_host() && problem.layout == Layout::thd && !problem.block_table) {
    return "on an NPU, mxfp8 takes packed keys only in pages: cu_seqlens_k could start a sequence inside a block of "
           "v's scales";
  }
  if (std::any_of(problem.sequences.begin(), problem.sequences.end(), straddles)) {
    return "cu_seqlens_k starts a sequence inside a block of v's scales; on Ascend, mxfp8 needs multiples of 32";
  }
  return "";
}

std::string int8_refusal(const Problem& problem, Numbers numbers) {
  const Encoding &q = problem.q_encoding, &k = problem.k_encoding;
  if (numbers == Numbers::int8 && (q.column_scales || k.column_scales)) {
    return "q or k has a scale for each channel, which an int8 product sums over; on Ascend, expected one for each "
           "token, head or tensor";
  }
  if (problem.block_table && problem.column_scales_by_batch) {
    return "k or v has a scale for each channel of each page; on Ascend, expected all pages to share them";
  }
  return "";
}

/// One query from each of `samples` equal ranges. Their middles might all fall at the same place in a chunk, so with
/// chunks the place moves on by the golden ratio.
int64_t sampled_query(const Problem& problem, const Sequence& sequence, int64_t n, int64_t samples) {
  const int64_t thousandths = problem.chunk == 0 ? 500 : (500 + 618 * n) % 1000;
  return (1000 * n + thousandths) * sequence.q_len / (1000 * samples);
}

/// What the estimates need to know of the lengths.
void sample_lengths(const Problem& problem, Workload& workload) {
  for (const Sequence& sequence : problem.sequences) {
    if (sequence.q_len == 0) continue;
    ++workload.q_lens[sequence.q_len];
    workload.q_len = std::max<int64_t>(workload.q_len, sequence.q_len);
    workload.queries += static_cast<double>(sequence.q_len);
    const int64_t samples = std::min<int64_t>(sequence.q_len, workload.edges() == 0 ? 1 : 32);
    int64_t most = seen_by(problem, sequence, sequence.q_len - 1).count();
    for (int64_t n = 0; n < samples; ++n) {
      const int64_t keys = seen_by(problem, sequence, sampled_query(problem, sequence, n, samples)).count();
      workload.mean_keys +=
          static_cast<double>(keys) * static_cast<double>(sequence.q_len) / static_cast<double>(samples);
      most = std::max(most, keys);
    }
    workload.mixed_lengths |= workload.longest_keys != 0 && workload.longest_keys != most;
    workload.longest_keys = std::max<int64_t>(workload.longest_keys, most);
    workload.stored_keys += static_cast<double>(seen_by_any(problem, sequence, {0, sequence.q_len}).count());
  }
  workload.mean_keys /= std::max(workload.queries, 1.0);
}

/// On the host the lengths are part of the plan, so the staged scales need no room for a cache's whole capacity.
int64_t most_keys_of(const Problem& problem) {
  int64_t most = 0;
  for (const Sequence& sequence : problem.sequences) most = std::max(most, sequence.valid_keys.end);
  if (problem.block_table && problem.pool_pages == 0) return 0;
  return problem.on_host() ? most : problem.kv_capacity;
}

}  // namespace

std::string limits(const Problem& problem, const Chip& chip) {
  const std::optional<Numbers> numbers = numbers_of(problem);
  if (!numbers) {
    const auto name = [](const Encoding& encoding) { return encoding.format ? name_of(*encoding.format) : "plain"; };
    return concat("q, k and v are ", name(problem.q_encoding), ", ", name(problem.k_encoding), " and ",
                  name(problem.v_encoding),
                  "; the Ascend kernel takes all plain, all mxfp8, all int8, or a plain q over int8 k and v");
  }
  if (problem.out_format && problem.out_format != Format::mxfp8 && problem.out_format != Format::int8) {
    return concat("out_format is ", name_of(*problem.out_format), "; the Ascend kernel writes only mxfp8 and int8");
  }
  if (problem.rope_dim != 0 && numbers != Numbers::plain) {
    return "the Ascend kernel does not take q_rope and k_rope together with quantized inputs";
  }
  if ((numbers == Numbers::mxfp8 || problem.out_format == Format::mxfp8) && chip.generation == Generation::a2) {
    return concat("the ", chip.name, " has no 8-bit floats, so no mxfp8; the 950 has");
  }
  if (!problem.q_encoding.format && problem.dtype != DType::float16 && problem.dtype != DType::bfloat16) {
    return concat("q is ", name_of(problem.dtype), "; the Ascend kernel takes float16 or bfloat16");
  }
  if (!problem.on_host() && (problem.mask.dtype == DType::float64 || problem.sinks.dtype == DType::float64)) {
    return "mask or sinks is float64; on an NPU, expected float32, float16 or bfloat16";
  }
  return numbers == Numbers::mxfp8 ? mx_refusal(problem) : int8_refusal(problem, *numbers);
}

Workload summarize(const Problem& problem) {
  const Layout kv_layout = problem.kv_layout();
  Workload workload;
  workload.batch = problem.batch();
  workload.kv_heads = problem.kv_heads;
  workload.group = problem.group;
  workload.head_dim = problem.head_dim;
  workload.rope_dim = problem.rope_dim;
  workload.v_head_dim = problem.v_head_dim;
  workload.packed = problem.layout == Layout::thd;
  workload.q_tokens = problem.q_tokens;
  workload.kv_tokens = problem.k_shape.extents[kv_layout == Layout::thd ? 0 : kv_layout == Layout::bshd ? 1 : 2];
  workload.pool_pages = problem.pool_pages;
  workload.most_queries = problem.max_q_len;
  workload.most_keys = most_keys_of(problem);
  workload.has_q_offset = problem.q_offset.has_value();
  workload.q_offset = problem.q_offset.value_or(0);
  workload.numbers = numbers_of(problem).value_or(Numbers::plain);
  workload.bfloat16 = problem.dtype != DType::float16;
  workload.output = output_of(problem);
  workload.scale = static_cast<float>(problem.scale);
  workload.softcap = static_cast<float>(problem.softcap);
  workload.key_columns = workload.numbers != Numbers::mxfp8 && problem.k_encoding.column_scales;
  workload.value_columns = workload.numbers != Numbers::mxfp8 && problem.v_encoding.column_scales;
  workload.latent = problem.v_is_view_of_k && !workload.key_columns;
  workload.rule = position_rule(problem);
  workload.block_rows = problem.block_size.rows;
  workload.block_keys = problem.block_size.keys;
  workload.mask_bytes = problem.mask ? std::min<int64_t>(size_of(problem.mask.dtype), sizeof(float)) : 0;
  workload.layout = std::array{"BSND", "BNSD", "TND"}.at(static_cast<size_t>(problem.layout));
  workload.block_density = problem.block_density;
  workload.blocks_by_head = problem.block_mask.strides[1] != 0;
  workload.blocks_by_row = problem.block_mask.strides[2] != 0;
  workload.has_left_side = problem.window_left != kOpen;
  workload.has_right_side = problem.window_right != kOpen;
  sample_lengths(problem, workload);
  return workload;
}

}  // namespace fourstroke::ascend
