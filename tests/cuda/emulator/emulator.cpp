// The fortified longjmp refuses to jump between stacks.
#undef _FORTIFY_SOURCE

#include "emulator/emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <csetjmp>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "core/error.h"

namespace fourstroke::cuda::emulator {
namespace {

constexpr int kWarp = 32;
constexpr int kMostThreads = 1024;
constexpr int kMostSharedBytes = 227 << 10;
constexpr std::size_t kStackBytes = 128 << 10;
constexpr int kPoisonByte = 0xFF;

/// Threads wait here until enough have come, and `round` goes up.
struct Meeting {
  const char* name = nullptr;
  int arrived = 0, expected = 0;
  std::uint64_t round = 0;
  std::array<void*, 4 * kWarp> operands{};
};

struct Thread {
  bool ended = false;
  const char* waits_for = "its turn";
  const Meeting* meeting = nullptr;
  std::uint64_t round = 0;
  const std::function<bool()>* ready = nullptr;
  int askings = 0;

  [[nodiscard]] bool can_run() const {
    return !ended && (meeting == nullptr || meeting->round != round) && (ready == nullptr || (*ready)());
  }
};

struct Block {
  int index = 0, count = 0;
  const std::function<void()>* kernel = nullptr;
  std::vector<Thread> threads;
  std::vector<int> warp_order;  ///< The first that can run does, so some warps get as far ahead as they are let.
  int lane_step = 1;
  int running = 0;
  std::array<Meeting, kMostThreads / kWarp> warps{};
  std::array<Meeting, kMostThreads / kWarp / 4> warpgroups{};
  std::array<Meeting, 16> barriers{};
  std::vector<std::byte> memory;
  std::vector<char> claimed;
  std::vector<std::function<void()>> operations;  ///< By ticket; empty once complete.
  std::vector<Ticket> in_flight;                  ///< May also hold some that are complete.
  std::map<std::pair<int, std::type_index>, std::any> states;
  std::string fault;
};

/// Fibers outlive launches. swapcontext() makes a system call, so it only starts them, and longjmp() does the rest.
struct Fiber {
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  std::jmp_buf start, place;
};

Block block;
std::vector<std::unique_ptr<Fiber>> fibers;
std::jmp_buf host;
std::mt19937_64 chance;
std::map<const std::byte*, std::size_t, std::greater<>> allocations;

/// Completes one operation in flight, if there is any.
bool complete_one() {
  while (!block.in_flight.empty()) {
    std::swap(block.in_flight[chance() % block.in_flight.size()], block.in_flight.back());
    const Ticket ticket = block.in_flight.back();
    block.in_flight.pop_back();
    if (!block.operations[ticket]) continue;
    finish(ticket);
    return true;
  }
  return false;
}

int runnable_in(int warp) {
  for (int step = 1; step <= kWarp; ++step) {
    const int thread = warp * kWarp + (block.running + step * block.lane_step) % kWarp;
    if (block.threads[thread].can_run()) return thread;
  }
  return -1;
}

[[noreturn]] void report_deadlock() {
  std::string waits;
  for (std::size_t n = 0; n < block.threads.size(); ++n) {
    const Thread& thread = block.threads[n];
    const bool as_before = n > 0 && !block.threads[n - 1].ended && block.threads[n - 1].waits_for == thread.waits_for;
    if (!thread.ended && !as_before) waits += concat("; from thread ", n, ": ", thread.waits_for);
  }
  fault("deadlock" + waits);
}

/// Returns -1 when all threads have ended.
int next_thread() {
  const bool stir = settings().timing == Timing::random && chance() % 256 == 0;
  if (stir) {
    std::shuffle(block.warp_order.begin(), block.warp_order.end(), chance);
    for (std::size_t n = chance() % (block.in_flight.size() / 2 + 2); n > 0; --n) complete_one();
  } else if (const int neighbour = runnable_in(block.running / kWarp); neighbour >= 0) {
    return neighbour;
  }
  for (;;) {
    for (const int warp : block.warp_order) {
      if (const int thread = runnable_in(warp); thread >= 0) return thread;
    }
    const bool all_ended = std::all_of(block.threads.begin(), block.threads.end(), std::mem_fn(&Thread::ended));
    if (!complete_one()) {
      if (all_ended) return -1;
      report_deadlock();
    }
    if (all_ended) fault("the block ended with an asynchronous operation in flight");
  }
}

[[noreturn]] void resume(int thread) {
  if (thread < 0) _longjmp(host, 1);
  block.running = thread;
  _longjmp(fibers[thread]->place, 1);
}

void let_others_run() {
  if (_setjmp(fibers[block.running]->place) == 0) resume(next_thread());
}

void fiber_main() {
  if (_setjmp(fibers.back()->start) == 0) _longjmp(host, 1);
  (*block.kernel)();
  block.threads[block.running].ended = true;
  resume(next_thread());
}

void add_fiber() {
  Fiber& fiber = *fibers.emplace_back(std::make_unique<Fiber>());
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (_setjmp(host) == 0) setcontext(&context);
}

void run_block() {
  if (_setjmp(host) == 0) resume(next_thread());
  if (!block.fault.empty()) throw Fault(block.fault);
}

/// Returns whether this thread is the last.
bool arrive(Meeting& meeting, const char* name, int threads) {
  if (meeting.arrived > 0 && meeting.name != name && std::strcmp(meeting.name, name) != 0) {
    fault(concat("threads have diverged: some execute ", meeting.name, " and some ", name));
  }
  if (meeting.arrived > 0 && meeting.expected != threads) fault(concat("threads disagree on the count of ", name));
  meeting.name = name;
  meeting.expected = threads;
  if (++meeting.arrived < threads) return false;
  meeting.arrived = 0;
  ++meeting.round;
  return true;
}

void wait_at(const Meeting& meeting, std::uint64_t round) {
  Thread& self = block.threads[block.running];
  self.waits_for = meeting.name;
  self.meeting = &meeting;
  self.round = round;
  let_others_run();
  self.meeting = nullptr;
}

std::size_t shared_offset(std::uint32_t address, std::size_t bytes, std::size_t alignment) {
  if (address < kSharedBase || address - kSharedBase + bytes > block.memory.size()) {
    fault(concat("out of bounds: ", bytes, " bytes at ", std::int64_t{address} - kSharedBase,
                 " of shared memory, which has ", block.memory.size()));
  }
  if (address % alignment != 0) fault(concat("shared address ", address, " is not aligned to ", alignment));
  return address - kSharedBase;
}

}  // namespace

Settings& settings() {
  static Settings current;
  return current;
}

Counts& counts() {
  static Counts current;
  return current;
}

std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  // The spare bytes keep one allocation from passing for the end of another.
  auto* first = static_cast<std::byte*>(::operator new (bytes + 256, std::align_val_t{256}));
  std::memset(first, kPoisonByte, std::min(bytes, kMostPoisonedBytes));
  allocations[first] = bytes;
  return {first, [](std::byte* memory) {
            allocations.erase(memory);
            ::operator delete (memory, std::align_val_t{256});
          }};
}

