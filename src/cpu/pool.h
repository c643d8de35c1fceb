// A small pool of threads: the default executor of a build without OpenMP.
#pragma once

#include <atomic>

#include "fourstroke/runtime.h"

namespace fourstroke::cpu {

/// A run borrows idle threads, and starts more if there are too few. So runs from several threads at once never wait
/// for each other, and a run allocates nothing once the pool has grown. The calling thread is worker 0, and takes over
/// the job of any thread that is slow to wake or cannot be started.
class Pool final : public Executor {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() override;

  [[nodiscard]] int workers() const override { return get_num_threads(); }
  /// A run from inside a job stays on its own thread, since the other cores are busy already.
  void run(int count, Job job, void* context) override;
  /// Ends the threads that no run has borrowed. A later run starts them again.
  void end_idle_threads();

 private:
  class Helper;

  /// The first idle helper after `previous`, or else a new one. Null if the system refuses a thread or memory.
  Helper* borrow(Helper* previous);

  std::atomic<Helper*> first_ = nullptr;  ///< The list only grows, so it needs no lock.
};

/// The pool of the whole process. Its threads end when the process exits or the library is unloaded, which Windows
/// is told not to do.
Pool& shared_pool();

/// The CPUs that this thread may run on, unless OMP_NUM_THREADS names a count; at most OMP_THREAD_LIMIT.
int threads_without_openmp();

}  // namespace fourstroke::cpu
