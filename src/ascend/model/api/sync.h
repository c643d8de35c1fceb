// Ascend C's synchronization, and a core's own identity.
#pragma once

#include <cstdio>

#include "ascend/model/api/tensor.h"

namespace fourstroke::ascend::model {

constexpr int pipe_pair(Pipe from, Pipe to) { return static_cast<int>(from) * kPipes + static_cast<int>(to); }

struct Identity {
  int64_t blocks, block;
  int64_t vector_cores, vector_core;  ///< Of its block, as this core sees them: the cube core counts one.
  bool is_cube;
};

Identity identity();
void event(Action action, int pipes, int32_t id, Site site);
void cross_core_flag(Action action, uint8_t mode, Pipe pipe, uint16_t id, Site site);
void barrier(Pipe pipe, Site site);
void sync_all(bool vector_cores_only, Site site);
void sync_all_in_software(const Address& counters, int32_t cores, Site site);
void reset_modes();
/// The model cannot see a kernel's scalar arithmetic. A kernel may tell it, for the estimate's sake.
void charge_scalar_work(uint32_t operations, uint32_t divisions);

template <class T>
auto printable(T value) {
  if constexpr (kIsShortFloat<T>) {
    return static_cast<float>(value);
  } else {
    return value;
  }
}

}  // namespace fourstroke::ascend::model

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

using pipe_t = fourstroke::ascend::model::Pipe;
inline constexpr pipe_t PIPE_S = pipe_t::scalar, PIPE_V = pipe_t::vector, PIPE_M = pipe_t::matrix,
                        PIPE_MTE1 = pipe_t::mte1, PIPE_MTE2 = pipe_t::mte2, PIPE_MTE3 = pipe_t::mte3,
                        PIPE_FIX = pipe_t::fix, PIPE_ALL = pipe_t::all;

enum event_t : uint8_t { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };

namespace AscendC {

#define FOURSTROKE_EVENT(from, to) from##_##to = pipe_pair(PIPE_##from, PIPE_##to)
#define FOURSTROKE_EVENTS(one, other) FOURSTROKE_EVENT(one, other), FOURSTROKE_EVENT(other, one)

/// The pipe that sets, then the pipe that waits.
enum class HardEvent : uint8_t {
  FOURSTROKE_EVENTS(MTE2, MTE1),
  FOURSTROKE_EVENTS(MTE1, M),
  FOURSTROKE_EVENTS(M, FIX),
  FOURSTROKE_EVENTS(MTE2, V),
  FOURSTROKE_EVENTS(V, MTE3),
  FOURSTROKE_EVENTS(MTE3, MTE2),
  FOURSTROKE_EVENTS(MTE3, MTE1),
  FOURSTROKE_EVENTS(MTE2, M),
  FOURSTROKE_EVENTS(MTE2, FIX),
  FOURSTROKE_EVENTS(MTE1, FIX),
  FOURSTROKE_EVENTS(S, V),
  FOURSTROKE_EVENTS(S, MTE2),
  FOURSTROKE_EVENTS(S, MTE3),
  FOURSTROKE_EVENT(FIX, S),
  FOURSTROKE_EVENT(M, S),
  FOURSTROKE_EVENT(FIX, MTE3),
  FOURSTROKE_EVENT(V, V),
  FOURSTROKE_EVENT(FIX, FIX),
};

#undef FOURSTROKE_EVENTS
#undef FOURSTROKE_EVENT

using TEventID = int8_t;

template <HardEvent kEvent>
void SetFlag(int32_t id, Site site = Site()) {
  model::event(model::Action::set, static_cast<int>(kEvent), id, site);
}

template <HardEvent kEvent>
void WaitFlag(int32_t id, Site site = Site()) {
  model::event(model::Action::wait, static_cast<int>(kEvent), id, site);
}

template <pipe_t kFrom, pipe_t kTo>
struct TQueSync {
  void SetFlag(TEventID id, Site site = Site()) { model::event(model::Action::set, pipe_pair(kFrom, kTo), id, site); }
  void WaitFlag(TEventID id, Site site = Site()) { model::event(model::Action::wait, pipe_pair(kFrom, kTo), id, site); }
};

template <uint8_t kMode, pipe_t kPipe>
void CrossCoreSetFlag(uint16_t id, Site site = Site()) {
  model::cross_core_flag(model::Action::set, kMode, kPipe, id, site);
}

template <uint8_t kMode = 0, pipe_t kPipe = PIPE_S>
void CrossCoreWaitFlag(uint16_t id, Site site = Site()) {
  model::cross_core_flag(model::Action::wait, kMode, kPipe, id, site);
}

template <pipe_t kPipe>
void PipeBarrier(Site site = Site()) {
  model::barrier(kPipe, site);
}

template <bool kVectorCoresOnly = true>
void SyncAll(Site site = Site()) {
  model::sync_all(kVectorCoresOnly, site);
}

template <bool kVectorCoresOnly = true>
void SyncAll(const GlobalTensor<int32_t>& counters, const LocalTensor<int32_t>& /*scratch*/, int32_t cores = 0,
             Site site = Site()) {
  model::sync_all_in_software(address_of(counters), cores, site);
}

/// The model's scalar stores need no such barrier before a flag on PIPE_S.
enum class MemDsbT : uint8_t { ALL, DDR, UB, SEQ };

template <MemDsbT kMemory>
void DataSyncBarrier() {}

inline int64_t GetBlockNum() { return model::identity().blocks; }
inline int64_t GetSubBlockNum() { return model::identity().vector_cores; }
inline int64_t GetSubBlockIdx() { return model::identity().vector_core; }
inline int64_t GetTaskRatio() { return GetSubBlockNum(); }
inline int64_t GetTaskRation() { return GetSubBlockNum(); }
inline int64_t GetBlockIdx() { return model::identity().block * GetSubBlockNum() + GetSubBlockIdx(); }

inline void InitSocState() { model::reset_modes(); }

template <class... Values>
void printf(const char* format, const Values&... values) {
  const auto print = static_cast<int (*)(const char*, ...)>(std::printf);  // The format is not a literal here.
  print(format, model::printable(values)...);
}

template <class... Values>
void PRINTF(const char* format, const Values&... values) {
  AscendC::printf(format, values...);
}

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