void run_grid(int blocks, int threads, int shared_bytes, const std::function<void()>& kernel) {
  if (blocks < 1 || threads < 1 || threads > kMostThreads || threads % kWarp != 0 || shared_bytes > kMostSharedBytes) {
    throw Fault(
        concat("no device launches ", blocks, " blocks of ", threads, " threads with ", shared_bytes, " bytes"));
  }
  ++counts().launches;
  chance.seed(settings().seed);
  while (std::ssize(fibers) < threads) add_fiber();
  std::vector<int> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), chance);
  for (const int index : order) {
    block = {};
    block.index = index;
    block.count = blocks;
    block.kernel = &kernel;
    block.threads.resize(threads);
    block.warp_order.resize(threads / kWarp);
    std::iota(block.warp_order.begin(), block.warp_order.end(), 0);
    std::shuffle(block.warp_order.begin(), block.warp_order.end(), chance);
    block.running = block.warp_order[0] * kWarp;
    block.lane_step = chance() % 2 == 0 ? 1 : kWarp - 1;
    block.memory.assign(shared_bytes, std::byte{kPoisonByte});
    block.claimed.assign(shared_bytes, 0);
    for (int n = 0; n < threads; ++n) std::memcpy(&fibers[n]->place, &fibers[n]->start, sizeof(std::jmp_buf));
    run_block();
  }
}

