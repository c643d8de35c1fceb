#include "core/memory.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <functional>
#include <new>
#include <numeric>

#include "core/encoded.h"

namespace fourstroke {

std::shared_ptr<std::byte> allocate(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t alignment = bytes >= 2 * kHugePage ? kHugePage : 64;
  const int64_t size = round_up(std::max<int64_t>(bytes, 1), alignment);
  const std::align_val_t boundary{static_cast<std::size_t>(alignment)};
  void* memory = operator new(size, boundary);
#ifdef MADV_HUGEPAGE
  if (alignment == kHugePage) madvise(memory, size, MADV_HUGEPAGE);
#endif
  return {static_cast<std::byte*>(memory), [boundary](std::byte* first) { operator delete(first, boundary); }};
}

int64_t size_in_bytes(const Tensor& tensor) {
  check_addressable("an array", tensor);
  return std::accumulate(tensor.shape.begin(), tensor.shape.begin() + tensor.rank, size_of(tensor.dtype),
                         std::multiplies<>());
}

int64_t Quantized::nbytes() const {
  int64_t bytes = 0;
  for_each_array(*this, [&](const Tensor& array) { bytes += size_in_bytes(placeholder(Shape(array), array.dtype)); });
  return bytes;
}

Buffer::Buffer(const Shape& shape, DType dtype) : tensor_(placeholder(shape, dtype)) {
  memory_ = allocate(size_in_bytes(tensor_));
  tensor_.data = memory_.get();
}

void allocate(Quantized& quantized) {
  const auto room = [](const Tensor& array) { return round_up(size_in_bytes(array), 64); };
  int64_t bytes = 0;
  for_each_array(quantized, [&](const Tensor& array) { bytes += room(array); });
  const std::shared_ptr<std::byte> memory = allocate(bytes);
  std::byte* next = memory.get();
  for_each_array(quantized, [&](Tensor& array) {
    array.data = next;
    next += room(array);
  });
  quantized.storage = memory;
}

}  // namespace fourstroke
