// Ascend C's TPipe, its queues and buffers, and the allocator of kernels that do without them.
#pragma once

#include "ascend/model/api/sync.h"
#include "ascend/model/api/tensor.h"

namespace fourstroke::ascend::model {

void start_pipe(void* pipe, Site site);
/// With `for_good`, as the destructor does; otherwise as Reset() does.
void clear_pipe(bool for_good, Site site);
void* current_pipe();
Address add_buffer(AscendC::TPosition position, uint32_t bytes, Site site);
/// Returns the number by which the calls below name the queue.
uint32_t add_queue(AscendC::TPosition from, AscendC::TPosition to, int32_t depth, uint32_t buffers, uint32_t bytes,
                   Site site);
Address allocate_tensor(uint32_t queue, Site site);
/// The two ends of one hand-over, which are mostly those of the queue.
struct Route {
  AscendC::TPosition from, to;
};
void enqueue(uint32_t queue, Route route, const Address& tensor, Site site);
/// Takes the oldest tensor, or the one that is `wanted`.
Address dequeue(uint32_t queue, Route route, const Address* wanted, Site site);
void free_tensor(uint32_t queue, const Address& tensor, Site site);
void free_events(uint32_t queue, Site site);
int32_t queued_tensors(uint32_t queue, Site site);
bool has_free_buffer(uint32_t queue, Site site);
/// The lowest id of the pair of pipes that is not taken.
int8_t find_event_id(int pipes, bool take, Site site);
void release_event_id(int pipes, int8_t id);

/// The two ends of a TQue at this position.
constexpr AscendC::TPosition queue_end(AscendC::TPosition position, bool source) {
  using AscendC::TPosition;
  if (position == TPosition::VECOUT || position == TPosition::CO1) return source ? position : TPosition::GM;
  if (position == TPosition::A2 || position == TPosition::B2 || position == TPosition::C2)
    return source ? TPosition::A1 : position;
  return source && position != TPosition::VECCALC ? TPosition::GM : position;
}

}  // namespace fourstroke::ascend::model

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

namespace AscendC {

/// A queue of depth 0 hands over tensors in place, in any order. The mask only names layouts.
template <TPosition kFrom, TPosition kTo, int32_t kDepth, int kMask = 0>
class TQueBind {
 public:
  template <class T>
  LocalTensor<T> AllocTensor(Site site = Site()) {
    return LocalTensor<T>(model::allocate_tensor(number_, site));
  }

  template <class T>
  void AllocTensor(LocalTensor<T>& tensor, Site site = Site()) {
    tensor = AllocTensor<T>(site);
  }

  template <TPosition kSource, TPosition kTarget, class T>
  bool EnQue(const LocalTensor<T>& tensor, Site site = Site()) {
    model::enqueue(number_, {kSource, kTarget}, address_of(tensor), site);
    return true;
  }

  template <class T>
  bool EnQue(const LocalTensor<T>& tensor, Site site = Site()) {
    return EnQue<kFrom, kTo>(tensor, site);
  }

  template <TPosition kSource, TPosition kTarget, class T>
  LocalTensor<T> DeQue(Site site = Site()) {
    return LocalTensor<T>(model::dequeue(number_, {kSource, kTarget}, nullptr, site));
  }

  template <class T>
  LocalTensor<T> DeQue(Site site = Site()) {
    return DeQue<kFrom, kTo, T>(site);
  }

  template <class T>
  void DeQue(LocalTensor<T>& tensor, Site site = Site()) {
    model::dequeue(number_, {kFrom, kTo}, &address_of(tensor), site);
  }

  template <class T>
  void FreeTensor(LocalTensor<T>& tensor, Site site = Site()) {
    model::free_tensor(number_, address_of(tensor), site);
  }

  void FreeAllEvent(Site site = Site()) { model::free_events(number_, site); }
  int32_t GetTensorCountInQue(Site site = Site()) { return model::queued_tensors(number_, site); }
  bool HasTensorInQue(Site site = Site()) { return GetTensorCountInQue(site) > 0; }
  bool VacantInQue(Site site = Site()) { return GetTensorCountInQue(site) < kDepth; }
  bool HasIdleBuffer(Site site = Site()) { return model::has_free_buffer(number_, site); }

