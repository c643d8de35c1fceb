// Ascend chips as data: all that the planner and the model know of them. C++17: an exported project has this file.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "plan/ascend/tiling_data.h"

namespace fourstroke::ascend {

enum class Generation : uint8_t { a2, a5 };  ///< The 910B and the 910C (architecture 2201), and the 950 (3510).

/// The costs that differ between generations. A pass is what an addition of 64 floats takes: one cycle.
struct Costs {
  double reduce_passes;   ///< For a reduction over each whole repeat.
  double exp_passes;      ///< Also for Ln and Div.
  double fused_passes;    ///< For a multiplication and an addition in one call.
  double repeat_barrier;  ///< More for each repeat of a strided call, without NO_OVERLAP_IN_MULTI_REPEAT.
  double l0b_bytes_per_cycle;
};

struct Chip {
  std::string_view name;  ///< Follows "ascend-" in a target, and "ascend-model:" in a backend.
  std::string_view soc;   ///< What aclrtGetSocName() says on such a part.
  Generation generation;
  uint32_t cores;  ///< AI cores, each of one cube core and two vector cores.
  double gigahertz;
  double hbm_gb_per_s;
  double l2_megabytes;

  /// L0C to UB and UB to L1, with sync mode 4 and waits that stall one pipe only.
  [[nodiscard]] constexpr bool has_direct_paths() const { return generation == Generation::a5; }
  [[nodiscard]] constexpr bool has_scalar_atomics() const { return generation == Generation::a5; }
  [[nodiscard]] constexpr bool has_short_queues() const { return generation == Generation::a2; }
  [[nodiscard]] constexpr int sync_mode() const { return has_direct_paths() ? 4 : 2; }
  [[nodiscard]] constexpr int architecture() const { return generation == Generation::a2 ? 2201 : 3510; }

  [[nodiscard]] constexpr double cycles_per_us() const { return gigahertz * 1e3; }
  [[nodiscard]] constexpr Costs costs() const {
    return generation == Generation::a2 ? Costs{7, 2, 3, 0, 128} : Costs{3.5, 1, 1, 8, 256};
  }

  /// Of one core, in bytes.
  [[nodiscard]] constexpr uint64_t size(Memory memory) const {
    const bool old = generation == Generation::a2;
    const std::array kib{0U, 512U, 64U, 64U, old ? 128U : 256U, old ? 192U : 248U};
    return uint64_t{1024} * kib.at(static_cast<size_t>(memory));
  }

  [[nodiscard]] constexpr uint64_t kept_by_system(Memory memory) const {
    return generation == Generation::a2 && (memory == Memory::l1 || memory == Memory::ub) ? 256 : 0;
  }

