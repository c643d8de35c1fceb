// One AI core at work: its memories, and the kernel's source running as each of its cores.
#pragma once

#include "ascend/model/api/lanes.h"
#include "ascend/model/coroutine.h"
#include "ascend/model/pipe_state.h"
#include "ascend/model/scheduler.h"

namespace fourstroke::ascend::model {

class Group;

inline constexpr uint64_t kAllLanes[] = {~uint64_t{0}, ~uint64_t{0}};

/// The registers that change what later calls do.
struct Modes {
  bool saturates = false;  ///< Casts to narrow floats clamp, and turn NaN into 0.
  std::optional<Type> atomic_add{};
  int atomic_extreme = 0;               ///< 1 or -1 keeps the greater or the lesser, in the place of the sum.
  std::optional<uint64_t> pad_value{};  ///< Its bytes.
  bool counts = false;                  ///< The mask is a count of all elements.
  LaneMask mask = kAllLanes;
};

/// A core's scalar unit. The API's calls find it by their thread, and leave their instructions with it.
class Core {
 public:
  Core(Group& owner, int place, const std::function<void()>& kernel);

  static Core& current();
  /// The latest call on any core, for the report of a crash.
  static Site latest_call();
  static void set_latest_call(Site site);

  /// Runs the kernel until it has added some instructions, or needs a value that is not there yet.
  void take_turn() { coroutine_.resume(); }
  [[nodiscard]] bool ended() const { return coroutine_.ended(); }

  void add(Instruction&& instruction);
  /// Returns when the scalar unit has got this far.
  void catch_up();
  /// Returns when that pipe has too. It orders nothing: it is for a call whose accesses depend on values.
  void await_pipe(Pipe pipe);
  void report(HazardKind kind, const Place& place, std::string buffer, std::string message,
              std::optional<Place> other = {}, std::string remedy = {});
  /// Ends the launch, and does not return. It is for what would hang a chip.
  [[noreturn]] void halt();
  [[nodiscard]] Place place(const char* call, Site site, Pipe pipe = Pipe::scalar) const;

  Group& group;
  const int index;
  Modes modes;
  PipeState pipe_state;
  double scalar_cycles = 0;  ///< Since its latest instruction.
  size_t tickets = 0;        ///< Those of a sample that it has drawn.

 private:
  static constexpr uint32_t kInstructionsATurn = 2048;

  /// An event's sets less its waits so far, and the latest set.
  struct Raised {
    int count = 0;
    Site site{};
  };

  void check_event(const Instruction& instruction);

  std::map<std::tuple<Pipe, Pipe, uint16_t>, Raised> raised_;
  uint32_t since_turn_ = 0;
  Coroutine coroutine_;  ///< Last, so that the kernel unwinds while the rest is there.
};

class Group {
 public:
  Group(RunningLaunch& running, uint32_t place, const std::function<void()>& kernel);

  /// Gives each core that is not far ahead of its pipes a turn, and plays what they add. Returns whether anything
  /// happened. With `even_if_ahead` it also lets the others go on: a set may stand any distance after its wait.
  bool run(bool even_if_ahead);
  [[nodiscard]] bool ended(int core) const;
  [[nodiscard]] bool ended() const { return ended(0) && ended(1) && ended(2); }

  /// The cube core's addresses in UB mean the first vector core's.
  Storage& local(Memory memory, int core);
  /// Where Mmad finds a bias. It is addressed in blocks, as L1 is.
  Storage& bias_table() { return locals_.at(locals_.size() - 3); }
  /// L0A_MX or L0B_MX. They are addressed in blocks, as L1 is.
  Storage& mx_scales(Memory operands) { return locals_.at(locals_.size() - (operands == Memory::l0a ? 2 : 1)); }

  RunningLaunch& launch;
  const uint32_t number;
  Scheduler scheduler;

 private:
  std::vector<Storage> locals_;
  std::array<std::unique_ptr<Core>, kCores> cores_;
};

}  // namespace fourstroke::ascend::model