 private:
  friend class TPipe;
  uint32_t number_ = ~0U;
};

template <TPosition kPosition, int32_t kDepth, int kMask = 0>
class TQue : public TQueBind<model::queue_end(kPosition, true), model::queue_end(kPosition, false), kDepth, kMask> {};

/// It orders nothing.
template <TPosition kPosition = TPosition::VECCALC>
class TBuf {
 public:
  template <class T>
  LocalTensor<T> Get() {
    return LocalTensor<T>(address_);
  }

  template <class T>
  LocalTensor<T> Get(uint32_t count) {
    return GetWithOffset<T>(count, 0);
  }

  template <class T>
  LocalTensor<T> GetWithOffset(uint32_t count, uint32_t byte_offset) {
    LocalTensor<T> tensor(address_.plus(byte_offset));
    tensor.SetSize(count);
    return tensor;
  }

  template <class T>
  LocalTensor<T> AllocTensor() {
    return Get<T>();
  }

  template <class T>
  LocalTensor<T> DeQue() {
    return Get<T>();
  }

  template <class T>
  void EnQue(const LocalTensor<T>& /*tensor*/) {}

  template <class T>
  void FreeTensor(LocalTensor<T>& /*tensor*/) {}

 private:
  friend class TPipe;
  model::Address address_;
};

class TPipe {
 public:
  TPipe(Site site = Site()) : site_(site) { model::start_pipe(this, site); }
  TPipe(const TPipe&) = delete;
  TPipe& operator=(const TPipe&) = delete;
  ~TPipe() { Destroy(site_); }

  template <TPosition kFrom, TPosition kTo, int32_t kDepth, int kMask>
  bool InitBuffer(TQueBind<kFrom, kTo, kDepth, kMask>& queue, uint8_t buffers, uint32_t bytes, Site site = Site()) {
    queue.number_ = model::add_queue(kFrom, kTo, kDepth != 0 ? kDepth : buffers, buffers, bytes, site);
    return true;
  }

  template <TPosition kPosition>
  bool InitBuffer(TBuf<kPosition>& buffer, uint32_t bytes, Site site = Site()) {
    buffer.address_ = model::add_buffer(kPosition, bytes, site);
    return true;
  }

  TEventID FetchEventID(HardEvent event, Site site = Site()) {
    return model::find_event_id(static_cast<int>(event), false, site);
  }

  template <HardEvent kEvent>
  TEventID FetchEventID(Site site = Site()) {
    return FetchEventID(kEvent, site);
  }

  template <HardEvent kEvent>
  TEventID AllocEventID(Site site = Site()) {
    return model::find_event_id(static_cast<int>(kEvent), true, site);
  }

  template <HardEvent kEvent>
  void ReleaseEventID(TEventID id) {
    model::release_event_id(static_cast<int>(kEvent), id);
  }

  void Init(Site site = Site()) { model::current_pipe() == this ? Reset(site) : model::start_pipe(this, site); }
  void Reset(Site site = Site()) { model::clear_pipe(false, site); }

  void Destroy(Site site = Site()) {
    if (model::current_pipe() == this) model::clear_pipe(true, site);
  }

 private:
  Site site_;
};

enum class Hardware : uint8_t { UB, L1, L0A, L0B, L0C, BIAS };

template <Hardware kMemory = Hardware::UB>
class LocalMemAllocator {
  static constexpr TPosition kPositions[6] = {TPosition::VECCALC, TPosition::A1,  TPosition::A2,
                                              TPosition::B2,      TPosition::CO1, TPosition::C2};
  static constexpr TPosition kUsual = kPositions[static_cast<int>(kMemory)];

 public:
  [[nodiscard]] uint32_t GetCurAddr() const { return end_; }

  template <TPosition kPosition, class T>
  LocalTensor<T> Alloc(uint32_t count, Site site = Site()) {
    end_ += count * sizeof(T);
    return {kPosition, static_cast<uint32_t>(end_ - count * sizeof(T)), count, site};
  }

  template <TPosition kPosition, class T, uint32_t kCount>
  LocalTensor<T> Alloc(Site site = Site()) {
    return Alloc<kPosition, T>(kCount, site);
  }

  template <class T>
  LocalTensor<T> Alloc(uint32_t count, Site site = Site()) {
    return Alloc<kUsual, T>(count, site);
  }

  template <class T, uint32_t kCount>
  LocalTensor<T> Alloc(Site site = Site()) {
    return Alloc<kUsual, T>(kCount, site);
  }

 private:
  uint32_t end_ = 0;
};

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr() { return static_cast<AscendC::TPipe*>(fourstroke::ascend::model::current_pipe()); }

// NOLINTEND(readability-identifier-naming)
