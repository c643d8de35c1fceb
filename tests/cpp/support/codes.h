// Quantized tensors as a user would wrap them. Codes and scales are drawn at random, not made by quantize().
#pragma once

#include <optional>

#include "core/encoded.h"
#include "support/array.h"

namespace fourstroke::test {

struct CodeSpec {
  Format format = Format::int8;
  Granularity granularity = Granularity::token;  ///< For int8 and fp8_e4m3, as is scale_type.
  DType scale_type = DType::float32;
  std::optional<DType> zero_type{};
  Granularity zero_granularity = Granularity::token;
  bool as_bytes = false;  ///< 8-bit floats are passed as uint8.
  /// Scales that span several tokens differ between pages, batch entries and MX groups. Values then depend on storage.
  bool follows_storage = false;
};

/// Poisoned until rows are written.
class Codes {
 public:
  using Allocate = std::function<Array(DType, const Shape&)>;

  /// `like` gives the extents of the values.
  Codes(const CodeSpec& spec, Role role, Layout layout, const Heads& like, const Allocate& allocate);

  /// The first columns, as V.
  [[nodiscard]] Codes leading_columns(int64_t width) const;
  [[nodiscard]] Quantized quantized() const;
  void fill_with_zeros();
  /// Values of about unit variance that follow from the seed. A coarse int8 scale has no place for the NaN.
  void write_row(Slot slot, int64_t head, std::uint64_t seed, bool with_nan) const;

 private:
  [[nodiscard]] Index index(const Array& array, Slot slot, int64_t head, int64_t column) const;
  [[nodiscard]] std::uint64_t shared_seed(Granularity granularity, Slot slot, int64_t head, int64_t column,
                                          std::uint64_t row_seed) const;
  void write_blocks(Slot slot, int64_t head, std::uint64_t seed, bool with_nan) const;
  void write_scale(Slot slot, int64_t head, int64_t column, std::uint64_t seed, bool with_nan) const;

  CodeSpec spec_;
  Role role_;
  Layout layout_;
  DType dtype_;
  int64_t width_;
  Array data_;
  std::optional<Array> scales_, zero_points_;
};

}  // namespace fourstroke::test
