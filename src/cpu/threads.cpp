// The default executor. OpenMP is what PyTorch uses too, so inside it there is one pool, not two that fight. A build
// without OpenMP takes the pool of pool.h.
#ifdef FOURSTROKE_OPENMP
#include <omp.h>
#ifndef KMP_VERSION_MAJOR
#include <dlfcn.h>
#include <pthread.h>
#endif
#endif

#include "core/checks.h"
#include "cpu/cpu_quota.h"
#include "cpu/parallel.h"
#include "cpu/pool.h"

namespace fourstroke {
namespace {

constexpr int kMaxThreads = 1024;

std::atomic<int> chosen_threads = 0;
std::atomic<bool> pool_is_lost = false;

#ifdef FOURSTROKE_OPENMP
#ifdef KMP_VERSION_MAJOR
constexpr bool kKeepsSpareThreads = true;
#else
constexpr bool kKeepsSpareThreads = false;

// A forked child inherits GNU OpenMP's record of its threads but not the threads, and would wait for them forever.
// Ending the pool just before the fork lets both processes start a new one. LLVM's runtime sees to this itself.
// The function is looked up, as the runtime inside older PyTorch wheels lacks it; a child there works on one thread.
const auto end_pool =
    reinterpret_cast<decltype(&omp_pause_resource_all)>(dlsym(RTLD_DEFAULT, "omp_pause_resource_all"));
[[maybe_unused]] const int fork_handler = end_pool != nullptr
                                              ? pthread_atfork([] { end_pool(omp_pause_soft); }, nullptr, nullptr)
                                              : pthread_atfork(nullptr, nullptr, [] { pool_is_lost = true; });
#endif

class OpenMpExecutor final : public Executor {
 public:
  [[nodiscard]] int workers() const override { return get_num_threads(); }

  /// GNU OpenMP ends the threads that a smaller team leaves out, and the next large call, ours or PyTorch's, would
  /// have to start them again. So it is always asked for the whole team, and small calls never come here: see
  /// worthwhile_workers(). LLVM's runtime lets such threads sleep. Either may grant fewer.
  void run(int count, Job job, void* context) override {
#pragma omp parallel for schedule(static, 1) num_threads(kKeepsSpareThreads ? count : workers())
    for (int worker = 0; worker < count; ++worker) job(context, worker);
  }
};

int offered_threads() { return std::min(omp_get_max_threads(), omp_get_thread_limit()); }

Executor& built_in_executor() {
  // Never destroyed: during exit, another thread may still be making a call.
  static Executor& executor = *new OpenMpExecutor;
  return executor;
}
#else
int offered_threads() {
  static const int count = cpu::threads_without_openmp();
  return count;
}

Executor& built_in_executor() { return cpu::shared_pool(); }
#endif

}  // namespace

void set_num_threads(int count) {
  check_between("the number of threads", count, 1, kMaxThreads);
  chosen_threads = count;
}

int get_num_threads() {
  if (pool_is_lost) return 1;
  if (const int chosen = chosen_threads; chosen > 0) return chosen;
  static const int quota = cpu::cpu_quota().value_or(kMaxThreads);
  return std::min(offered_threads(), quota);
}

Executor& cpu::default_executor() { return built_in_executor(); }

}  // namespace fourstroke
