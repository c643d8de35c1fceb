// Runs a kernel's real source on the host, one fiber for each thread and one block at a time. The twins of the
// instructions (../twins) are written on this interface.
#pragma once

#include <any>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <typeindex>

namespace fourstroke::cuda::emulator {

/// The kernel did something that a device would punish, at once or now and then.
class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// When asynchronous operations complete: as they are issued, when nothing can go on without them, or in between.
enum class Timing : std::uint8_t { early, late, random };

struct Settings {
  Timing timing = Timing::random;
  std::uint64_t seed = 0;  ///< Of the order of blocks and warps.
  /// A fault to plant, by a name that a twin asks planted() for, and at which of each thread's askings, from 0.
  std::string fault{};
  int occurrence = -1;  ///< -1: at all of them.
};

struct Counts {
  std::int64_t launches = 0;
  std::int64_t bank_conflicts = 0;  ///< Extra passes that ldmatrix would need.
};

// For tests.

/// They hold for all later launches.
Settings& settings();
Counts& counts();
/// Beyond this, an allocation is left untouched, so that a sparse one costs nothing.
inline constexpr std::size_t kMostPoisonedBytes = 16 << 20;
/// Global memory. Kernels may touch nothing else. It starts out poisoned, at an address aligned to 256 bytes.
std::shared_ptr<std::byte> allocate(std::size_t bytes);
/// Kernels reach an allocation at its address plus this too, where the host would fault: as with cudaMalloc.
inline constexpr std::uintptr_t kDeviceOnly = std::uintptr_t{1} << 54;
/// Returns when all blocks have ended, or throws the first Fault.
void run_grid(int blocks, int threads, int shared_bytes, const std::function<void()>& kernel);

// For twins, on a thread of the kernel.

int thread_index();
int thread_count();
int block_index();
int block_count();
/// Ends the launch with a Fault that names the block and the thread.
[[noreturn]] void fault(const std::string& what);
bool planted(std::string_view name);

/// Where the block's shared memory begins: a multiple of 1024, and not 0. Its high bits are those of the second block
/// in a cluster.
inline constexpr std::uint32_t kSharedBase = (1 << 24) + 1024;
/// Check bounds and alignment. shared() also refuses bytes that an asynchronous operation has yet to write.
std::byte* shared(std::uint32_t address, std::size_t bytes, std::size_t alignment);
std::byte* global(const void* address, std::size_t bytes, std::size_t alignment);
/// Poisons the target of an asynchronous write, and keeps it from shared() until release().
void claim(std::uint32_t address, std::size_t bytes, std::size_t alignment);
std::byte* release(std::uint32_t address, std::size_t bytes);

/// Lets other threads run until `ready` holds. If all wait and nothing is in flight, that is a deadlock.
void wait_until(const char* what, const std::function<bool()>& ready);
/// Waits for `threads` threads at one of the 16 barriers, or only counts as one of them.
void barrier(int id, int threads, bool wait = true);

/// An instruction that `threads` neighbours (32 or 128) execute as one. Each brings its operands, and the last to
/// arrive calls `execute` with those of all, in order. Neighbours that meet with different names have diverged.
void meet(const char* name, int threads, void* operands, void (*execute)(void* const* all));

template <auto kExecute, class Operands>
void collective(const char* name, int threads, Operands& mine) {
  meet(name, threads, &mine, [](void* const* all) { kExecute(reinterpret_cast<Operands* const*>(all)); });
}

/// Has the scheduler call `complete` at a time of its choosing. It runs on no particular thread, and must not wait.
using Ticket = std::size_t;
Ticket defer(std::function<void()> complete);
/// Completes the operation now, unless it already has.
void finish(Ticket ticket);

/// Holds the thread for as long as an asynchronous operation would take, so that others can get ahead of it.
inline void stall() {
  bool over = false;
  defer([&over] { over = true; });
  wait_until("a stall", [&over] { return over; });
}

std::any& state_slot(std::type_index type, int owner);
/// State that a twin keeps for the block's lifetime: one for each `owner`, such as a thread, a warpgroup or an address.
template <class State>
State& state(int owner = 0) {
  std::any& slot = state_slot(typeid(State), owner);
  return slot.has_value() ? *std::any_cast<State>(&slot) : slot.emplace<State>();
}

}  // namespace fourstroke::cuda::emulator
