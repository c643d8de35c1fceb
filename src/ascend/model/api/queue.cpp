// A queue is a ring of buffers and two events: EnQue sets and DeQue awaits the one from the producing pipe to the
// consuming one, and FreeTensor sets and the buffer's next AllocTensor awaits the one back. It orders nothing else.
#include "ascend/model/api/queue.h"

#include <bit>

#include "ascend/model/call.h"

namespace fourstroke::ascend::model {
namespace {

using Slot = PipeState::Slot;
using Stage = PipeState::Stage;

/// A TPipe on a cube core keeps these ids of M_MTE1 set, for the Matmul class.
constexpr int8_t kPresetIds = 3;

/// For what would hang a chip, or leave the kernel without a tensor to go on with.
[[noreturn]] void stop(HazardKind kind, const char* call, Site site, std::string buffer, const std::string& message) {
  Core& core = Core::current();
  core.report(kind, core.place(call, site), std::move(buffer), concat(call, " ", message));
  core.halt();
}

std::string buffer_name(const Slot& slot) { return slot.address.storage->name_at(slot.address.offset); }

using Pipes = std::pair<Pipe, Pipe>;  ///< The one that sets an event, and the one that awaits it.

Pipes pipes_of(Route route) {
  const Memory from = memory_of(route.from), to = memory_of(route.to);
  if (from == Memory::gm)
    return {Pipe::mte2, to == Memory::ub ? Pipe::vector : to == Memory::l1 ? Pipe::mte1 : Pipe::matrix};
  if (from == Memory::l1) return {Pipe::mte1, Pipe::matrix};
  if (from == Memory::l0c) return {Pipe::matrix, Pipe::fix};
  if (to == Memory::gm) return {Pipe::vector, Pipe::mte3};
  return to == Memory::l1 ? std::pair(Pipe::mte3, Pipe::mte1) : std::pair(Pipe::mte2, Pipe::mte3);
}

Address reserve(const char* kind, AscendC::TPosition position, uint32_t count, uint32_t bytes, Site site) {
  Core& core = Core::current();
  const Memory memory = memory_of(position);
  if (memory == Memory::gm || count == 0 || bytes == 0)
    stop(HazardKind::bad_parameter, "InitBuffer", site, name_of(memory),
         "needs a local position, and a buffer of 1 byte or more");
  Storage& storage = *local_address(position, 0, bytes, site).storage;
  // The bias table takes the entry of GM, in which nothing is allocated here.
  uint64_t& end = core.pipe_state.allocated.at(position == AscendC::TPosition::C2 ? 0 : static_cast<size_t>(memory));
  const Buffer buffer{end, (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes, count, memory};
  end += uint64_t{buffer.slot_bytes} * count;
  if (end > storage.size)
    stop(HazardKind::overflow, "InitBuffer", site, storage.name,
         concat("brings the buffers to ", end, " bytes, of ", storage.size));
  std::erase_if(storage.labels, [&](const Label& old) { return old.buffer.offset == buffer.offset; });
  storage.labels.push_back({concat(kind, " of ", name_of(site)), buffer});
  return {&storage, buffer.offset, buffer.offset + buffer.slot_bytes};
}

/// One call of a queue.
class QueueCall {
 public:
  QueueCall(const char* name, uint32_t number, Site site)
      : name_(name), site_(site), core_(Core::current()), state_(core_.pipe_state), number_(number) {
    if (number >= state_.queues.size())
      refuse(HazardKind::bad_parameter, "no buffer", "is called before the queue's InitBuffer");
  }

  [[nodiscard]] PipeState::Queue& queue() const { return state_.queues[number_]; }
  [[nodiscard]] std::span<Slot> slots() const { return {&state_.slots[queue().first_slot], queue().slots}; }

  [[noreturn]] void refuse(HazardKind kind, std::string buffer, const std::string& message) const {
    stop(kind, name_, site_, std::move(buffer), message);
  }

  /// For a mistake that another call of the queue has caused.
  [[noreturn]] void refuse(HazardKind kind, const Slot& slot, Pipe pipe, const std::string& message,
                           std::string remedy) const {
    std::optional<Place> other;
    if (slot.stage != Stage::free) other = core_.place("AllocTensor", slot.allocated_at, queue().producer);
    core_.report(kind, core_.place(name_, site_, pipe), buffer_name(slot), concat(name_, " ", message), other,
                 std::move(remedy));
    core_.halt();
  }

  [[nodiscard]] Pipes way_back() const { return {queue().consumer, queue().producer}; }

  /// Null if the tensor has been freed, which is reported.
  [[nodiscard]] Slot* slot_of(const Address& tensor) const {
    if (tensor.slot == 0 || tensor.slot > state_.slots.size() || state_.slots[tensor.slot - 1].queue != number_)
      refuse(HazardKind::bad_parameter, buffer_name(slots().front()), "has a tensor that is not of this queue");
    return check_not_freed(core_, tensor, name_, site_, Pipe::scalar) ? &state_.slots[tensor.slot - 1] : nullptr;
  }

  void set(Slot& slot, Pipes pipes) const {
    const auto [from, to] = pipes;
    // The 950's vector cores give each buffer a lock of its own, so their queues take no event id.
    const bool own_lock = core_.group.launch.device.chip().generation == Generation::a5 && core_.index != kCube;
    const uint16_t id = own_lock ? kPrivateEvents + slot.address.slot : find_event_id(pipe_pair(from, to), true, site_);
    slot.event = id;
    signal_event(name_, Action::set, from, to, id, site_);
  }

  void wait(Slot& slot, Pipes pipes) const {
    if (!slot.event) return;
    const uint16_t id = *slot.event;
    const auto [from, to] = pipes;
    signal_event(name_, Action::wait, from, to, id, site_);
    if (id < kPrivateEvents) release_event_id(pipe_pair(from, to), static_cast<int8_t>(id));
    slot.event.reset();
  }

 private:
  const char* name_;
  Site site_;
  Core& core_;
  PipeState& state_;
  uint32_t number_;
};

void signal_preset_ids(Action action, Site site) {
  for (int8_t id = 0; id < kPresetIds && identity().is_cube; ++id)
    signal_event("TPipe", action, Pipe::matrix, Pipe::mte1, id, site);
}

}  // namespace

bool check_not_freed(Core& core, const Address& address, const char* call, Site site, Pipe pipe) {
  const std::vector<Slot>& slots = core.pipe_state.slots;
  if (address.slot > slots.size() || slots[address.slot - 1].address.generation == address.generation) return true;
  const Slot& slot = slots[address.slot - 1];
  core.report(
      HazardKind::use_after_free, core.place(call, site, pipe), buffer_name(slot),
      concat(call, " uses a tensor that FreeTensor at ", name_of(slot.freed_at), " has given back to its queue"),
      core.place("FreeTensor", slot.freed_at, core.pipe_state.queues[slot.queue].consumer),
      "FreeTensor once, after the last use");
  return false;
}

void start_pipe(void* pipe, Site site) {
  PipeState& state = Core::current().pipe_state;
  if (state.pipe != nullptr)
    stop(HazardKind::bad_parameter, "TPipe", site, "no buffer", "is made while another one lives");
  state = {.pipe = pipe};
  reset_modes();
  if (identity().is_cube) state.taken_ids.at(pipe_pair(Pipe::matrix, Pipe::mte1)) = (1 << kPresetIds) - 1;
  signal_preset_ids(Action::set, site);
}

void clear_pipe(bool for_good, Site site) {
  Core& core = Core::current();
  PipeState& state = core.pipe_state;
  for (uint32_t queue = 0; queue < state.queues.size(); ++queue) free_events(queue, site);
  for (const Slot& slot : state.slots) {
    if (slot.stage == Stage::free) continue;
    const bool is_queued = slot.stage == Stage::queued;
    core.report(HazardKind::never_freed,
                core.place("AllocTensor", slot.allocated_at, state.queues[slot.queue].producer), buffer_name(slot),
                concat("AllocTensor takes a tensor that is never ", is_queued ? "dequeued" : "freed"), {},
                is_queued ? "DeQue it, and FreeTensor after its last use" : "FreeTensor after its last use");
  }
  const PipeState old = std::exchange(state, {});
  if (!for_good) {
    state.pipe = old.pipe;
    if (identity().is_cube) state.taken_ids.at(pipe_pair(Pipe::matrix, Pipe::mte1)) = (1 << kPresetIds) - 1;
    return reset_modes();
  }
  signal_preset_ids(Action::wait, site);
  barrier(Pipe::all, site);
}

void* current_pipe() { return Core::current().pipe_state.pipe; }

Address add_buffer(AscendC::TPosition position, uint32_t bytes, Site site) {
  return reserve("TBuf", position, 1, bytes, site);
}

uint32_t add_queue(AscendC::TPosition from, AscendC::TPosition to, int32_t depth, uint32_t buffers, uint32_t bytes,
                   Site site) {
  PipeState& state = Core::current().pipe_state;
  const auto number = static_cast<uint32_t>(state.queues.size());
  const auto [producer, consumer] = pipes_of({from, to});
  const Address first = reserve("queue", memory_of(to) == Memory::gm ? from : to, buffers, bytes, site);
  state.queues.push_back(
      {producer, consumer, static_cast<uint32_t>(depth), static_cast<uint32_t>(state.slots.size()), buffers});
  for (uint64_t index = 0, size = first.limit - first.offset; index < buffers; ++index) {
    const uint64_t offset = first.offset + index * size;
    state.slots.push_back(
        {{first.storage, offset, offset + size, static_cast<uint32_t>(state.slots.size() + 1)}, number});
  }
  return number;
}

Address allocate_tensor(uint32_t queue, Site site) {
  const QueueCall call("AllocTensor", queue, site);
  const std::span<Slot> slots = call.slots();
  for (size_t probe = 0; probe < slots.size(); ++probe) {
    Slot& slot = slots[call.queue().cursor++ % slots.size()];
    if (slot.stage != Stage::free) continue;
    call.wait(slot, call.way_back());
    slot.stage = Stage::allocated;
    slot.allocated_at = site;
    return slot.address;
  }
  call.refuse(HazardKind::full_queue, slots.front(), call.queue().producer,
              concat("finds no free buffer, and would wait for ever: the tensor from ",
                     name_of(slots.front().allocated_at), " was never freed"),
              "FreeTensor after each tensor's last use, or more buffers in InitBuffer");
}

void enqueue(uint32_t queue, Route route, const Address& tensor, Site site) {
  const QueueCall call("EnQue", queue, site);
  const Pipes pipes = pipes_of(route);
  Slot* slot = call.slot_of(tensor);
  if (slot == nullptr) Core::current().halt();
  if (slot->stage == Stage::queued)
    call.refuse(HazardKind::bad_parameter, *slot, pipes.first, "has a tensor that is in the queue already",
                "DeQue first");
  if (call.queue().queued.size() == call.queue().depth) {
    call.refuse(HazardKind::full_queue, Core::current().pipe_state.slots[call.queue().queued.front()], pipes.first,
                concat("finds the queue full at its depth of ", call.queue().depth), "DeQue first, or a deeper queue");
  }
  call.queue().queued.push_back(tensor.slot - 1);
  slot->stage = Stage::queued;
  call.set(*slot, pipes);
}

Address dequeue(uint32_t queue, Route route, const Address* wanted, Site site) {
  const QueueCall call("DeQue", queue, site);
  std::deque<uint32_t>& queued = call.queue().queued;
  const auto next = wanted != nullptr ? std::find(queued.begin(), queued.end(), wanted->slot - 1) : queued.begin();
  if (next == queued.end()) {
    // The tensor that was allocated last is most likely the one that lacks its EnQue.
    const Slot& latest = call.slots()[(call.queue().cursor - 1) % call.slots().size()];
    call.refuse(HazardKind::empty_queue, latest, pipes_of(route).second, "finds the queue empty",
                "an EnQue before each DeQue");
  }
  Slot& slot = Core::current().pipe_state.slots[*next];
  queued.erase(next);
  call.wait(slot, pipes_of(route));
  slot.stage = Stage::dequeued;
  return slot.address;
}

void free_tensor(uint32_t queue, const Address& tensor, Site site) {
  const QueueCall call("FreeTensor", queue, site);
  Slot* slot = call.slot_of(tensor);
  if (slot == nullptr) return;
  if (slot->stage == Stage::queued)
    call.refuse(HazardKind::bad_parameter, *slot, call.queue().consumer, "has a tensor that is still in the queue",
                "DeQue first");
  slot->stage = Stage::free;
  slot->freed_at = site;
  ++slot->address.generation;
  call.set(*slot, call.way_back());
}

void free_events(uint32_t queue, Site site) {
  const QueueCall call("FreeAllEvent", queue, site);
  for (Slot& slot : call.slots()) {
    if (slot.stage == Stage::free) call.wait(slot, call.way_back());
  }
}

int32_t queued_tensors(uint32_t queue, Site site) {
  return static_cast<int32_t>(QueueCall("GetTensorCountInQue", queue, site).queue().queued.size());
}

bool has_free_buffer(uint32_t queue, Site site) {
  const std::span<Slot> slots = QueueCall("HasIdleBuffer", queue, site).slots();
  return std::any_of(slots.begin(), slots.end(), [](const Slot& slot) { return slot.stage == Stage::free; });
}

int8_t find_event_id(int pipes, bool take, Site site) {
  uint8_t& taken = Core::current().pipe_state.taken_ids.at(pipes);
  const auto id = static_cast<int8_t>(std::countr_one(taken));
  if (id == kPrivateEvents) {
    stop(HazardKind::flag_overflow, "TPipe", site,
         concat("event ", name_of(pipe_of(pipes / kPipes)), "_", name_of(pipe_of(pipes))),
         "has no event id left: a pair of pipes has 8, and each buffer of a queue can hold one");
  }
  if (take) taken |= 1 << id;
  return id;
}

void release_event_id(int pipes, int8_t id) { Core::current().pipe_state.taken_ids.at(pipes) &= ~(1 << (id & 7)); }

}  // namespace fourstroke::ascend::model