int thread_index() { return block.running; }
int thread_count() { return static_cast<int>(block.threads.size()); }
int block_index() { return block.index; }
int block_count() { return block.count; }

void fault(const std::string& what) {
  block.fault = concat("block ", block.index, ", thread ", block.running, ": ", what);
  _longjmp(host, 1);
}

bool planted(std::string_view name) {
  if (name != settings().fault) return false;
  return block.threads[block.running].askings++ == settings().occurrence || settings().occurrence < 0;
}

std::byte* shared(std::uint32_t address, std::size_t bytes, std::size_t alignment) {
  const std::size_t offset = shared_offset(address, bytes, alignment);
  if (std::memchr(&block.claimed[offset], 1, bytes) != nullptr) {
    fault(concat("shared memory at ", offset, " is used while an asynchronous write to it is in flight"));
  }
  return &block.memory[offset];
}

std::byte* global(const void* address, std::size_t bytes, std::size_t alignment) {
  const auto* first = std::bit_cast<const std::byte*>(std::bit_cast<std::uintptr_t>(address) & ~kDeviceOnly);
  const auto below = allocations.lower_bound(first);
  if (below == allocations.end() || static_cast<std::size_t>(first - below->first) + bytes > below->second) {
    fault(concat("out of bounds: ", bytes, " bytes of global memory at ", address));
  }
  if (reinterpret_cast<std::uintptr_t>(address) % alignment != 0) {
    fault(concat("global address ", address, " is not aligned to ", alignment));
  }
  return const_cast<std::byte*>(first);
}

void claim(std::uint32_t address, std::size_t bytes, std::size_t alignment) {
  std::memset(shared(address, bytes, alignment), kPoisonByte, bytes);
  std::memset(&block.claimed[address - kSharedBase], 1, bytes);
}

std::byte* release(std::uint32_t address, std::size_t bytes) {
  const std::size_t offset = shared_offset(address, bytes, 1);
  std::memset(&block.claimed[offset], 0, bytes);
  return &block.memory[offset];
}

void wait_until(const char* what, const std::function<bool()>& ready) {
  Thread& self = block.threads[block.running];
  self.waits_for = what;
  self.ready = &ready;
  let_others_run();
  self.ready = nullptr;
}

void barrier(int id, int threads, bool wait) {
  if (id < 0 || id >= std::ssize(block.barriers) || threads % kWarp != 0) {
    fault(concat("there is no barrier ", id, " for ", threads, " threads"));
  }
  Meeting& meeting = block.barriers[id];
  const std::uint64_t round = meeting.round;
  arrive(meeting, "a barrier", threads);
  if (wait) wait_at(meeting, round);
}

void meet(const char* name, int threads, void* operands, void (*execute)(void* const* all)) {
  Meeting& meeting =
      threads == kWarp ? block.warps[block.running / threads] : block.warpgroups[block.running / threads];
  meeting.operands[block.running % threads] = operands;
  if (arrive(meeting, name, threads)) return execute(meeting.operands.data());
  wait_at(meeting, meeting.round);
}

Ticket defer(std::function<void()> complete) {
  const Ticket ticket = block.operations.size();
  block.operations.push_back(std::move(complete));
  settings().timing == Timing::early ? finish(ticket) : block.in_flight.push_back(ticket);
  return ticket;
}

void finish(Ticket ticket) {
  if (const std::function<void()> complete = std::exchange(block.operations[ticket], nullptr)) complete();
}

std::any& state_slot(std::type_index type, int owner) { return block.states[{owner, type}]; }

}  // namespace fourstroke::cuda::emulator