  /// What a mixed kernel may use. On the 910B the API keeps 8 KiB more of UB.
  [[nodiscard]] constexpr uint64_t capacity(Memory memory) const {
    return size(memory) - kept_by_system(memory) - (generation == Generation::a2 && memory == Memory::ub ? 8192 : 0);
  }
};

inline constexpr std::array kLocalMemories{Memory::ub, Memory::l1, Memory::l0a, Memory::l0b, Memory::l0c};

/// Cores and clocks are published, and none of this was measured by this project. The memory bandwidth of the 910
/// parts could not be confirmed, and a part whose L2 or bandwidth is not published has that of its nearest relative.
inline constexpr std::array kChips{
    Chip{"910b1", "Ascend910B1", Generation::a2, 24, 1.85, 1600, 192},
    Chip{"910b2", "Ascend910B2", Generation::a2, 24, 1.8, 1600, 192},
    Chip{"910b3", "Ascend910B3", Generation::a2, 20, 1.8, 1600, 192},
    Chip{"910b4", "Ascend910B4", Generation::a2, 20, 1.5, 800, 96},
    Chip{"910_9362", "Ascend910_9362", Generation::a2, 20, 1.5, 800, 168},
    Chip{"910_9372", "Ascend910_9372", Generation::a2, 20, 1.8, 1600, 192},
    Chip{"910_9382", "Ascend910_9382", Generation::a2, 24, 1.8, 1600, 192},
    Chip{"910_9392", "Ascend910_9392", Generation::a2, 24, 1.8, 1600, 192},
    Chip{"950pr-28", "Ascend950PR_957b", Generation::a5, 28, 1.65, 1400, 112},
    Chip{"950pr", "Ascend950PR_9589", Generation::a5, 32, 1.65, 1600, 128},
    Chip{"950pr-36", "Ascend950PR_9599", Generation::a5, 36, 1.8, 1600, 128},
    Chip{"950dt-28", "Ascend950DT_9572", Generation::a5, 28, 1.65, 4000, 128},
    Chip{"950dt-32", "Ascend950DT_9582", Generation::a5, 32, 1.65, 4000, 128},
    Chip{"950dt", "Ascend950DT_9592", Generation::a5, 36, 1.8, 4000, 128},
};

/// Such as "ascend-950pr".
std::string target_of(const Chip& chip);
const Chip& chip_of_target(std::string_view target);
/// 2201 or 3510; 0 for a part that the kernel is not written for, such as the first 910 or a 310.
int architecture_of(std::string_view soc);
/// The row whose SoC name is most like `soc`, with the cores that the part really has.
Chip chip_of_part(std::string_view soc, uint32_t cores);

/// Costs that all chips share, for the planner's estimate and the model's alike. These are published for the 910B:
inline constexpr double kCubeMacsPerCycle = 4096;  ///< At 16 bits; twice as many at 8.
inline constexpr double kCubeStartCycles = 6;
inline constexpr double kVectorStartCycles = 35;  ///< To fill and empty the pipe: once between two barriers.
inline constexpr double kGmBytesPerCycle = 100;   ///< Between one pipe of one core and L2.
inline constexpr double kL0aBytesPerCycle = 256;
inline constexpr size_t kCubeQueueDepth = 32;  ///< Instructions that wait for MTE1 or for the cube. The 910B only.
inline constexpr double kMxScaleBytesPerCycle = 32;  ///< This one for the 950.
/// These are assumed. The scalar unit takes so long to set up a call that does work, to queue a flag or a barrier, to
/// load a number, and to divide. Its other operations take one cycle.
inline constexpr double kCallCycles = 8, kSignalCycles = 2, kScalarLoadCycles = 20, kDivisionCycles = 20;
inline constexpr double kDirectBytesPerCycle = 128;  ///< L0C to UB, and UB to L1.
inline constexpr double kSoftmaxPasses = 4;          ///< Of SoftmaxFlashV2: maximum, subtraction, exponential, sum.
/// And these are fitted, as docs/ascend-timing.md tells:
inline constexpr double kLatencyCycles = 550;   ///< Of a copy to or from GM, and of a flag between cores.
inline constexpr double kL2BytesPerCycle = 80;  ///< For each AI core of the chip. Those at work share all of it.
inline constexpr double kLaunchUs = 5.5;

constexpr const char* name_of(Memory memory) {
  return std::array{"GM", "L1", "L0A", "L0B", "L0C", "UB"}.at(static_cast<size_t>(memory));
}

/// The least scratch that SoftmaxFlashV2<float> accepts. On the 950 a first tile needs a copy of the
/// scores; the 910B can work eight rows at a time.
constexpr uint32_t softmax_scratch_bytes(const Chip& chip, uint32_t rows, uint32_t keys, bool update) {
  if (chip.generation == Generation::a2) return 4 * 8 * (kBlockFloats + (keys == 256 ? 2 : 1) * kLanes);
  if (update) return 4 * ((rows + kLanes - 1) / kLanes * kLanes + 2 * rows * kBlockFloats);
  return 4 * (rows * (kBlockFloats + keys) + 4 * kLanes + rows);
}

}  // namespace fourstroke::ascend
