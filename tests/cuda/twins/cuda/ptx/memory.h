// The twin of src/cuda/ptx/memory.h, after the PTX ISA's sections on cp.async and its groups.
#pragma once

#include <bitset>
#include <deque>
#include <utility>
#include <vector>

#include "core/numbers.h"
#include "cuda/ptx/thread.h"

namespace fourstroke::cuda::ptx {

inline std::uint32_t shared_base() { return emulator::kSharedBase; }

template <class T>
T ld_shared(std::uint32_t address) {
  return read<T>(emulator::shared(address, sizeof(T), sizeof(T)));
}
template <class T>
void st_shared(std::uint32_t address, T value) {
  write(emulator::shared(address, sizeof(T), sizeof(T)), value);
}
template <class T>
T ld_global(const void* address) {
  return read<T>(emulator::global(address, sizeof(T), sizeof(T)));
}
template <class T>
void st_global(void* address, T value) {
  write(emulator::global(address, sizeof(T), sizeof(T)), value);
}

/// The vectors of shared memory that cp.async has written, and that no proxy fence has shown to wgmma since.
struct Unfenced {
  std::bitset<(228 << 10) / 16> vectors;

  auto at(std::uint32_t address) { return vectors[(address - emulator::kSharedBase) / 16]; }
};

struct CopyGroups {
  struct Copy {
    emulator::Ticket ticket;
    std::uint32_t to;
  };
  std::vector<Copy> open;
  std::deque<std::vector<Copy>> committed;
  std::vector<std::uint32_t> waited_for;  ///< A fence covers only these.
  Unfenced* unfenced = &emulator::state<Unfenced>();

  static CopyGroups& own() { return emulator::state<CopyGroups>(thread_index()); }
};

template <int kBytes>
void cp_async(std::uint32_t to, const void* from, bool valid = true) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  const std::byte* source = valid ? emulator::global(from, kBytes, kBytes) : nullptr;
  emulator::claim(to, kBytes, kBytes);
  const emulator::Ticket ticket = emulator::defer([to, source] {
    std::byte* target = emulator::release(to, kBytes);
    source != nullptr ? std::memcpy(target, source, kBytes) : std::memset(target, 0, kBytes);
  });
  CopyGroups& groups = CopyGroups::own();
  groups.open.push_back({ticket, to});
  groups.unfenced->at(to) = true;
}

inline void cp_async_commit_group() {
  CopyGroups& groups = CopyGroups::own();
  groups.committed.push_back(std::exchange(groups.open, {}));
}

template <int kPending>
void cp_async_wait_group() {
  CopyGroups& groups = CopyGroups::own();
  // In every other run, one of the first four warps falls behind whenever it waits for all its copies.
  if (kPending == 0 && static_cast<int>(emulator::settings().seed % 8) == thread_index() / 32 * 2) emulator::stall();
  const bool planted = emulator::planted("wrong wait count") || emulator::planted("wrong copy count");
  for (; std::ssize(groups.committed) > kPending + (planted ? 1 : 0); groups.committed.pop_front()) {
    for (const CopyGroups::Copy& copy : groups.committed.front()) {
      emulator::finish(copy.ticket);
      groups.waited_for.push_back(copy.to);
    }
  }
}

}  // namespace fourstroke::cuda::ptx
