#include "cpu/pool.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <exception>
#include <new>
#include <optional>
#include <thread>
#include <utility>

#include "core/fork.h"
#include "cpu/os/os.h"
#include "cpu/wakeup.h"

namespace fourstroke::cpu {
namespace {

thread_local bool inside_pool_job = false;

// A forked child inherits the helpers but not their threads. It tells them from its own by this count.
std::atomic<int> forks = 0;
[[maybe_unused]] const int fork_counter = at_fork(nullptr, nullptr, [] { ++forks; });

std::optional<int> count_in_variable(const char* name) {
  const char* text = std::getenv(name);
  const long count = text != nullptr ? std::strtol(text, nullptr, 10) : 0;
  return count > 0 && count <= INT_MAX ? std::optional(static_cast<int>(count)) : std::nullopt;
}

}  // namespace

/// One thread of the pool. Only whoever has borrowed it may use it.
class alignas(128) Pool::Helper {
 public:
  [[nodiscard]] bool inherited() const { return born_after_forks_ != forks; }
  bool try_borrow() { return !inherited() && !borrowed_.load(std::memory_order_relaxed) && !borrowed_.exchange(true); }
  void give_back() { borrowed_ = false; }

  /// Whether it has a thread afterwards.
  bool start_thread() {
    try {
      if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  void end_thread() {
    if (!thread_.joinable()) return;
    offer(nullptr, nullptr, 0);
    thread_.join();
  }

  void offer(Job job, void* context, int worker) {
    job_ = job;
    context_ = context;
    worker_ = worker;
    offered_.post();
  }

  /// Waits for the offered job, or runs it here if the thread has not begun it.
  void finish() { offered_.try_take() ? job_(context_, worker_) : finished_.take(); }

  std::atomic<Helper*> next = nullptr;  ///< In the pool.
  Helper* next_in_run = nullptr;

 private:
  void serve() {
    inside_pool_job = true;
    for (offered_.take(); job_ != nullptr; offered_.take()) {
      job_(context_, worker_);
      finished_.post();
    }
  }

  const int born_after_forks_ = forks;
  std::atomic<bool> borrowed_ = false;
  std::thread thread_;
  Job job_ = nullptr;
  void* context_ = nullptr;
  int worker_ = 0;
  Wakeup offered_, finished_;
};

Pool::~Pool() {
  end_idle_threads();
  for (Helper* helper = first_; helper != nullptr;) {
    Helper* ended = std::exchange(helper, helper->next);
    // Destroying a condition variable waits for its sleepers, and the parent's never wake in a child.
    if (!ended->inherited()) delete ended;
  }
}

Pool::Helper* Pool::borrow(Helper* previous) {
  for (std::atomic<Helper*>* link = previous != nullptr ? &previous->next : &first_;;) {
    Helper* helper = *link;
    if (helper == nullptr) {
      auto* added = new (std::nothrow) Helper;
      if (added == nullptr) return nullptr;
      if (!link->compare_exchange_strong(helper, added)) delete added;  // Another run added one first.
    } else if (!helper->try_borrow()) {
      link = &helper->next;
    } else if (helper->start_thread()) {
      return helper;
    } else {
      helper->give_back();
      return nullptr;
    }
  }
}

void Pool::run(int count, Job job, void* context) {
  const bool nested = std::exchange(inside_pool_job, true);
  const int threads = nested ? 1 : std::min(count, workers());
  Helper* last = nullptr;
  int offered = 0;
  while (offered + 1 < threads) {
    Helper* helper = borrow(last);
    if (helper == nullptr) break;
    helper->next_in_run = std::exchange(last, helper);
    helper->offer(job, context, ++offered);
  }
  if (count > 0) job(context, 0);
  for (int worker = offered + 1; worker < count; ++worker) job(context, worker);
  while (last != nullptr) {
    last->finish();
    std::exchange(last, last->next_in_run)->give_back();
  }
  inside_pool_job = nested;
}

void Pool::end_idle_threads() {
  for (Helper* helper = first_; helper != nullptr; helper = helper->next) {
    if (!helper->try_borrow()) continue;
    helper->end_thread();
    helper->give_back();
  }
}

Pool& shared_pool() {
  // The pool itself is never destroyed: during exit, another thread or a destructor may still be making a call.
  static Pool& pool = []() -> Pool& {
    os::before_unloading([] { shared_pool().end_idle_threads(); });
    return *new Pool;
  }();
  return pool;
}

int threads_without_openmp() {
  const int cpus = os::allowed_cpus().value_or(std::max(static_cast<int>(std::thread::hardware_concurrency()), 1));
  return std::min(count_in_variable("OMP_NUM_THREADS").value_or(cpus),
                  count_in_variable("OMP_THREAD_LIMIT").value_or(INT_MAX));
}

}  // namespace fourstroke::cpu
