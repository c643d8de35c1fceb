// What a core's scalar unit queues for its pipes. Running the kernel's source records it; the scheduler plays it.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "ascend/model/api/basics.h"

namespace fourstroke::ascend::model {

/// A group's cores are numbered: the cube core, then the vector cores.
inline constexpr int kCube = 0;
inline constexpr int kCores = 3;

/// `count` runs of `bytes`, their starts `stride` apart.
struct Extent {
  uint64_t bytes = 0, count = 1, stride = 0;
  uint64_t skipped = 0;  ///< Bytes between the operand's address and the first run.
};

/// A by-product is a write that need not be read: scratch, or a fill. A patch is a masked write, which replaces unread
/// values on purpose. Atomic additions need no order among themselves.
enum class Use : uint8_t { read, write, by_product, patch, atomic };

struct Access {
  Storage* storage;
  uint64_t offset;  ///< Of the first run.
  Extent extent;
  Use use;
};

/// A cross-core flag, or an event between two pipes of one core.
struct Signal {
  static constexpr uint8_t kEvent = 255;
  static constexpr uint8_t kAnyMode = 254;  ///< Of a wait, which takes its id in any mode but 4.

  uint8_t mode = kEvent;
  uint16_t id = 0;
  Pipe from = Pipe::scalar, to = Pipe::scalar;  ///< Of an event.
};

struct Cost {
  float cycles = 0;   ///< For which it holds its pipe.
  float latency = 0;  ///< From then until its result can be used.
  float l2_bytes = 0;
  float hbm_bytes = 0;  ///< What misses L2.
};

struct Instruction {
  const char* name;
  Site site;
  Pipe pipe;
  Action action = Action::work;
  Signal signal{};
  bool completes_in_order = false;  ///< The next instruction of its pipe sees its result without a barrier.
  bool takes_turn = false;          ///< Its result depends on which core gets there first.
  bool auto_synced = false;         ///< The compiler orders it with whatever it depends on, and the reverse.
  float issue_cycles = 0;           ///< The scalar unit's work since the instruction before.
  Cost cost{};
  std::vector<Access> accesses{};  ///< Reads first.
  std::function<void()> compute{};

  [[nodiscard]] bool sets_flag() const { return action == Action::set && signal.mode != Signal::kEvent; }
};

const char* name_of(Pipe pipe);
/// Such as "add.asc:12".
std::string name_of(Site site);
std::string name_of(const Signal& signal);
std::string core_name(uint32_t group, int core);

}  // namespace fourstroke::ascend::model
