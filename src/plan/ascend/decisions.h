// The decisions by name, as the JSON shows them and as a caller pins them.
#pragma once

#include "fourstroke/attention.h"
#include "plan/ascend/layout.h"

namespace fourstroke::ascend {

/// A decision under its name in the JSON and in --set.
struct Decision {
  const char* name;
  uint32_t Design::*field;
  uint32_t least, most, step;
  std::array<const char*, 3> words{};

  [[nodiscard]] std::string text(uint32_t value) const {
    return words[0] != nullptr ? words.at(value - 1) : std::to_string(value);
  }
};

/// The upper limits are the instructions': 8-bit repeat counts and strides, and the event ids.
inline constexpr std::array kDecisions{
    Decision{"block_q", &Design::block_q, 1, 4080, 1},
    Decision{"block_kv", &Design::block_kv, kLanes, 1984, kLanes},
    Decision{"heads_per_task", &Design::heads_per_task, 1, 4080, 1},
    Decision{"k_base", &Design::k_base, kFractal, 4080, kFractal},
    Decision{"n_base", &Design::n_base, kFractal, 4080, kFractal},
    Decision{"chunk_rows", &Design::slice_rows, 8, 248, 8},
    Decision{"o_acc", &Design::o_acc, 1, 2, 1, {"ub", "gm"}},
    Decision{"handoff", &Design::handoff, 1, 2, 1, {"chip", "gm"}},
    Decision{"softmax", &Design::softmax, 1, 2, 1, {"basic", "api"}},
    Decision{"vector_cores", &Design::vector_cores, 1, kVectorCores, 1},
    Decision{"stages", &Design::stages, 1, 3, 1},
    Decision{"preload", &Design::preload, 1, 3, 1},
    Decision{"query_slots", &Design::query_slots, 1, 2, 1},
    Decision{"kv_slots", &Design::kv_slots, 1, 5, 1},
    Decision{"l0_slots", &Design::l0_slots, 1, 2, 1},
    Decision{"l0c_slots", &Design::l0c_slots, 1, 4, 1},
    Decision{"score_slots", &Design::score_slots, 1, 8, 1},
    Decision{"p_slots", &Design::p_slots, 1, 8, 1},
    Decision{"pv_slots", &Design::pv_slots, 1, 8, 1},
    Decision{"state_slots", &Design::state_slots, 1, 8, 1},
    Decision{"rescale_slots", &Design::rescale_slots, 1, 8, 1},
    Decision{"outbox_slots", &Design::outbox_slots, 1, 2, 1},
    Decision{"kv_splits", &Design::kv_splits, 1, 256, 1},
    Decision{"cores_used", &Design::cores_used, 1, 1024, 1},
    Decision{"balance", &Design::balance, 1, 3, 1, {"zigzag", "round_robin", "dynamic"}},
};

inline bool operator==(const Design& a, const Design& b) {
  const auto same = [&](const Decision& decision) { return a.*decision.field == b.*decision.field; };
  return std::all_of(kDecisions.begin(), kDecisions.end(), same);
}

Design read_pinned(const Overrides& overrides, const Chip& chip, const Workload& workload);

}  // namespace fourstroke::ascend
