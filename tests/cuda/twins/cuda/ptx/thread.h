// The twin of src/cuda/ptx/thread.h.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/ptx/build.h"
#include "emulator/emulator.h"

#define FOURSTROKE_DEVICE inline
#define FOURSTROKE_UNROLL
#define FOURSTROKE_KEEP_LOOP
#define FOURSTROKE_KERNEL(threads, blocks) void
#define FOURSTROKE_GRID_CONSTANT const

namespace fourstroke::cuda::ptx {

using emulator::block_count;
using emulator::block_index;
using emulator::thread_index;

inline std::uint32_t laneid() { return thread_index() % 32; }

inline void syncthreads() {
  if (!emulator::planted("dropped barrier")) emulator::barrier(0, emulator::thread_count());
}

inline void syncwarp() {
  emulator::meet("bar.warp.sync", 32, nullptr, [](void* const*) {});
}

template <class T>
struct Shuffle {
  T value;
  int from;
  T result{};

  static void execute(Shuffle* const* lanes) {
    for (int lane = 0; lane < 32; ++lane) lanes[lane]->result = lanes[lanes[lane]->from]->value;
  }
};

template <class T>
T shuffle(const char* name, T value, int from) {
  Shuffle<T> mine{value, from};
  emulator::collective<Shuffle<T>::execute>(name, 32, mine);
  return mine.result;
}

template <class T>
T shfl_bfly(T value, int mask) {
  return shuffle("shfl.sync.bfly", value, thread_index() % 32 ^ mask);
}

template <int kLanes, class T>
T shfl_idx(T value, int place) {
  return shuffle("shfl.sync.idx", value, thread_index() % 32 / kLanes * kLanes + place % kLanes);
}

inline void join_votes(std::uint32_t* const* lanes) {
  std::uint32_t all = 0;
  for (int lane = 0; lane < 32; ++lane) all |= *lanes[lane] << lane;
  for (int lane = 0; lane < 32; ++lane) *lanes[lane] = all;
}

inline std::uint32_t vote_ballot(bool predicate) {
  std::uint32_t votes = predicate ? 1 : 0;
  emulator::collective<join_votes>("vote.sync", 32, votes);
  return votes;
}

inline bool vote_any(bool predicate) { return vote_ballot(predicate) != 0; }

inline void take_max(int* const* lanes) {
  int max = *lanes[0];
  for (int lane = 1; lane < 32; ++lane) max = std::max(max, *lanes[lane]);
  for (int lane = 0; lane < 32; ++lane) *lanes[lane] = max;
}

inline int redux_max(int value) {
  emulator::collective<take_max>("redux.sync.max", 32, value);
  return value;
}

inline float redux_max(float value) { return std::bit_cast<float>(redux_max(std::bit_cast<int>(value))); }

}  // namespace fourstroke::cuda::ptx
