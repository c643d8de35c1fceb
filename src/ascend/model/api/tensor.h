// Ascend C's tensors, and the scalar unit's access to them.
#pragma once

#include "ascend/model/api/numbers.h"

namespace fourstroke::ascend::model {

inline constexpr uint64_t kToItsEnd = ~uint64_t{0};

Address local_address(AscendC::TPosition position, uint64_t offset, uint64_t bytes, Site site);
Address global_address(const void* pointer, uint64_t bytes = kToItsEnd);
void* pointer_to(const Address& address);
/// Waits until the core's pipes have written the values, but orders nothing.
void dump_tensor(const Address& address, Type type, uint32_t label, uint32_t count, Site site);
/// `by_tensor` tells GetValue and SetValue, which the compiler can synchronize, from calls that take a pointer.
void load_scalar(const char* name, const Address& address, void* value, uint64_t bytes, bool by_tensor, Site site);
void store_scalar(const char* name, const Address& address, const void* value, uint64_t bytes, bool by_tensor,
                  Site site);

/// What LocalTensor and GlobalTensor have in common.
template <class T>
class Elements {
 public:
  using PrimType = T;

  /// Stands for the reference that operator() returns, so that the model sees it being read or written.
  struct Element {
    Elements tensor;
    uint64_t index;
    Site site;

    operator T() const { return tensor.GetValue(index, site); }
    template <class Float, class = std::enable_if_t<kIsShortFloat<T> && std::is_same_v<Float, float>>>
    operator Float() const {
      return tensor.GetValue(index, site);
    }
    void operator+=(T value) const { *this = static_cast<T>(tensor.GetValue(index, site) + value); }
    // NOLINTBEGIN(misc-unconventional-assign-operator)
    void operator=(T value) const { tensor.SetValue(index, value, site); }
    void operator=(const Element& other) const { *this = other.tensor.GetValue(other.index, other.site); }
    // NOLINTEND(misc-unconventional-assign-operator)
  };

  // NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

  [[nodiscard]] T GetValue(uint64_t index, Site site = Site()) const {
    T value{};
    load_scalar("GetValue", address_.plus(index * sizeof(T)), &value, sizeof(T), true, site);
    return value;
  }

  template <class Value>
  void SetValue(uint64_t index, Value value, Site site = Site()) const {
    const auto element = static_cast<T>(value);
    store_scalar("SetValue", address_.plus(index * sizeof(T)), &element, sizeof(T), true, site);
  }

  Element operator()(uint64_t index, Site site = Site()) const { return {*this, index, site}; }

  // NOLINTEND(readability-identifier-naming)

  friend const Address& address_of(const Elements& tensor) { return tensor.address_; }

 protected:
  Address address_;  // NOLINT(readability-identifier-naming)
};

}  // namespace fourstroke::ascend::model

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

namespace AscendC {

template <class T>
class LocalTensor : public model::Elements<T> {
 public:
  LocalTensor() = default;
  LocalTensor(TPosition position, uint32_t address, uint32_t count, Site site = Site())
      : LocalTensor(model::local_address(position, address, uint64_t{count} * sizeof(T), site)) {}
  explicit LocalTensor(const model::Address& address) { this->address_ = address; }

  LocalTensor operator[](uint32_t offset) const {
    return LocalTensor(this->address_.plus(uint64_t{offset} * sizeof(T)));
  }

  template <class Other>
  [[nodiscard]] LocalTensor<Other> ReinterpretCast() const {
    LocalTensor<Other> other(this->address_);
    other.bytes_ = bytes_;
    return other;
  }

  /// On a chip this changes what GetSize() says, and no bound. So the model keeps the bound too.
  void SetSize(uint32_t count) { bytes_ = count * sizeof(T); }
  [[nodiscard]] uint32_t GetSize() const { return GetLength() / sizeof(T); }
  [[nodiscard]] uint32_t GetLength() const {
    return bytes_ != 0 ? bytes_ : this->address_.limit - this->address_.offset;
  }

  /// The model would not see what a kernel does through the pointer.
  uint64_t GetPhyAddr(uint32_t /*index*/ = 0) const {
    static_assert(sizeof(T) == 0, "the model lacks LocalTensor::GetPhyAddr");
    return 0;
  }

 private:
  template <class>
  friend class LocalTensor;

  uint32_t bytes_ = 0;
};

enum class CacheMode : uint8_t { CACHE_MODE_DISABLE = 0, CACHE_MODE_NORMAL = 1 };
enum class CacheRwMode : uint8_t { READ = 1, WRITE, RW };

template <class T>
class GlobalTensor : public model::Elements<T> {
 public:
  void SetGlobalBuffer(T* buffer) { this->address_ = model::global_address(buffer); }

  void SetGlobalBuffer(T* buffer, uint64_t count) {
    this->address_ = model::global_address(buffer, count * sizeof(T));
    size_ = count;
  }

  template <CacheRwMode kAccesses = CacheRwMode::RW>
  void SetL2CacheHint(CacheMode /*mode*/) {}

  [[nodiscard]] uint64_t GetSize() const { return size_; }
  [[nodiscard]] T* GetPhyAddr(uint64_t index = 0) const { return static_cast<T*>(pointer_to(this->address_)) + index; }

  GlobalTensor operator[](uint64_t offset) const {
    GlobalTensor rest = *this;
    rest.address_ = this->address_.plus(offset * sizeof(T));
    return rest;
  }

 private:
  uint64_t size_ = 0;
};

template <class T>
void DumpTensor(const model::Elements<T>& tensor, uint32_t label, uint32_t count, Site site = Site()) {
  model::dump_tensor(address_of(tensor), model::kTypeOf<T>, label, count, site);
}

/// The model has no data cache: what one scalar unit stores, all cores see.
enum class CacheLine : uint8_t { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum class DcciDst : uint8_t { CACHELINE_ALL, CACHELINE_UB, CACHELINE_OUT };

template <class T, CacheLine kLines, DcciDst kTarget = DcciDst::CACHELINE_ALL>
void DataCacheCleanAndInvalid(const GlobalTensor<T>& /*tensor*/) {}

template <class T>
T ReadGmByPassDCache(T* address, Site site = Site()) {
  T value{};
  model::load_scalar("ReadGmByPassDCache", model::global_address(address), &value, sizeof(T), false, site);
  return value;
}

template <class T>
void WriteGmByPassDCache(T* address, T value, Site site = Site()) {
  model::store_scalar("WriteGmByPassDCache", model::global_address(address), &value, sizeof(T), false, site);
}

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
