#include "core/features.h"

#include "core/problem.h"

namespace fourstroke {
namespace {

Feature feature_of(Format format) {
  switch (format) {
    case Format::mxfp8:
      return Feature::mxfp8;
    case Format::int8:
      return Feature::int8;
    case Format::fp8_e4m3:
      return Feature::fp8_e4m3;
    case Format::q8_0:
      return Feature::q8_0;
    case Format::q4_0:
      return Feature::q4_0;
  }
  return Feature::count;
}

void add_numbers(const Problem& problem, Features& features) {
  features.add(Feature::mixed_types, problem.out_dtype != problem.dtype);
  features.add(Feature::quantized_q, problem.q_encoding.format.has_value());
  for (const Encoding& encoding : {problem.q_encoding, problem.k_encoding, problem.v_encoding}) {
    if (encoding.format) features.add(feature_of(*encoding.format));
    features.add(Feature::mixed_types, !encoding.format && encoding.dtype != problem.dtype);
    features.add(Feature::zero_points, encoding.asymmetric);
    features.add(Feature::channel_scales, encoding.column_scales && encoding.format != Format::mxfp8);
  }
}

}  // namespace

const char* name_of(Feature feature) {
  switch (feature) {
    case Feature::mixed_types:
      return "q, k, v and out in different float types";
    case Feature::quantized_q:
      return "a quantized q";
    case Feature::int8:
      return "int8";
    case Feature::fp8_e4m3:
      return "fp8_e4m3";
    case Feature::mxfp8:
      return "mxfp8";
    case Feature::q8_0:
      return "q8_0";
    case Feature::q4_0:
      return "q4_0";
    case Feature::zero_points:
      return "zero_points";
    case Feature::channel_scales:
      return "a scale for each channel";
    case Feature::out_format:
      return "out_format";
    case Feature::packed:
      return "layout thd";
    case Feature::kv_starts:
      return "kv_starts";
    case Feature::block_table:
      return "block_table";
    case Feature::rope:
      return "q_rope and k_rope";
    case Feature::causal:
      return "causal";
    case Feature::window:
      return "window";
    case Feature::keep_first:
      return "keep_first";
    case Feature::chunk:
      return "chunk";
    case Feature::mask:
      return "mask";
    case Feature::float64_mask:
      return "a float64 mask";
    case Feature::block_mask:
      return "block_mask";
    case Feature::indices:
      return "indices";
    case Feature::mask_mod:
      return "mask_mod";
    case Feature::score_mod:
      return "score_mod";
    case Feature::softcap:
      return "softcap";
    case Feature::alibi_slopes:
      return "alibi_slopes";
    case Feature::sinks:
      return "sinks";
    case Feature::dropout:
      return "dropout_p";
    case Feature::share_prefix:
      return "share_prefix";
    case Feature::mla:
      return "MLA with up-projections";
    case Feature::count:
      break;
  }
  return "an unknown feature";
}

Features features_of(const Problem& problem, const Options& options) {
  // This names every option, so a new one does not compile until it has been given a feature here. Those that are not
  // used below are the plain call, which every kernel takes, or show in the problem.
  [[maybe_unused]] const auto& [layout, scale, causal, q_offset, window, keep_first, chunk, mask, softcap, alibi_slopes,
                                sinks, kv_lens, kv_starts, cu_seqlens_q, cu_seqlens_k, block_table, block_mask,
                                block_size, indices, dropout_p, seed, out_format, backend, executor, out_dtype,
                                precision, mask_mod, score_mod, q_rope, k_rope] = options;
  const auto starts_late = [](const Sequence& sequence) { return sequence.valid_keys.begin != 0; };
  Features features;
  add_numbers(problem, features);
  features.add(Feature::out_format, out_format.has_value());
  features.add(Feature::packed, layout == Layout::thd);
  features.add(Feature::kv_starts,
               kv_starts && (!problem.on_host() ||
                             std::any_of(problem.sequences.begin(), problem.sequences.end(), starts_late)));
  features.add(Feature::block_table, block_table.has_value());
  features.add(Feature::rope, q_rope.has_value());
  features.add(Feature::causal, causal);
  features.add(Feature::window, problem.windowed());
  features.add(Feature::keep_first, problem.keep_first != 0);
  features.add(Feature::chunk, chunk.has_value());
  features.add(Feature::mask, mask.has_value());
  features.add(Feature::float64_mask, mask && mask->dtype == DType::float64);
  features.add(Feature::block_mask, block_mask.has_value());
  features.add(Feature::indices, indices.has_value());
  features.add(Feature::mask_mod, mask_mod != nullptr);
  features.add(Feature::score_mod, score_mod != nullptr);
  features.add(Feature::softcap, softcap.has_value());
  features.add(Feature::alibi_slopes, alibi_slopes.has_value());
  features.add(Feature::sinks, sinks.has_value());
  features.add(Feature::dropout, dropout_p != 0);
  return features;
}

}  // namespace fourstroke
