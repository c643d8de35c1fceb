// Arrays that the library owns.
#pragma once

#include <memory>

#include "core/checks.h"
#include "fourstroke/quantize.h"

namespace fourstroke {

/// Uninitialized, and aligned to a cache line; if large, to a huge page, which spares decode a TLB miss every 4 KiB.
std::shared_ptr<std::byte> allocate(int64_t bytes);

int64_t size_in_bytes(const Tensor& tensor);

/// A contiguous, uninitialized array.
class Buffer {
 public:
  Buffer(const Shape& shape, DType dtype);

  [[nodiscard]] const MutableTensor& tensor() const { return tensor_; }
  [[nodiscard]] MutableHeads heads(Layout layout) const {
    return output_view("buffer", tensor_, layout, Shape(tensor_));
  }

 private:
  std::shared_ptr<std::byte> memory_;
  MutableTensor tensor_;
};

/// Gives memory to the result of describe_quantized().
void allocate(Quantized& quantized);

}  // namespace fourstroke
