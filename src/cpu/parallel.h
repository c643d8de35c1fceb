// Runs numbered tasks on an executor.
#pragma once

#include <cfenv>
#include <cstdint>
#include <exception>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "core/interruption.h"
#include "cpu/queue.h"
#include "fourstroke/runtime.h"
#include "plan/cpu/balance.h"

namespace fourstroke::cpu {

/// OpenMP, or in a build without it the shared pool, with get_num_threads() threads.
Executor& default_executor();

/// Threads inherit whatever rounding, flushing and trapping their host chose, and the bits of a result must not
/// depend on which thread made it. So work runs in the default mode, and the thread gets its own mode back.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
#if defined(__x86_64__)
  // <cfenv> would also save the x87 unit, which takes longer than a tiny call's arithmetic.
  DefaultFloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultFloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
#endif
};

/// A run may have fewer workers than its plan was made for.
inline int usable_workers(int planned, const Executor& executor) {
  return planned > 1 ? std::clamp(executor.workers(), 1, planned) : planned;
}

/// Calls work(index, worker) for each index below `count`. Workers draw indices in order and never wait for each other.
/// If the work throws, as a caller's mod may, no more indices are drawn, and the first exception is thrown from here.
template <class Work>
void parallel_for(Executor& executor, int workers, int64_t count, const Work& work) {
  struct Shared {
    Queue queue;
    const Work& work;
    Interruption* interruption;
    std::atomic<bool> failed = false;
    std::exception_ptr failure{};
  } shared{{count, workers}, work, Interruption::current()};
  const Executor::Job drain = [](void* context, int number) {
    Shared& job = *static_cast<Shared*>(context);
    const Interruption::Job interruptible(job.interruption);
    const DefaultFloatMode mode;
    Worker worker(job.queue, number);
    try {
      while (const std::optional<int64_t> index = worker.draw()) {
        if (interrupted() || job.failed.load(std::memory_order_relaxed)) break;
        job.work(*index, worker);
      }
    } catch (...) {
      if (!job.failed.exchange(true)) job.failure = std::current_exception();
    }
  };
  workers > 1 && count > 1 ? executor.run(workers, drain, &shared) : drain(&shared, 0);
  if (shared.failure) std::rethrow_exception(shared.failure);
  throw_if_interrupted();
}

/// Calls work(range) for ranges of `count` things that each take about `nanoseconds`.
template <class Work>
void parallel_ranges(Executor& executor, int64_t count, double nanoseconds, const Work& work) {
  constexpr double kTaskNanoseconds = 20000;
  const auto per_task = static_cast<int64_t>(kTaskNanoseconds / std::max(nanoseconds, 1.0)) + 1;
  const int64_t tasks = ceil_div(count, per_task);
  const int wanted = tasks > 1 ? worthwhile_workers(static_cast<double>(count) * nanoseconds, executor.workers()) : 1;
  const auto workers = static_cast<int>(std::min<int64_t>(tasks, wanted));
  parallel_for(executor, workers, tasks, [&](int64_t index, Worker& /*worker*/) {
    work(Range{index * per_task, std::min((index + 1) * per_task, count)});
  });
}

}  // namespace fourstroke::cpu
