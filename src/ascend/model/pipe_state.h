// What a core's TPipe keeps track of: its buffers, its queues, and the event ids in use.
#pragma once

#include <deque>

#include "ascend/model/storage.h"

namespace fourstroke::ascend::model {

struct PipeState {
  enum class Stage : uint8_t { free, allocated, queued, dequeued };

  struct Slot {
    Address address;  ///< Its generation counts how often it has been freed.
    uint32_t queue;
    Stage stage = Stage::free;
    std::optional<uint16_t> event{};  ///< That its last FreeTensor or EnQue has set.
    Site allocated_at{}, freed_at{};
  };
  struct Queue {
    Pipe producer, consumer;
    uint32_t depth, first_slot, slots;
    uint32_t cursor = 0;
    std::deque<uint32_t> queued{};
  };

  void* pipe = nullptr;                 ///< Null in a kernel that places its tensors itself.
  std::array<uint64_t, 6> allocated{};  ///< By Memory.
  std::vector<Slot> slots{};
  std::vector<Queue> queues{};
  std::array<uint8_t, kPipes * kPipes> taken_ids{};  ///< A bit for each id, by the pair of pipes.
};

}  // namespace fourstroke::ascend::model
