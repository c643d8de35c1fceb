#include "ascend/model/api/vector.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "ascend/model/vector_call.h"

namespace fourstroke::ascend::model {
namespace {

using enum Type;

/// A source's values, repeat by repeat.
struct Reader {
  Reader(VectorCall& call, const Source& source) : is_tensor(source.is_tensor), scalar(source.scalar) {
    if (is_tensor) operand = call.declare(Use::read, source.tensor);
  }

  void load(const Walk& walk, uint64_t repeat, Values& values) const {
    if (is_tensor) return operand.load(walk, repeat, values);
    if (repeat == 0) values.fill(scalar);
  }

  bool is_tensor;
  double scalar;
  Operand operand;
};

void require_type_for(VectorCall& call, Operation operation, Type type) {
  using enum Operation;
  if (operation == copy)
    return call.require_type(type, {int16, uint16, int32, uint32, float16, bfloat16, float32}, {int8, uint8});
  if (operation == shift_left || operation == shift_right)
    return call.require_type(type, {int16, uint16, int32, uint32}, {int8, uint8});
  if (operation == bit_and || operation == bit_or || operation == bit_not)
    return call.require_type(type, {int16, uint16}, {int32, uint32});
  if (operation <= min && operation != divide)
    return call.require_type(type, {int16, int32, float16, float32}, {uint16, uint32, bfloat16});
  if (operation == relu) return call.require_type(type, {int32, float16, float32});
  if (operation == divide || operation == abs) return call.require_type(type, {float16, float32}, {int16, int32});
  call.require_type(type, {float16, float32});
}

/// Integers wrap around. Max and Min pass a NaN on.
void apply(Operation operation, bool integers, const Values& first, const Values& second, Values& out, uint32_t lanes) {
  const auto each = [&](auto function) {
    for (uint32_t lane = 0; lane < lanes; ++lane) out[lane] = function(first[lane], second[lane], out[lane]);
  };
  const auto on_bits = [&](auto function) {
    each([&](double a, double b, double) { return static_cast<double>(function(std::llrint(a), std::llrint(b))); });
  };
  // clang-format off
  switch (operation) {
    case Operation::add: return each([](double a, double b, double) { return a + b; });
    case Operation::subtract: return each([](double a, double b, double) { return a - b; });
    case Operation::multiply:
      if (integers) return on_bits([](uint64_t a, uint64_t b) { return static_cast<uint32_t>(a * b); });
      return each([](double a, double b, double) { return a * b; });
    case Operation::divide: return each([](double a, double b, double) { return a / b; });
    case Operation::max: return each([](double a, double b, double) { return a > b || std::isnan(a) ? a : b; });
    case Operation::min: return each([](double a, double b, double) { return a < b || std::isnan(a) ? a : b; });
    case Operation::bit_and: return on_bits(std::bit_and<>());
    case Operation::bit_or: return on_bits(std::bit_or<>());
    case Operation::shift_left: return on_bits([](uint64_t a, uint64_t b) { return static_cast<uint32_t>(a << (b & 63)); });
    case Operation::shift_right: return on_bits([](int64_t a, int64_t b) { return a >> (b & 63); });
    case Operation::leaky_relu: return each([](double a, double b, double) { return a < 0 ? a * b : a; });
    case Operation::add_relu: return each([](double a, double b, double) { return a + b < 0 ? 0 : a + b; });
    case Operation::subtract_relu: return each([](double a, double b, double) { return a < b ? 0 : a - b; });
    case Operation::exp: return each([](double a, double, double) { return std::exp(static_cast<float>(a)); });
    case Operation::ln: return each([](double a, double, double) { return std::log(a); });
    case Operation::abs: return each([](double a, double, double) { return std::abs(a); });
    case Operation::sqrt: return each([](double a, double, double) { return std::sqrt(a); });
    case Operation::rsqrt: return each([](double a, double, double) { return 1 / std::sqrt(a); });
    case Operation::reciprocal: return each([](double a, double, double) { return 1 / a; });
    case Operation::relu: return each([](double a, double, double) { return a < 0 ? 0 : a; });
    case Operation::bit_not: return each([](double a, double, double) { return -1 - a; });
    case Operation::copy: return each([](double a, double, double) { return a; });
    case Operation::scale_and_add: return each([](double a, double b, double c) { return a * c + b; });
    case Operation::add_product: return each([](double a, double b, double c) { return a * b + c; });
  }
  // clang-format on
}

bool is_integer(Type type) { return type != e4m3 && type != float16 && type != bfloat16 && type != float32; }

double largest_of(Type type) {
  return std::array{127.0, 255.0, 448.0, 32767.0, 65535.0, 65504.0, 0x1.FEp127, 2147483647.0, 4294967295.0, HUGE_VAL}
      .at(static_cast<size_t>(type));
}

bool is_offered(Type from, Type to, bool rounds, bool on_950) {
  enum Rounding : uint8_t { never, always, either };
  struct Conversion {
    Type from, to;
    Rounding rounding;
    bool on_910b;
  };
  constexpr Conversion kConversions[] = {
      {float32, float16, either, true}, {float32, bfloat16, always, true},  {float32, float32, always, true},
      {float32, int16, always, true},   {float32, int32, always, true},     {float16, float32, never, true},
      {float16, int16, always, true},   {float16, int32, always, true},     {float16, int8, either, true},
      {float16, uint8, either, true},   {bfloat16, float32, never, true},   {bfloat16, int32, always, true},
      {int8, float16, never, true},     {uint8, float16, never, true},      {int16, float16, either, true},
      {int16, float32, never, true},    {int32, float32, either, true},     {int32, int16, never, true},
      {float32, e4m3, always, false},   {float16, bfloat16, always, false}, {bfloat16, float16, always, false},
      {e4m3, float32, never, false},    {int8, int16, never, false},        {int8, int32, never, false},
      {uint8, uint16, never, false},    {uint8, uint32, never, false},      {int16, int32, never, false},
      {int32, uint8, never, false},     {int32, uint16, never, false},      {uint16, uint32, never, false}};
  return std::any_of(std::begin(kConversions), std::end(kConversions), [&](const Conversion& known) {
    return known.from == from && known.to == to && known.rounding != (rounds ? never : always) &&
           (known.on_910b || on_950);
  });
}

double rounded(double value, AscendC::RoundMode mode) {
  using enum AscendC::RoundMode;
  if (mode == CAST_FLOOR) return std::floor(value);
  if (mode == CAST_CEIL) return std::ceil(value);
  if (mode == CAST_TRUNC) return std::trunc(value);
  if (mode == CAST_ODD) return value == std::floor(value) ? value : 2 * std::floor(value / 2) + 1;
  return mode == CAST_ROUND ? std::round(value) : std::nearbyint(value);
}

/// Of `type` that lie around `value`.
double last_place(Type type, double value) {
  const int fraction_bits = type == float32 ? 23 : type == float16 ? 10 : type == bfloat16 ? 7 : 3;
  const int least_exponent = type == float16 ? -14 : type == e4m3 ? -6 : -126;
  return std::ldexp(1, std::clamp(std::ilogb(value), least_exponent, 127) - fraction_bits);
}

/// Packs the elements at these byte offsets.
void move_elements(VectorCall& call, const Strided& target, const Address& source,
                   const std::vector<uint32_t>& offsets) {
  const uint64_t size = bytes_of(target.type);
  std::vector<const uint8_t*> sources(offsets.size());
  for (size_t index = 0; index < offsets.size(); ++index)
    sources[index] = call.operand(Use::read, Memory::ub, source.plus(offsets[index]), {size}, size);
  uint8_t* out = call.operand(Use::write, Memory::ub, target.address, {size * offsets.size()});
  call.issue([=] {
    for (size_t index = 0; index < sources.size(); ++index) std::memmove(out + index * size, sources[index], size);
  });
}

}  // namespace

void elementwise(const char* name, Operation operation, const Lanes& lanes, const Strided& target, const Source& first,
                 const Source& second, Site site) {
  VectorCall call(name, lanes, target.type, site);
  if (call.empty()) return;
  const bool fused = operation >= Operation::scale_and_add;
  const Reader a(call, first), b(call, second);
  if (fused) call.declare(Use::read, target);
  const Operand out = call.declare(first.is_tensor ? Use::write : Use::patch, target);
  require_type_for(call, operation, target.type);
  if (first.is_tensor) call.require_no_partial_overlap(target, first.tensor, false);
  if (second.is_tensor)
    call.require_no_partial_overlap(target, second.tensor,
                                    operation <= Operation::min && operation != Operation::divide);
  const bool is_slow =
      operation == Operation::divide ||
      (operation >= Operation::exp && operation <= Operation::reciprocal && operation != Operation::abs);
  call.takes_passes(fused ? call.chip().costs().fused_passes : is_slow ? call.chip().costs().exp_passes : 1);
  call.issue([=, walk = call.walk()] {
    Values left{}, right{}, result{};
    for (uint64_t repeat = 0; repeat < walk.repeats; ++repeat) {
      a.load(walk, repeat, left);
      b.load(walk, repeat, right);
      if (fused) out.load(walk, repeat, result);
      apply(operation, is_integer(out.type), left, right, result, walk.runs.back().end);
      out.store(walk, repeat, result);
    }
  });
}

void cast(const Lanes& lanes, const Strided& target, const Strided& source, AscendC::RoundMode mode, Site site) {
  const Type from = source.type, to = target.type;
  VectorCall call("Cast", lanes, bytes_of(from) > bytes_of(to) ? from : to, site);
  if (call.empty()) return;
  const Operand in = call.declare(Use::read, source), out = call.declare(Use::write, target);
  call.require_modelled(from != int32 || to != float16, "a scale from SetDeqScale");
  call.require(is_offered(from, to, mode != AscendC::RoundMode::CAST_NONE, call.on_950()) &&
                   (mode != AscendC::RoundMode::CAST_ODD || (from == float32 && to == float16)),
               HazardKind::unsupported, "has types or a rounding that the ", call.chip().name, " lacks");
  call.require_no_partial_overlap(target, source, false);
  call.takes_passes(1);
  const bool clamps = is_integer(to) || (to != float32 && call.core().modes.saturates);
  const double most = largest_of(to);
  const double least = !is_integer(to) ? -most : to == int8 || to == int16 || to == int32 ? -most - 1 : 0;
  call.issue([=, walk = call.walk()] {
    Values values{};
    for (uint64_t repeat = 0; repeat < walk.repeats; ++repeat) {
      in.load(walk, repeat, values);
      for (double& value : std::span(values).first(walk.width)) {
        if (is_integer(to) || from == to) {
          value = rounded(value, mode);
        } else if (mode > AscendC::RoundMode::CAST_RINT && std::isfinite(value)) {
          value = rounded(value / last_place(to, value), mode) * last_place(to, value);
        }
        if (clamps) value = std::isnan(value) ? 0 : std::clamp(value, least, most);
      }
      out.store(walk, repeat, values);
    }
  });
}

void compare(const Lanes& lanes, const Address& bits, const Strided& first, const Source& second, AscendC::CMPMODE mode,
             Site site) {
  using enum AscendC::CMPMODE;
  VectorCall call("Compare", lanes, first.type, site);
  if (call.empty()) return;
  const Walk& all = call.walk();
  const Reader a(call, first), b(call, second);
  const uint64_t count = (all.repeats - 1) * all.width + all.last_width;
  uint8_t* out = call.operand(Use::write, Memory::ub, bits, {(count + 7) / 8});
  if (mode != EQ || first.type != int32)
    call.require_type(first.type, {float16, float32}, {int16, uint16, int32, uint32, bfloat16});
  call.require(call.on_950() || all.last_width == all.width, HazardKind::misaligned,
               "has a count that is no multiple of 256 bytes, and this chip would skip the rest");
  call.require_modelled(all.runs.size() == 1 && all.runs[0].end - all.runs[0].begin == all.width,
                        "a mask that hides lanes");
  call.takes_passes(1);
  call.issue([=, walk = all] {
    Values left{}, right{};
    std::memset(out, 0, (count + 7) / 8);
    for (uint64_t index = 0; index < count; ++index) {
      if (index % walk.width == 0) a.load(walk, index / walk.width, left), b.load(walk, index / walk.width, right);
      const double x = left[index % walk.width], y = right[index % walk.width];
      const bool holds = std::array{x<y, x> y, x == y, x <= y, x >= y, x != y}.at(static_cast<size_t>(mode));
      out[index / 8] |= (holds ? 1 : 0) << index % 8;
    }
  });
}

void select(const Lanes& lanes, const Strided& target, const Address& bits, const Strided& first, const Source& second,
            AscendC::SELMODE mode, Site site) {
  VectorCall call("Select", lanes, target.type, site);
  if (call.empty()) return;
  const Walk& all = call.walk();
  const uint64_t step = mode == AscendC::SELMODE::VSEL_CMPMASK_SPR ? 0 : all.width;
  const uint64_t count = step == 0 && all.repeats > 1 ? all.width : (all.repeats - 1) * step + all.last_width;
  const uint8_t* chosen = call.operand(Use::read, Memory::ub, bits, {(count + 7) / 8});
  const Reader a(call, first), b(call, second);
  const Operand out = call.declare(Use::write, target);
  call.require_type(target.type, {float16, float32}, {int16, uint16, int32, uint32, bfloat16});
  call.require(second.is_tensor == (mode != AscendC::SELMODE::VSEL_TENSOR_SCALAR_MODE), HazardKind::bad_parameter,
               "has a mode that does not fit its second source");
  constexpr uint64_t kScratchBegin = uint64_t{184} * 1024;
  const uint64_t taken = call.core().pipe_state.allocated.at(static_cast<size_t>(Memory::ub));
  call.require(call.on_950() || step == 0 || taken <= kScratchBegin, HazardKind::overflow,
               "needs the last 8 KiB of UB for itself, but the buffers end at byte ", taken);
  call.takes_passes(1);
  call.issue([=, walk = all] {
    Values left{}, right{};
    for (uint64_t repeat = 0; repeat < walk.repeats; ++repeat) {
      a.load(walk, repeat, left);
      b.load(walk, repeat, right);
      for (uint64_t lane = 0, bit = repeat * step; lane < walk.width && bit < count; ++lane, ++bit) {
        if ((chosen[bit / 8] >> bit % 8 & 1) == 0) left[lane] = right[lane];
      }
      out.store(walk, repeat, left);
    }
  });
}

void count_up(const Lanes& lanes, const Strided& target, double start, Site site) {
  VectorCall call("CreateVecIndex", lanes, target.type, site);
  if (call.empty()) return;
  const Operand out = call.declare(Use::write, target);
  call.require_type(target.type, {int16, int32, float16, float32}, {int8});
  call.takes_passes(1);
  call.issue([=, walk = call.walk()] {
    Values values{};
    for (uint64_t repeat = 0; repeat < walk.repeats; ++repeat) {
      std::iota(values.begin(), values.end(), start + static_cast<double>(repeat * walk.width));
      out.store(walk, repeat, values);
    }
  });
}

void broadcast_blocks(const Strided& target, const Address& source, uint32_t repeats, Site site) {
  const uint64_t size = bytes_of(target.type);
  VectorCall call("Brcb", by_mask<true>(kRepeatBytes / size, repeats), target.type, site);
  if (call.empty()) return;
  const uint8_t* in = call.operand(Use::read, Memory::ub, source, {size * 8 * repeats});
  const Operand out = call.declare(Use::write, target);
  call.require_type(target.type, {int16, uint16, int32, uint32, float16, bfloat16, float32});
  call.takes_passes(1, false);
  call.issue([=] {
    for (uint64_t number = 0; number < uint64_t{8} * repeats; ++number) {
      uint8_t* block = out.first + number / 8 * out.repeat_stride + number % 8 * out.block_stride;
      for (uint64_t offset = 0; offset < kBlockBytes; offset += size)
        std::memcpy(block + offset, in + number * size, size);
    }
  });
}

void transpose(const Strided& target, const Address& source, Site site) {
  using Square = std::array<uint16_t, size_t{kFractal} * kFractal>;
  VectorCall call("Transpose", by_count(Square().size()), target.type, site);
  const Square* in = call.operand<Square>(Use::read, Memory::ub, source, {sizeof(Square)});
  auto* out = call.operand<Square>(Use::write, Memory::ub, target.address, {sizeof(Square)});
  call.require_type(target.type, {int16, uint16, float16});
  call.takes_passes(1);
  call.issue([=] {
    const Square old = *in;
    for (size_t i = 0; i < old.size(); ++i) (*out)[i] = old[i % kFractal * kFractal + i / kFractal];
  });
}

/// What it reads depends on the offsets, so it waits until they are there.
void gather(const Strided& target, const Address& source, const Address& offsets, uint32_t count, Site site) {
  VectorCall call("Gather", by_count(count), target.type, site);
  if (call.empty()) return;
  const auto* places = call.operand<uint32_t>(Use::read, Memory::ub, offsets, {uint64_t{4} * count});
  if (!call.valid()) return;
  call.core().await_pipe(Pipe::vector);
  call.takes_passes(kBlockFloats);
  // A run without values has no offsets.
  move_elements(call, target, source,
                places != nullptr ? std::vector(places, places + count) : std::vector<uint32_t>(count));
}

uint64_t gather_by_bits(const Strided& target, const Address& source, const Address* bits, uint8_t pattern,
                        uint32_t count, const AscendC::GatherMaskParams& params, Site site) {
  constexpr std::array<uint8_t, 8> kPatterns{0, 0x55, 0xAA, 0x11, 0x22, 0x44, 0x88, 0xFF};
  VectorCall call("GatherMask", by_count(int64_t{count} * params.repeatTimes), target.type, site);
  if (call.empty()) return 0;
  const Extent rows{(count + 7) / 8, params.repeatTimes, uint64_t{params.src1RepeatStride} * kBlockBytes};
  const uint8_t* chosen = bits != nullptr ? call.operand(Use::read, Memory::ub, *bits, rows) : nullptr;
  if (bits == nullptr) call.require_between("src1Pattern", pattern, 1, 7);
  call.require_type(target.type, {int16, uint16, int32, uint32, float16, bfloat16, float32}, {int8, uint8});
  if (!call.valid()) return 0;
  if (bits != nullptr) call.core().await_pipe(Pipe::vector);
  const auto size = static_cast<uint32_t>(bytes_of(target.type));
  std::vector<uint32_t> offsets;
  for (uint32_t repeat = 0; repeat < params.repeatTimes; ++repeat) {
    for (uint32_t lane = 0; lane < count; ++lane) {
      const uint8_t byte = chosen != nullptr ? chosen[repeat * rows.stride + lane / 8] : kPatterns.at(pattern);
      const uint32_t block = repeat * params.src0RepeatStride + lane * size / kBlockBytes * params.src0BlockStride;
      if ((byte >> lane % 8 & 1) != 0) offsets.push_back(block * kBlockBytes + lane * size % kBlockBytes);
    }
  }
  call.takes_passes(1);
  if (!offsets.empty()) move_elements(call, target, source, offsets);
  return offsets.size();
}

}  // namespace fourstroke::ascend::model
