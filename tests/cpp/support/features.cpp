#include "support/features.h"

#include "support/mods.h"
#include "support/random.h"

namespace fourstroke::test {
namespace {

Level typed(const char* name, DType dtype) {
  return {name, [=](Case& c) { c.scenario.dtype = dtype; }};
}

/// The widest rows get fewer keys, which keeps the reference quick.
Level widths(const char* name, int64_t head_dim, int64_t v_head_dim, bool view = false) {
  return {name, [=](Case& c) {
            c.scenario.head_dim = head_dim;
            c.scenario.v_head_dim = v_head_dim;
            c.scenario.v_is_view_of_k = view;
            for (SequenceSpec& sequence : c.scenario.sequences) sequence.kv_len = head_dim > 128 ? 96 : 160;
          }};
}

Level grouped(const char* name, int64_t kv_heads, int64_t group) {
  return {name, [=](Case& c) {
            c.scenario.kv_heads = kv_heads;
            c.scenario.group = group;
          }};
}

Level queries(const char* name, int64_t count) {
  return {name, [=](Case& c) {
            for (SequenceSpec& sequence : c.scenario.sequences) sequence.q_len = count;
          }};
}

Level coded(const char* name, CodeSpec spec, bool with_queries = false) {
  return {name, [=](Case& c) {
            c.scenario.codes = {with_queries ? std::optional(spec) : std::nullopt, spec, spec};
            // The MX scales of K run along the wrong axis for V.
            if (spec.format == Format::mxfp8) c.scenario.v_is_view_of_k = false;
          }};
}

std::vector<Factor> shape_factors() {
  using enum Format;
  return {
      {typed("float32", DType::float32), typed("float16", DType::float16), typed("bfloat16", DType::bfloat16)},
      {widths("head width 64", 64, 64), widths("head width 128", 128, 128), widths("head width 256", 256, 256),
       widths("head width 40", 40, 40), widths("head width 59", 59, 59), widths("head widths 192 and 128", 192, 128),
       widths("absorbed MLA, 576 and 512", 576, 512, true)},
      {{""},
       coded("int8 K and V", {int8}),
       coded("int8 K and V, a scale for each channel", {int8, Granularity::channel}),
       coded("int8 K and V with zero points", {.format = int8, .zero_type = DType::int8}),
       coded("fp8_e4m3 K and V", {fp8_e4m3}),
       coded("mxfp8 K and V", {mxfp8}),
       coded("q8_0 K and V", {q8_0}),
       coded("q4_0 K and V", {q4_0}),
       coded("int8 Q, K and V", {int8}, true),
       coded("mxfp8 Q, K and V", {mxfp8}, true)},
      {grouped("MHA", 2, 1), grouped("GQA", 2, 3), grouped("MQA", 1, 4)},
      {queries("prefill", 19), queries("decode", 1), queries("speculative decode", 4)},
      {{"layout bshd"},
       {"layout bhsd", [](Case& c) { c.storage.layout = Layout::bhsd; }},
       {"layout thd",
        [](Case& c) {
          c.storage.layout = Layout::thd;
          c.scenario.sequences[1].q_len = 2;
          c.scenario.sequences[0].kv_len -= 32;
        }}},
      {{""},
       {"`block_table`, pages of 32", [](Case& c) { c.storage.page_size = 32; }},
       {"`block_table`, pages of 5", [](Case& c) { c.storage.page_size = 5; }}},
      {{""},
       {"`kv_lens`",
        [](Case& c) {
          c.scenario.sequences[1].kv_len -= 27;
          c.storage.spare_keys = 32;
        }},
       {"a sequence without keys", [](Case& c) { c.scenario.sequences[1].kv_len = 0; }}},
      {{""}, {"`kv_starts`", [](Case& c) { c.scenario.sequences[0].kv_start = 21; }}},
  };
}

std::vector<Factor> option_factors() {
  return {
      {{""}, {"`causal`", [](Case& c) { c.scenario.rules.causal = true; }}},
      {{""}, {"`q_offset`", [](Case& c) { c.scenario.sequences[0].shift = -9; }}},
      {{""},
       {"`window`",
        [](Case& c) {
          c.scenario.rules.window = {45, 3};
        }},
       {"`window` with `keep_first`",
        [](Case& c) {
          c.scenario.rules.window = {.left = 20};
          c.scenario.rules.keep_first = 30;
        }}},
      {{""}, {"`chunk`", [](Case& c) { c.scenario.rules.chunk = 85; }}},
      {{""},
       {"boolean `mask`",
        [](Case& c) {
          c.scenario.mask = {.broadcast = {false, true}};
        }},
       {"additive `mask`", [](Case& c) { c.scenario.mask = {.dtype = c.scenario.dtype}; }}},
      {{""},
       {"`block_mask`",
        [](Case& c) {
          c.scenario.block_mask = MaskSpec{};
          c.scenario.rules.block_size = {8, 32};
        }}},
      {{""},
       {"`indices`", [](Case& c) { c.scenario.indices = 70; }},
       {"`indices` for each KV head",
        [](Case& c) {
          c.scenario.indices = 70;
          c.scenario.indices_per_head = true;
        }}},
      {{""}, {"`mask_mod`", [](Case& c) { c.scenario.rules.mask_mod = &banded_mask; }}},
      {{""}, {"`score_mod`", [](Case& c) { c.scenario.rules.score_mod = &wavy_score; }}},
      {{""},
       {"negative `scale`", [](Case& c) { c.scenario.rules.scale = -0.05; }},
       {"zero `scale`", [](Case& c) { c.scenario.rules.scale = 0; }}},
      {{""}, {"`softcap`", [](Case& c) { c.scenario.rules.softcap = 1.5; }}},
      {{""}, {"`alibi_slopes`", [](Case& c) { c.scenario.alibi = DType::float32; }}},
      {{""}, {"`sinks`", [](Case& c) { c.scenario.sinks = DType::float32; }}},
      {{""},
       {"`dropout_p`",
        [](Case& c) {
          c.scenario.rules.dropout_p = 0.25;
          c.scenario.rules.seed = 3;
        }}},
      {{""},
       {"`out_format` mxfp8", [](Case& c) { c.scenario.rules.out_format = Format::mxfp8; }},
       {"`out_format` int8", [](Case& c) { c.scenario.rules.out_format = Format::int8; }}},
      {{""}, {"int64 lengths and indices", [](Case& c) { c.storage.index_type = DType::int64; }}},
      {{""}, {"(scrambled strides)", [](Case& c) { c.storage.scramble = c.scenario.sequences[0].seed; }}},
      {{""}, {"(split keys)", [](Case& c) { c.overrides["kv_splits"] = "2"; }}},
      {{""}, {"(no lse)", [](Case& c) { c.with_lse = false; }}},
  };
}

}  // namespace

const std::vector<Factor>& factors() {
  static const std::vector<Factor> all = [] {
    std::vector<Factor> list = shape_factors();
    for (Factor& factor : option_factors()) list.push_back(std::move(factor));
    return list;
  }();
  return all;
}

Case make_case(const Choice& choice, std::uint64_t seed) {
  Case made{{.sequences = {{.seed = hash(seed, 0)}, {.seed = hash(seed, 1)}}}};
  for (std::size_t factor = 0; factor < choice.size(); ++factor) factors()[factor][choice[factor]].apply(made);
  return made;
}

std::string describe(const Choice& choice) {
  std::string text;
  for (std::size_t factor = 0; factor < choice.size(); ++factor) {
    if (const char* name = factors()[factor][choice[factor]].name; *name != 0) text.append(name).append("; ");
  }
  return text;
}

std::string refusal_of(const Subject& subject, const Choice& choice) {
  Case made = make_case(choice);
  made.storage.values = false;
  return subject.refusal(make_inputs(made.scenario, subject.fitted(made.storage)), made.overrides);
}

Choice plainest_choice(const Subject& subject) {
  Choice choice(factors().size());
  for (choice[1] = 0; choice[1] < factors()[1].size(); ++choice[1]) {
    for (choice[0] = 0; choice[0] < factors()[0].size(); ++choice[0]) {
      if (refusal_of(subject, choice).empty()) return choice;
    }
  }
  fail(subject, " takes no plain call: ", refusal_of(subject, Choice(factors().size())));
}

}  // namespace fourstroke::test
