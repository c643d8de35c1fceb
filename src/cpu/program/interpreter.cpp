#include "cpu/program/interpreter.h"

#include <bit>
#include <utility>

#include "core/error.h"
#include "core/memory.h"

namespace fourstroke::cpu {
namespace {

constexpr int64_t kChunkPairs = 512;
/// One more cache line, so that the same element of different slots falls into different sets.
constexpr int64_t kSlotFloats = kChunkPairs + 16;

/// A read is a fault if it lies outside the tensor, or if its integer has no room in 32 bits.
template <class Stored, class Convert>
bool read_each(const Tensor& table, const OperationArguments& arguments, const Convert& convert) {
  const auto [offsets, b, c, out, count, immediate, faults] = arguments;
  const auto* data = static_cast<const std::byte*>(table.data);
  const auto size = static_cast<std::uint64_t>(table.shape[0]);
  bool any = false;
  for (int64_t n = 0; n < count; ++n) {
    const int64_t offset = read<int32_t>(offsets.at(n));
    bool fault = static_cast<std::uint64_t>(offset) >= size;
    const Stored stored = fault ? Stored{} : read<Stored>(data + offset * sizeof(Stored));
    if constexpr (std::is_same_v<Stored, int64_t>) fault |= stored != static_cast<int32_t>(stored);
    write(out + n, convert(stored));
    if (!fault) [[likely]]
      continue;
    if (!std::exchange(any, true)) std::fill_n(faults, count, 0.0F);
    write(faults + n, int32_t{-1});
  }
  return any;
}

bool read_captured(const Operations& operations, const Tensor& table, const OperationArguments& arguments) {
  const Gather gather = size_of(table.dtype) == 4        ? operations.gather_words
                        : table.dtype == DType::bfloat16 ? operations.gather_bfloat16
                                                         : nullptr;
  const auto size = static_cast<int32_t>(std::min(table.shape[0], kMaxLength));
  if (gather != nullptr && gather(arguments, static_cast<const std::byte*>(table.data), size)) return false;
  const auto to_int = [](auto value) { return static_cast<int32_t>(value); };
  switch (table.dtype) {
    case DType::float16:
      return read_each<std::uint16_t>(table, arguments, [](std::uint16_t bits) { return float16_to_float(bits); });
    case DType::bfloat16:
      return read_each<std::uint16_t>(table, arguments, [](std::uint16_t bits) { return bfloat16_to_float(bits); });
    case DType::float64:
      return read_each<double>(table, arguments, [](double value) { return static_cast<float>(value); });
    case DType::int64:
      return read_each<int64_t>(table, arguments, to_int);
    case DType::int8:
      return read_each<std::int8_t>(table, arguments, to_int);
    case DType::boolean:
    case DType::uint8:
      return read_each<std::uint8_t>(table, arguments, to_int);
    default:  // int32, or the bits of a float32.
      return read_each<int32_t>(table, arguments, to_int);
  }
}

}  // namespace

Interpreter::Interpreter(const char* owner, const Program::Code& code, std::span<const Captured> captured)
    : owner_(owner),
      code_(code),
      captured_(captured),
      memory_(allocate((code.slots + 1) * kSlotFloats * 4)),
      values_(code.steps.size()) {}

/// The one after the program's own slots takes the faults.
float* Interpreter::slot(int32_t number) const {
  return reinterpret_cast<float*>(memory_.get()) + number * kSlotFloats;
}

void Interpreter::run(const TileJob& job) {
  const ScoreTile& tile = job.tile;
  if (tile.heads.size() > ScoreTile::kMaxRows || tile.keys.size() > ScoreTile::kMaxKeys) fail("a tile is too large");
  if (tile.heads.empty() || tile.keys.empty()) return;
  job_ = &job;
  rows_inner_ = tile.key_stride != 1;
  inner_ = rows_inner_ ? std::ssize(tile.heads) : std::ssize(tile.keys);
  width_ = std::max<int64_t>(std::bit_ceil(static_cast<std::uint32_t>(inner_)), code_.operations->lanes);
  outer_stride_ = rows_inner_ ? tile.key_stride : tile.row_stride;
  gapless_ = inner_ == width_ && outer_stride_ == width_;
  const Range all{0, rows_inner_ ? std::ssize(tile.keys) : std::ssize(tile.heads)};

  for (std::size_t n = 0; n < code_.steps.size(); ++n) {
    if (code_.steps[n].varies != by_pair) run_step(n, all);
  }
  for (Range next{0, kChunkPairs / width_}; next.begin < all.end; next = next.shifted(next.size())) {
    const Range chunk = intersect(next, all);
    for (std::size_t n = 0; n < code_.steps.size(); ++n) {
      if (code_.steps[n].varies == by_pair) run_step(n, chunk);
    }
    store_pairs(values_.back(), chunk);
  }
}

void Interpreter::run_step(std::size_t number, Range outer) {
  const Step& step = code_.steps[number];
  const ScoreTile& tile = job_->tile;
  const bool repeats = step.varies != by_pair && !is_outer(step.varies);
  // A value has an element for each pair, for each place on the inner axis, or for each on the outer one. The lanes are
  // a power of two, so the mask rounds up to whole vectors without a division.
  const int64_t lanes = code_.operations->lanes;
  const int64_t count = step.varies == by_pair ? outer.size() * width_
                        : repeats              ? width_
                                               : (outer.size() + lanes - 1) & -lanes;
  // The last step writes straight into the tile where it can, which leaves store_pairs() nothing to copy.
  const bool in_place = gapless_ && step.varies == by_pair && number + 1 == code_.steps.size();
  float* out = in_place ? job_->results + outer.begin * width_ : slot(step.slot);
  OperationArguments arguments{
      values_[step.operands[0]], values_[step.operands[1]], values_[step.operands[2]], out, count, step.immediate,
      slot(code_.slots)};
  Words& value = values_[number] = {out, repeats ? width_ - 1 : -1};
  const auto sequence = static_cast<int32_t>(tile.sequence);
  switch (step.kind) {
    case Step::Kind::operation:
      if (step.run(arguments)) raise_if_matters(step, outer, count);
      return;
    case Step::Kind::read:
      if (read_captured(*code_.operations, captured_[step.immediate].values, arguments)) {
        raise_if_matters(step, outer, count);
      }
      return;
    case Step::Kind::constant:
      return load_numbers({&step.immediate, 1}, count, out);
    case Step::Kind::sequence:
      return load_numbers({&sequence, 1}, count, out);
    case Step::Kind::head:
      return load_numbers(tile.heads, count, out);
    case Step::Kind::query:
      return load_numbers(tile.queries, count, out);
    case Step::Kind::key:
      return load_numbers(tile.keys, count, out);
    case Step::Kind::score:
    case Step::Kind::gradient:
      value.data = load_pairs(step.kind == Step::Kind::score ? job_->scores : job_->gradients, outer, out);
      return;
    case Step::Kind::accumulate:
      if (job_->table_gradients.empty()) return;
      return job_->table_gradients[step.immediate].add(code_.operations->scatter, tile.worker, arguments.a, arguments.b,
                                                       count);
    case Step::Kind::spread:
      if (!is_outer(code_.steps[step.operands[0]].varies)) {
        value = arguments.a;  // It repeats already.
        return;
      }
      arguments.a.data += outer.begin;
      arguments.immediate = static_cast<int32_t>(width_);
      code_.operations->spread(arguments);
  }
}

/// The padding repeats the last number, so it reads nothing that a real pair does not.
void Interpreter::load_numbers(std::span<const int32_t> numbers, int64_t count, float* to) const {
  std::memcpy(to, numbers.data(), numbers.size_bytes());
  const int32_t last = numbers.back();
  for (int64_t n = std::ssize(numbers); n < count; ++n) write(to + n, last);
}

/// Returns where they lie, which is in the tile itself if that has no gaps.
const float* Interpreter::load_pairs(const float* from, Range outer, float* to) const {
  if (from != nullptr && gapless_) return from + outer.begin * width_;
  if (from == nullptr || inner_ < width_) std::fill_n(to, outer.size() * width_, 0.0F);
  for (int64_t n = 0; from != nullptr && n < outer.size(); ++n) {
    std::copy_n(from + (outer.begin + n) * outer_stride_, inner_, to + n * width_);
  }
  return to;
}

void Interpreter::store_pairs(Words from, Range outer) const {
  float* to = job_->results + outer.begin * outer_stride_;
  if (from.data == to) return;
  for (int64_t n = 0; n < outer.size(); ++n) std::copy_n(from.at(n * width_), inner_, to + n * outer_stride_);
}

void Interpreter::raise_if_matters(const Step& step, Range outer, int64_t count) const {
  for (int64_t n = 0; n < count; ++n) {
    if (read<int32_t>(slot(code_.slots) + n) >= 0) continue;
    // The pairs that element n stands for. Padding stands for none.
    Range inners{0, inner_};
    Range outers = outer;
    const auto narrow = [](Range& range, int64_t place) { range = intersect(range, {place, place + 1}); };
    if (step.varies == by_pair) {
      narrow(outers, outer.begin + n / width_);
      narrow(inners, n % width_);
    } else if (is_outer(step.varies)) {
      narrow(outers, n);
    } else if (step.varies != by_nothing) {
      narrow(inners, n);
    }
    for (int64_t pair = 0; pair < inners.size() * outers.size(); ++pair) {
      int64_t row = outers.begin + pair / inners.size();
      int64_t key = inners.begin + pair % inners.size();
      if (rows_inner_) std::swap(row, key);
      if (!job_->matters(row, key)) continue;
      const ScoreTile& tile = job_->tile;
      const std::string place = concat(" at sequence ", tile.sequence, ", head ", tile.heads[row], ", query ",
                                       tile.queries[row], " and key ", tile.keys[key]);
      const auto operand = read<int32_t>(values_[step.operands[0]].at(n));
      if (step.name == "index") {
        fail(owner_, " has index ", operand, place, ", which is out of range for an axis of size ", step.immediate);
      }
      const char* why = step.kind == Step::Kind::read ? " reads outside a tensor, or an integer of more than 32 bits,"
                        : step.name == "int_divide"   ? " divides an integer by zero, or overflows 32 bits,"
                                                      : " has an integer that overflows 32 bits";
      fail(owner_, why, place);
    }
  }
}

}  // namespace fourstroke::cpu
