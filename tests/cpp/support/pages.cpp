// The system's part of array.h: address space, and which of its pages may be touched.
#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <cerrno>
#include <system_error>

#include "support/array.h"

namespace fourstroke::test {
namespace {

#ifdef _WIN32
int last_error() { return static_cast<int>(GetLastError()); }
void* map(int64_t bytes) { return VirtualAlloc(nullptr, bytes, MEM_RESERVE, PAGE_NOACCESS); }
void unmap(void* first, int64_t /*bytes*/) { VirtualFree(first, 0, MEM_RELEASE); }

bool set_access(void* first, int64_t bytes, bool open) {
  DWORD earlier = 0;
  return VirtualAlloc(first, bytes, MEM_COMMIT, PAGE_READWRITE) != nullptr &&
         (open || VirtualProtect(first, bytes, PAGE_NOACCESS, &earlier) != 0);
}
#else
int last_error() { return errno; }

void* map(int64_t bytes) {
  void* first = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return first == MAP_FAILED ? nullptr : first;
}

void unmap(void* first, int64_t bytes) { munmap(first, bytes); }

bool set_access(void* first, int64_t bytes, bool open) {
  return mprotect(first, bytes, open ? PROT_READ | PROT_WRITE : PROT_NONE) == 0;
}
#endif

void protect(void* first, int64_t bytes, bool open) {
  if (bytes == 0) return;  // Linux takes an empty range, but QEMU and Windows do not.
  const auto lead = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(first) % page_bytes());
  if (!set_access(static_cast<std::byte*>(first) - lead, round_up(lead + bytes, page_bytes()), open)) {
    throw std::system_error(last_error(), std::system_category(), "protecting pages");
  }
}

}  // namespace

int64_t page_bytes() {
#ifdef _WIN32
  return 4096;
#else
  return sysconf(_SC_PAGESIZE);
#endif
}

std::shared_ptr<std::byte> reserve(int64_t bytes) {
  void* first = map(bytes);
  if (first == nullptr) throw std::system_error(last_error(), std::system_category(), "reserving pages");
  return {static_cast<std::byte*>(first), [bytes](std::byte* mapped) { unmap(mapped, bytes); }};
}

void allow(void* first, int64_t bytes) { protect(first, bytes, true); }
void forbid(void* first, int64_t bytes) { protect(first, bytes, false); }

}  // namespace fourstroke::test
