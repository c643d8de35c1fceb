// What src/cpu/os does on Windows and macOS: it finds the CPU, and lets the C library be unloaded beside its threads.
#include <gtest/gtest.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include <set>
#include <thread>

#include "cpu/hardware.h"
#include "cpu/pool.h"
#include "fourstroke/c.h"

namespace fourstroke::test {
namespace {

using namespace std::chrono_literals;

#ifdef _WIN32
const auto load = [] { return LoadLibraryA("fourstroke_c.dll"); };
const auto symbol = [](HMODULE library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(library, name));
};
const auto unload = FreeLibrary;
#else
const auto load = [] { return dlopen("@executable_path/libfourstroke_c.1.dylib", RTLD_NOW); };
const auto symbol = dlsym;
const auto unload = dlclose;
#endif

TEST(Port, FindsTheVectorsAndTheCaches) {
  const cpu::Hardware& cpu = cpu::hardware();
#ifdef _WIN32
  EXPECT_EQ(cpu.avx2, IsProcessorFeaturePresent(PF_AVX2_INSTRUCTIONS_AVAILABLE) != 0);
#else
  EXPECT_TRUE(cpu.neon && cpu.neon_dot);  // Every Arm CPU in a Mac has both.
#endif
  EXPECT_GE(cpu.l2_bytes, 64 << 10);
  EXPECT_LE(cpu.l2_bytes, 64 << 20);
}

TEST(Port, ThePoolGivesEachJobAThreadAlsoAfterItsThreadsEnded) {
  constexpr int kThreads = 4;
  struct Meeting {
    std::atomic<int> arrived = 0;
    std::thread::id threads[kThreads];
  };
  const Executor::Job meet = [](void* context, int worker) {
    auto& meeting = *static_cast<Meeting*>(context);
    meeting.threads[worker] = std::this_thread::get_id();
    ++meeting.arrived;
    for (int tries = 0; meeting.arrived < kThreads && tries < 30000; ++tries) std::this_thread::sleep_for(1ms);
  };
  set_num_threads(kThreads);
  for (int round = 0; round < 2; ++round) {
    Meeting meeting;
    cpu::shared_pool().run(kThreads, meet, &meeting);
    EXPECT_EQ(std::set(std::begin(meeting.threads), std::end(meeting.threads)).size(), kThreads);
    cpu::shared_pool().end_idle_threads();
  }
}

// The library's threads still spin when it is unloaded. A failure here is a crash or a hang.
TEST(Port, TheCLibraryCanBeUnloadedRightAfterACall) {
  const int64_t shape[] = {1, 512, 4, 32};
  std::vector<float> ones(512 * 4 * 32, 1), result(ones.size());
  const fourstroke_tensor x{ones.data(), {FOURSTROKE_CPU, 0}, 4, {FOURSTROKE_FLOAT, 32, 1}, shape, nullptr, 0};
  fourstroke_tensor out = x;
  out.data = result.data();
  fourstroke_inputs inputs{};
  inputs.size = sizeof inputs;
  inputs.q = inputs.k = inputs.v = &x;
  fourstroke_description description{};
  description.size = sizeof description;
  description.inputs = &inputs;
  fourstroke_arguments arguments{};
  arguments.size = sizeof arguments;
  arguments.inputs = &inputs;
  arguments.out = &out;

#define CALL(function, ...) reinterpret_cast<decltype(&(function))>(symbol(library, #function))(__VA_ARGS__)
  for (int round = 0; round < 3; ++round) {
    const auto library = load();
    ASSERT_NE(library, nullptr);
    fourstroke_plan* plan = nullptr;
    EXPECT_EQ(CALL(fourstroke_set_num_threads, 0), FOURSTROKE_INVALID_ARGUMENT);
    EXPECT_EQ(CALL(fourstroke_set_num_threads, 4), FOURSTROKE_OK);
    EXPECT_EQ(CALL(fourstroke_plan_create, &description, &plan), FOURSTROKE_OK);
    EXPECT_EQ(CALL(fourstroke_run, plan, &arguments), FOURSTROKE_OK);
    EXPECT_EQ(CALL(fourstroke_plan_destroy, plan), FOURSTROKE_OK);
    unload(library);
    std::this_thread::sleep_for(20ms);
    EXPECT_FLOAT_EQ(std::exchange(result.back(), 0), 1);
  }
}

}  // namespace
}  // namespace fourstroke::test
