// Ascend C's synchronization, and a core's own identity.
#pragma once

#include "ascend/model/api/tensor.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

using pipe_t = fourstroke::ascend::model::Pipe;
inline constexpr pipe_t PIPE_S = pipe_t::scalar, PIPE_V = pipe_t::vector, PIPE_M = pipe_t::matrix,
                        PIPE_MTE1 = pipe_t::mte1, PIPE_MTE2 = pipe_t::mte2, PIPE_MTE3 = pipe_t::mte3,
                        PIPE_FIX = pipe_t::fix, PIPE_ALL = pipe_t::all;

namespace fourstroke::ascend::model {

constexpr int pipe_pair(Pipe from, Pipe to) { return static_cast<int>(from) * kPipes + static_cast<int>(to); }

bool on_cube_core();
void event(Action action, int pipes, int32_t id, Site site);
void cross_core_flag(Action action, uint8_t mode, Pipe pipe, uint16_t id, Site site);
void barrier(Pipe pipe, Site site);

}  // namespace fourstroke::ascend::model

namespace AscendC {

/// The pipe that sets, then the pipe that waits.
enum class HardEvent : uint8_t {
  MTE2_MTE1 = pipe_pair(PIPE_MTE2, PIPE_MTE1),
  MTE1_MTE2 = pipe_pair(PIPE_MTE1, PIPE_MTE2),
  MTE1_M = pipe_pair(PIPE_MTE1, PIPE_M),
  M_MTE1 = pipe_pair(PIPE_M, PIPE_MTE1),
  M_FIX = pipe_pair(PIPE_M, PIPE_FIX),
  FIX_M = pipe_pair(PIPE_FIX, PIPE_M),
  MTE2_V = pipe_pair(PIPE_MTE2, PIPE_V),
  V_MTE2 = pipe_pair(PIPE_V, PIPE_MTE2),
  V_MTE3 = pipe_pair(PIPE_V, PIPE_MTE3),
  MTE3_V = pipe_pair(PIPE_MTE3, PIPE_V),
  MTE3_MTE2 = pipe_pair(PIPE_MTE3, PIPE_MTE2),
};

template <HardEvent kEvent>
void SetFlag(int32_t id, Site site = Site()) {
  model::event(model::Action::set, static_cast<int>(kEvent), id, site);
}

template <HardEvent kEvent>
void WaitFlag(int32_t id, Site site = Site()) {
  model::event(model::Action::wait, static_cast<int>(kEvent), id, site);
}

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

/// Cube cores count from 0, and so do vector cores, two to a group.
int64_t GetBlockIdx();

/// Resets the mask and atomic modes, which nothing in this subset changes.
inline void InitSocState() {}

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
