#include "support/codes.h"

#include "support/random.h"

namespace fourstroke::test {
namespace {

/// Between 0.5 and 1.25 in size, and sometimes negative.
double random_factor(std::uint64_t bits) {
  return (bits % 5 == 0 ? -1 : 1) * (0.5 + static_cast<double>(bits >> 8 & 255) / 340);
}

}  // namespace

Codes::Codes(const CodeSpec& spec, Role role, Layout layout, const Heads& like, const Allocate& allocate)
    : spec_(spec), role_(role), layout_(layout), dtype_(like.dtype), width_(like.width) {
  const Quantized usual = describe_quantized(heads_shape(layout, like), dtype_, {spec.format}, role, layout);
  const bool bytes = spec.as_bytes && spec.format != Format::int8;
  data_ = allocate(bytes ? DType::uint8 : usual.data.dtype, Shape(usual.data));
  const auto shape = [&](Granularity granularity) {
    const bool token = granularity == Granularity::token;
    if (granularity == Granularity::tensor) return heads_shape(layout, 1, 1, 1, 1);
    return heads_shape(layout, token || spec.follows_storage ? like.batches : 1, token ? like.tokens : 1, like.heads,
                       granularity == Granularity::channel ? width_ : 1);
  };
  if (!usual.scales) return;
  scales_ = spec.format == Format::mxfp8 ? allocate(bytes ? DType::uint8 : DType::float8_e8m0, Shape(*usual.scales))
                                         : allocate(spec.scale_type, shape(spec.granularity));
  if (spec.zero_type) zero_points_ = allocate(*spec.zero_type, shape(spec.zero_granularity));
}

Codes Codes::leading_columns(int64_t width) const {
  const auto cut = [](const Array& array, int64_t count) {
    return array.slice(array.rank - 1, {0, std::min(count, array.shape[array.rank - 1])});
  };
  Codes part = *this;
  part.role_ = Role::v;
  part.width_ = width;
  part.data_ = cut(data_, Encoding{spec_.format}.elements(width));
  if (scales_) part.scales_ = cut(*scales_, width);
  if (zero_points_) part.zero_points_ = cut(*zero_points_, width);
  return part;
}

Quantized Codes::quantized() const {
  return {spec_.format, role_, layout_, data_, scales_, zero_points_, dtype_, width_};
}

void Codes::fill_with_zeros() {
  data_ = data_.filled(0);
  if (scales_) scales_ = scales_->filled(0);
  if (zero_points_) zero_points_ = zero_points_->filled(0);
}

Index Codes::index(const Array& array, Slot slot, int64_t head, int64_t column) const {
  Index place = heads_shape(layout_, slot.batch, slot.token, head, column).extents;
  for (int axis = 0; axis < array.rank; ++axis) place[axis] = array.shape[axis] == 1 ? 0 : place[axis];
  return place;
}

std::uint64_t Codes::shared_seed(Granularity granularity, Slot slot, int64_t head, int64_t column,
                                 std::uint64_t row_seed) const {
  if (granularity == Granularity::token) return hash(row_seed, 's');
  if (granularity == Granularity::tensor) return hash(0, role_);
  const int64_t batch = spec_.follows_storage && layout_ != Layout::thd ? slot.batch : 0;
  return hash(batch, role_, head, granularity == Granularity::channel ? column : 0);
}

void Codes::write_blocks(Slot slot, int64_t head, std::uint64_t seed, bool with_nan) const {
  const int64_t size = block_bytes(spec_.format);
  for (int64_t n = 0; n < data_.shape[data_.rank - 1]; ++n) {
    const double scale = random_factor(hash(seed, 's', n / size)) / (spec_.format == Format::q8_0 ? 74 : 4.6);
    const std::uint16_t half = with_nan && n < size ? 0x7E00 : float_to_float16(static_cast<float>(scale));
    const std::uint64_t byte = n % size < 2 ? half >> 8 * (n % size) : hash(seed, n);
    write(data_.at(index(data_, slot, head, n)), static_cast<std::uint8_t>(byte));
  }
}

void Codes::write_scale(Slot slot, int64_t head, int64_t column, std::uint64_t seed, bool with_nan) const {
  if (!scales_) return;
  if (spec_.format != Format::mxfp8) {
    const bool nan = with_nan && spec_.format == Format::int8 && spec_.granularity == Granularity::token;
    const double scale = random_factor(shared_seed(spec_.granularity, slot, head, column, seed)) / 74;
    return scales_->set(index(*scales_, slot, head, column), nan ? std::nan("") : scale);
  }
  const Slot group{slot.batch, slot.token / kScaleBlock};
  const std::uint64_t bits = role_ != Role::v ? hash(seed, 's', column / kScaleBlock)
                                              : hash(shared_seed(Granularity::channel, slot, head, column, seed),
                                                     spec_.follows_storage ? group.token : 0);
  const Index place =
      role_ == Role::v ? index(*scales_, group, head, column) : index(*scales_, slot, head, column / kScaleBlock);
  write(scales_->at(place), static_cast<std::uint8_t>(119 + bits % 3));
}

void Codes::write_row(Slot slot, int64_t head, std::uint64_t seed, bool with_nan) const {
  if (!scales_) return write_blocks(slot, head, seed, with_nan);
  const bool by_column = spec_.format == Format::mxfp8 || spec_.granularity == Granularity::channel;
  for (int64_t d = 0; d < width_; ++d) {
    const std::uint64_t bits = hash(seed, d);
    const std::uint8_t e4m3 =
        with_nan && d == width_ / 2 ? kE4m3NaN : float_to_e4m3(static_cast<float>(74 * normal(bits)));
    write(data_.at(index(data_, slot, head, d)), spec_.format == Format::int8 ? static_cast<std::uint8_t>(bits) : e4m3);
    if (d == 0 || by_column) write_scale(slot, head, d, seed, with_nan);
    if (zero_points_ && (d == 0 || spec_.zero_granularity == Granularity::channel)) {
      const std::uint64_t zero = shared_seed(spec_.zero_granularity, slot, head, d, seed) >> 20;
      zero_points_->set(index(*zero_points_, slot, head, d), static_cast<double>(zero % 41) - 20);
    }
  }
}

}  // namespace fourstroke::test
