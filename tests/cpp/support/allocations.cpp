// Replaces the global allocation functions.
#include "support/allocations.h"

#ifdef __APPLE__
#include <malloc/malloc.h>
#else
#include <malloc.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <limits>
#include <new>
#include <thread>

namespace fourstroke::test {
namespace {

constexpr std::int64_t kNever = std::numeric_limits<std::int64_t>::max();

std::atomic<std::int64_t> allocation_count = 0, failing_allocation = kNever;
std::atomic<std::int64_t> held_bytes = 0, most_held_bytes = 0, allowed_bytes = kNever;

#ifdef _WIN32
void* system_allocate(std::size_t bytes, std::size_t alignment) { return _aligned_malloc(bytes, alignment); }
void system_free(void* memory) { _aligned_free(memory); }
std::size_t usable_bytes(void* memory) { return memory != nullptr ? _aligned_msize(memory, sizeof memory, 0) : 0; }
#else
void* system_allocate(std::size_t bytes, std::size_t alignment) {
  void* memory = nullptr;
  return posix_memalign(&memory, alignment, bytes) == 0 ? memory : nullptr;
}
void system_free(void* memory) { std::free(memory); }
#ifdef __APPLE__
std::size_t usable_bytes(void* memory) { return malloc_size(memory); }
#else
std::size_t usable_bytes(void* memory) { return malloc_usable_size(memory); }
#endif
#endif

void* obtain(std::size_t bytes, std::size_t alignment) noexcept {
  // From the failing one on, all fail: some callers, such as std::stable_sort, would get past a single failure.
  if (allocation_count++ >= failing_allocation) return nullptr;
  if (bytes > static_cast<std::size_t>(std::max<std::int64_t>(allowed_bytes - held_bytes, 0))) return nullptr;
  void* memory = system_allocate(std::max<std::size_t>(bytes, 1), alignment);
  if (memory == nullptr) return nullptr;
  const std::int64_t held = held_bytes += static_cast<std::int64_t>(usable_bytes(memory));
  if (held > most_held_bytes) most_held_bytes = held;
  return memory;
}

void* obtain_or_throw(std::size_t bytes, std::size_t alignment) {
  if (void* memory = obtain(bytes, alignment)) return memory;
  throw std::bad_alloc();
}

[[gnu::noinline]] void give_back(void* memory) noexcept {
  held_bytes -= static_cast<std::int64_t>(usable_bytes(memory));
  system_free(memory);
}

void on_new_thread(const std::function<void()>& call) {
  std::exception_ptr thrown;
  std::thread([&] {
    try {
      call();
    } catch (...) {
      thrown = std::current_exception();
    }
    failing_allocation = allowed_bytes = kNever;
  }).join();
  if (thrown) std::rethrow_exception(thrown);
}

}  // namespace

std::int64_t allocations() { return allocation_count; }
std::int64_t live_bytes() { return held_bytes; }

std::int64_t peak_bytes_of(const std::function<void()>& call, std::int64_t cap) {
  const std::int64_t before = most_held_bytes = held_bytes.load();
  on_new_thread([&] {
    allowed_bytes = before + cap;
    call();
  });
  return most_held_bytes - before;
}

bool fails_after(std::int64_t successes, const std::function<void()>& call) {
  try {
    on_new_thread([&] {
      failing_allocation = allocation_count + successes;
      call();
    });
  } catch (const std::bad_alloc&) {
    return true;
  }
  return false;
}

}  // namespace fourstroke::test

using fourstroke::test::give_back;
constexpr std::size_t kUsualAlignment = __STDCPP_DEFAULT_NEW_ALIGNMENT__;

void* operator new(std::size_t bytes) { return fourstroke::test::obtain_or_throw(bytes, kUsualAlignment); }
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return fourstroke::test::obtain_or_throw(bytes, static_cast<std::size_t>(alignment));
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return fourstroke::test::obtain(bytes, kUsualAlignment);
}
void* operator new(std::size_t bytes, std::align_val_t alignment, const std::nothrow_t& /*tag*/) noexcept {
  return fourstroke::test::obtain(bytes, static_cast<std::size_t>(alignment));
}

void operator delete(void* memory) noexcept { give_back(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { give_back(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { give_back(memory); }
void operator delete(void* memory, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  give_back(memory);
}
