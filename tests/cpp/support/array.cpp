#include "support/array.h"

#include <numeric>

#include "support/random.h"

namespace fourstroke::test {
namespace {

bool all_poison(std::span<const std::byte> bytes) {
  return std::count(bytes.begin(), bytes.end(), kPoison) == std::ssize(bytes);
}

/// Rows stay dense more often than not, since that is where kernels take their fast paths.
void scramble_strides(MutableTensor& tensor, Random& random) {
  std::vector<int> order(tensor.rank);
  std::iota(order.begin(), order.end(), 0);
  for (int axis = tensor.rank - (random.one_in(6) ? 1 : 2); axis > 0; --axis) {
    std::swap(order[axis], order[random.between(0, axis)]);
  }
  int64_t stride = random.one_in(6) ? 2 : 1;
  for (int place = tensor.rank - 1; place >= 0; --place) {
    const int axis = order[place];
    tensor.strides[axis] = tensor.shape[axis] == 1 ? random.between(0, 999) : random.one_in(8) ? -stride : stride;
    stride = stride * tensor.shape[axis] + (random.one_in(3) ? random.between(1, 9) : 0);
  }
}

}  // namespace

GuardedBytes::GuardedBytes(int64_t size, bool guard_front) {
  const int64_t open = round_up(size, page_bytes());
  mapping = reserve(open + 2 * page_bytes());
  std::byte* first = mapping.get() + page_bytes();
  allow(first, open);
  std::fill_n(first, open, kPoison);
  bytes = {guard_front ? first : first + open - size, static_cast<std::size_t>(size)};
}

Array::Array(DType type, const std::vector<int64_t>& extents, std::uint64_t scramble)
    : MutableTensor(nullptr, type, extents) {
  Random random(scramble);
  if (scramble != 0) scramble_strides(*this, random);
  Range reach{0, 1};
  for (int axis = 0; axis < rank; ++axis) {
    (strides[axis] < 0 ? reach.begin : reach.end) += (shape[axis] - 1) * strides[axis];
  }
  if (std::count(extents.begin(), extents.end(), 0) > 0) reach = {};
  const int64_t skew = scramble != 0 && random.one_in(8) ? 1 : 0;
  memory_ = GuardedBytes(reach.size() * size_of(dtype) + 2 * skew, scramble != 0 && random.one_in(2));
  data = memory_.bytes.data() + skew - reach.begin * size_of(dtype);
}

std::byte* Array::at(const Index& index) const {
  const int64_t offset = index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2] + index[3] * strides[3];
  return static_cast<std::byte*>(data) + offset * size_of(dtype);
}

double Array::get(const Index& index) const {
  if (dtype == DType::int8) return read<std::int8_t>(at(index));
  if (size_of(dtype) == 1) return read<std::uint8_t>(at(index));
  return is_index(dtype) ? static_cast<double>(read_index(at(index), dtype)) : read_float(at(index), dtype);
}

void Array::set(const Index& index, double value) const {
  if (dtype == DType::boolean) return write(at(index), value != 0);
  if (size_of(dtype) == 1) return write(at(index), static_cast<std::uint8_t>(static_cast<int>(value)));
  if (dtype == DType::int32) return write(at(index), static_cast<int32_t>(value));
  if (dtype == DType::int64) return write(at(index), static_cast<int64_t>(value));
  write_float(at(index), dtype, value);
}

void Array::for_each(const std::function<void(const Index&)>& visit) const {
  Index end{1, 1, 1, 1};
  std::copy_n(shape.begin(), rank, end.begin());
  for (int64_t a = 0; a < end[0]; ++a) {
    for (int64_t b = 0; b < end[1]; ++b) {
      for (int64_t c = 0; c < end[2]; ++c) {
        for (int64_t d = 0; d < end[3]; ++d) visit({a, b, c, d});
      }
    }
  }
}

Array Array::filled(const std::function<double(const Index&)>& value) const {
  for_each([&](const Index& index) { set(index, value(index)); });
  return *this;
}

Array Array::filled(double value) const {
  return filled([=](const Index&) { return value; });
}

Array Array::slice(int axis, Range range) const {
  Index first{};
  first[axis] = range.begin;
  Array part = *this;
  part.data = at(first);
  part.shape[axis] = range.size();
  return part;
}

std::vector<double> Array::values() const {
  std::vector<double> list;
  for_each([&](const Index& index) { list.push_back(get(index)); });
  return list;
}

bool Array::untouched() const { return all_poison(memory_.bytes); }

bool Array::gaps_untouched() const {
  std::vector<std::byte> copy(memory_.bytes.begin(), memory_.bytes.end());
  for_each([&](const Index& index) { std::fill_n(&copy[at(index) - memory_.bytes.data()], size_of(dtype), kPoison); });
  return all_poison(copy);
}

Array array_of(DType type, const std::vector<int64_t>& extents, const std::vector<double>& values) {
  std::size_t next = 0;
  return Array(type, extents).filled([&](const Index&) { return values.at(next++); });
}

Array normal_array(DType type, const std::vector<int64_t>& extents, std::uint64_t seed) {
  return Array(type, extents).filled([=](const Index& i) { return normal(hash(seed, i[0], i[1], i[2], i[3])); });
}

Array integers(const std::vector<int64_t>& values) {
  return array_of(DType::int32, {std::ssize(values)}, {values.begin(), values.end()});
}

}  // namespace fourstroke::test
