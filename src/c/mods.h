// The callbacks of c.h as a MaskMod and a ScoreMod.
#pragma once

#include "convert.h"

namespace fourstroke::c {

class Mods final : public MaskMod, public ScoreMod {
 public:
  struct Kinds {
    bool mask = false, score = false;
  };

  explicit Mods(const fourstroke_mods* given) : mods_(read_optional_struct("mods", given)) {}

  /// What a plan holds, as it may keep none of the caller's pointers. Every run brings its own, so it is never called.
  static Mods& unset() {
    static Mods mods(nullptr);
    return mods;
  }

  [[nodiscard]] Kinds kinds() const { return {mods_.mask_mod != nullptr, mods_.score_mod != nullptr}; }

  /// Options and Arguments name their mods alike.
  template <class Target>
  void give_to(Target& target, Kinds kinds) {
    if (kinds.mask) target.mask_mod = this;
    if (kinds.score) target.score_mod = this;
  }

  void check(Kinds planned, bool backward) const {
    if (planned.mask && !kinds().mask) throw Error("mask_mod is missing; the plan was made with one");
    if (planned.score && !kinds().score) throw Error("score_mod is missing; the plan was made with one");
    if (backward && planned.score && mods_.differentiate == nullptr)
      throw Error("mods.differentiate is NULL; the backward pass needs it with a score_mod");
  }

  bool mask(const ScoreTile& tile, float* bias) override {
    call("mask_mod", mods_.mask_mod, tile, bias);
    return true;
  }
  void modify(const ScoreTile& tile, float* scores) override { call("score_mod", mods_.score_mod, tile, scores); }
  void differentiate(const ScoreTile& tile, const float* scores, float* gradients, bool accumulate) override {
    call("differentiate", mods_.differentiate, tile, scores, gradients, accumulate ? 1 : 0);
  }

 private:
  template <class Callback, class... Rest>
  void call(const char* name, Callback callback, const ScoreTile& tile, Rest... rest) const {
    const fourstroke_score_tile plain{.size = sizeof plain,
                                      .sequence = tile.sequence,
                                      .q_offset = tile.q_offset,
                                      .heads = tile.heads.data(),
                                      .queries = tile.queries.data(),
                                      .keys = tile.keys.data(),
                                      .row_count = std::ssize(tile.heads),
                                      .key_count = std::ssize(tile.keys),
                                      .row_stride = tile.row_stride,
                                      .key_stride = tile.key_stride,
                                      .bias = tile.bias,
                                      .worker = tile.worker};
    const std::int32_t status = callback(mods_.context, &plain, rest...);
    if (status != 0) throw Error(std::string("mods.") + name + " returned " + std::to_string(status));
  }

  fourstroke_mods mods_;
};

}  // namespace fourstroke::c
