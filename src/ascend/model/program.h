// What a core's scalar unit queues for its pipes. Running the kernel's source records it; the scheduler plays it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace fourstroke::ascend::model {

struct Storage;

enum class Pipe : uint8_t { scalar, vector, matrix, mte1, mte2, mte3, fix, all };
inline constexpr int kPipes = 7;

/// A group's cores are numbered: the cube core, then the vector cores.
inline constexpr int kCube = 0;
inline constexpr int kCores = 3;

/// As a default argument, it is the line of the call.
struct Site {
  explicit Site(const char* caller_file = __builtin_FILE(), uint32_t caller_line = __builtin_LINE())
      : file(caller_file), line(caller_line) {}

  const char* file;
  uint32_t line;
};

/// `count` runs of `bytes`, their starts `stride` apart.
struct Extent {
  uint64_t bytes = 0, count = 1, stride = 0;
  uint64_t skipped = 0;  ///< Bytes between the operand's address and the first run.
};

/// A by-product is a write that the kernel cannot leave out, and so need not read. A patch is a masked write, which
/// replaces unread values on purpose.
enum class Use : uint8_t { read, write, by_product, patch };

struct Access {
  Storage* storage;
  uint64_t offset;  ///< Of the first run.
  Extent extent;
  Use use;
};

/// A cross-core flag, or an event between two pipes of one core.
struct Signal {
  static constexpr uint8_t kEvent = 255;
  uint8_t mode = kEvent;
  uint16_t id = 0;
  Pipe from = Pipe::scalar, to = Pipe::scalar;  ///< Of an event.
};

enum class Action : uint8_t { work, set, wait, barrier };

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
  Cost cost{};
  std::vector<Access> accesses{};  ///< Reads first.
  std::function<void()> compute{};
};

using Program = std::vector<Instruction>;
using GroupProgram = std::array<Program, kCores>;

const char* name_of(Pipe pipe);
std::string name_of(Site site);
std::string name_of(const Signal& signal);
std::string core_name(uint32_t group, int core);

}  // namespace fourstroke::ascend::model
