// Plays the programs of one core group on its asynchronous pipes.
#pragma once

#include "ascend/model/launch.h"

namespace fourstroke::ascend::model {

/// Accesses are judged by what synchronization guarantees, so a race is found in whatever order they are played.
class Scheduler {
 public:
  Scheduler(RunningLaunch& launch, uint32_t group);

  void add(int core, Instruction&& instruction);
  /// Runs all that can run. Returns whether there was any.
  bool play();

  /// The core's scalar unit has not got to the end of what was added.
  [[nodiscard]] bool stalled(int core) const { return !cores_.at(core).program.empty(); }
  [[nodiscard]] bool idle(int lane) const { return lanes_.at(lane).queue.empty(); }
  /// The instructions of a core that have not run yet, and those that have.
  [[nodiscard]] uint64_t backlog(int core) const { return cores_.at(core).added - executed(core); }
  [[nodiscard]] uint64_t executed(int core) const { return cores_.at(core).executed; }
  /// Of a sample.
  [[nodiscard]] uint64_t tiles() const { return tiles_; }

  /// When the first core got to an instruction that takes turns with other groups, if one has.
  [[nodiscard]] std::optional<double> awaits_turn() const;
  void grant_turn();

  /// One report for each lane that is stuck of its own accord. Together they say who waits for what.
  void report_deadlock();
  Timing finish() { return timeline_.finish(); }

 private:
  struct Queued {
    Instruction instruction;
    std::shared_ptr<const Clock> fence;  ///< What the scalar unit knew when it queued this.
    Issue issued;
  };
  struct Lane {
    std::deque<Queued> queue;
    Clock known{};  ///< Its own entry lags: an instruction may start before the previous one has finished.
    uint32_t started = 0;
    std::shared_ptr<const Clock> fence;            ///< The latest that `known` includes.
    std::array<double, kCubeQueueDepth> starts{};  ///< Of its latest instructions, by their number.
  };
  struct Core {
    std::deque<Instruction> program;
    std::optional<Issue> issued;  ///< Of the first, if that has stalled the scalar unit.
    std::shared_ptr<const Clock> fence;
    uint64_t added = 0, executed = 0;
  };

  [[nodiscard]] Clock when_finished(int lane) const;
  [[nodiscard]] Visit next_visit(int lane, const Instruction& instruction) const;
  [[nodiscard]] std::optional<int> next_in_turn() const;
  [[nodiscard]] const Instruction* stuck_wait(int lane) const;

  bool dispatch(int core);
  bool try_queue(int core, Instruction& instruction);
  bool try_on_scalar_unit(int core, const Instruction& instruction);
  bool try_drain(int core);
  bool try_auto_sync(int core, const Access& access);
  bool advance(int index);
  bool try_execute(int index, const Instruction& instruction, const Issue& issued);

  RunningLaunch& launch_;
  uint32_t group_;
  Timeline timeline_;
  uint64_t unjudged_from_, executed_ = 0, tiles_ = 0;
  std::array<Lane, kLanesInGroup> lanes_;
  std::array<Core, kCores> cores_;
};

}  // namespace fourstroke::ascend::model
