#include "ascend/model/api/cube.h"

#include <cstring>

#include "ascend/model/recorder.h"
#include "core/numbers.h"

namespace fourstroke::ascend::model {
namespace {

constexpr uint64_t kSide = kFractal;
constexpr uint64_t kArea = kSide * kSide;
constexpr uint64_t kFractalBytes = 2 * kArea;

uint64_t fractals(uint64_t length) { return (length + kSide - 1) / kSide; }

void move_fractal(uint16_t* target, const uint16_t* source, bool transpose) {
  for (uint64_t i = 0; i < kArea; ++i) target[i] = source[transpose ? i % kSide * kSide + i / kSide : i];
}

Memory operand_buffer(const Address& target) {
  return target.storage->memory == Memory::l0b ? Memory::l0b : Memory::l0a;
}

/// Row-major floats from fractals, where at(row, column) finds an element.
template <class Locate>
std::vector<float> widen(const uint16_t* data, Format format, uint64_t rows, uint64_t columns, Locate at) {
  std::vector<float> matrix(rows * columns);
  for (uint64_t row = 0; row < rows; ++row) {
    for (uint64_t column = 0; column < columns; ++column) {
      matrix[row * columns + column] = format.widen(data[at(row, column)]);
    }
  }
  return matrix;
}

/// L0A is NZ or ZZ, L0B is ZN, and L0C is NZ.
void product(float* c, const uint16_t* a, const uint16_t* b, const AscendC::MmadParams& params, Format format,
             bool left_is_nz) {
  const uint64_t m = fractals(params.m) * kSide;
  const uint64_t n = fractals(params.n) * kSide;
  const uint64_t k = params.k;
  const std::vector<float> left = widen(a, format, m, k, [&](uint64_t row, uint64_t inner) {
    const uint64_t fractal =
        left_is_nz ? inner / kSide * fractals(m) + row / kSide : row / kSide * fractals(k) + inner / kSide;
    return fractal * kArea + row % kSide * kSide + inner % kSide;
  });
  const std::vector<float> right = widen(b, format, k, n, [&](uint64_t inner, uint64_t column) {
    return (inner / kSide * n + column) * kSide + inner % kSide;
  });
  for (uint64_t strip = 0; strip < n; strip += kSide) {
    for (uint64_t row = 0; row < m; ++row, c += kSide) {
      std::array<float, kSide> sums{};
      if (!params.cmatrixInitVal) std::copy_n(c, kSide, sums.begin());
      const float* factors = &left[row * k];
      const float* terms = &right[strip];
      for (uint64_t inner = 0; inner < k; ++inner, terms += n) {
        for (uint64_t lane = 0; lane < kSide; ++lane) sums[lane] += factors[inner] * terms[lane];
      }
      std::copy(sums.begin(), sums.end(), c);
    }
  }
}

const float* read_result(Call& call, const Address& source, const FixpipeShape& shape) {
  const Extent strips{shape.mSize * kSide * 4, fractals(shape.nSize), shape.srcStride * kSide * 4};
  const auto* first = call.operand<float>(Use::read, Memory::l0c, source, strips);
  call.require_between("nSize", shape.nSize, 1, 4095);
  call.require(shape.nSize % kSide == 0, HazardKind::misaligned, "has nSize = ", shape.nSize, ", not a multiple of 16");
  return first;
}

Extent result_rows(const FixpipeShape& shape, uint64_t rows) {
  return {uint64_t{4} * shape.nSize, rows, uint64_t{4} * shape.dstStride};
}

void nz_to_rows(uint8_t* target, const float* source, const FixpipeShape& shape, uint64_t rows) {
  for (uint64_t row = 0; row < rows; ++row) {
    for (uint64_t column = 0; column < shape.nSize; column += kSide) {
      std::memcpy(target + 4 * (row * shape.dstStride + column), source + column * shape.srcStride + row * kSide,
                  4 * kSide);
    }
  }
}

}  // namespace

Format format_of(half /*type*/) { return {float16_to_float, float_to_float16}; }
Format format_of(bfloat16_t /*type*/) { return {bfloat16_to_float, float_to_bfloat16}; }

void load_line(const Address& target, const Address& source, const AscendC::LoadData2DParams& params, Site site) {
  Call call("LoadData", Pipe::mte1, site);
  const uint64_t count = params.repeatTimes;
  const auto* in =
      call.operand<uint16_t>(Use::read, Memory::l1, source, {kFractalBytes, count, params.srcStride * kFractalBytes});
  auto* out = call.operand<uint16_t>(Use::write, operand_buffer(target), target, {count * kFractalBytes});
  call.issue([=] {
    for (uint64_t i = 0; i < count; ++i)
      move_fractal(out + i * kArea, in + i * params.srcStride * kArea, params.ifTranspose);
  });
}

void load_matrix(const Address& target, const Address& source, const AscendC::LoadData2DParamsV2& params, Site site) {
  Call call("LoadData", Pipe::mte1, site);
  const uint64_t down = params.mStep;
  const uint64_t across = params.kStep;
  const auto source_stride = static_cast<uint64_t>(params.srcStride);
  const bool transpose = params.ifTranspose;
  const auto* in = call.operand<uint16_t>(Use::read, Memory::l1, source,
                                          {down * kFractalBytes, across, source_stride * kFractalBytes});
  const Extent written{(transpose ? across : down) * kFractalBytes, transpose ? down : across,
                       params.dstStride * kFractalBytes};
  auto* out = call.operand<uint16_t>(Use::write, operand_buffer(target), target, written);
  call.require_direct_paths("LoadData2DParamsV2");
  call.require_between("mStep", down, 1, 255);
  call.require_between("kStep", across, 1, 255);
  call.issue([=] {
    for (uint64_t j = 0; j < across; ++j) {
      for (uint64_t i = 0; i < down; ++i) {
        const uint64_t place = transpose ? i * params.dstStride + j : j * params.dstStride + i;
        move_fractal(out + place * kArea, in + (j * source_stride + i) * kArea, transpose);
      }
    }
  });
}

void multiply(const Address& result, const Address& left, const Address& right, const AscendC::MmadParams& params,
              Format format, Site site) {
  Call call("Mmad", Pipe::matrix, site);
  const uint64_t m = fractals(params.m);
  const uint64_t n = fractals(params.n);
  const uint64_t k = fractals(params.k);
  const auto* a = call.operand<uint16_t>(Use::read, Memory::l0a, left, {m * k * kFractalBytes});
  const auto* b = call.operand<uint16_t>(Use::read, Memory::l0b, right, {k * n * kFractalBytes});
  if (!params.cmatrixInitVal) call.operand(Use::read, Memory::l0c, result, {m * n * kArea * 4});
  auto* c = call.operand<float>(Use::write, Memory::l0c, result, {m * n * kArea * 4});
  call.require(result.offset % 1024 == 0, HazardKind::misaligned, "needs its result at a multiple of 1024 bytes");
  call.require_between("m", params.m, 2, 4095);  // One row would be read in another layout.
  call.require_between("n", params.n, 1, 4095);
  call.require_between("k", params.k, 1, 4095);
  call.takes(static_cast<double>(m * n * k));
  call.instruction().completes_in_order = (params.m / kSide) * (params.n / kSide) >= 10;
  call.issue(
      [=, left_is_nz = call.chip().generation == Generation::a5] { product(c, a, b, params, format, left_is_nz); });
}

void move_to_gm(const Address& target, const Address& source, const FixpipeShape& shape, bool relu, Site site) {
  Call call("Fixpipe", Pipe::fix, site);
  const float* in = read_result(call, source, shape);
  uint8_t* out = call.operand(Use::write, Memory::gm, target, result_rows(shape, shape.mSize));
  call.require(!relu, HazardKind::unsupported, "is modelled without reluEn only");
  call.issue([=] { nz_to_rows(out, in, shape, shape.mSize); });
}

void move_to_ub(const Address& target, const Address& source, const FixpipeShape& shape, uint8_t dual, bool is_to_ub,
                Site site) {
  Call call("Fixpipe", Pipe::fix, site);
  const float* in = read_result(call, source, shape);
  const uint64_t rows = shape.mSize / 2;
  const Address second{&Recorder::current().device.local(Memory::ub, 2), target.offset, target.limit};
  uint8_t* upper = call.operand(Use::write, Memory::ub, target, result_rows(shape, rows));
  uint8_t* lower = call.operand(Use::by_product, Memory::ub, second, result_rows(shape, rows));
  call.require_direct_paths("the path from L0C to UB");
  call.require(is_to_ub, HazardKind::bad_parameter, "lacks isToUB, and would take this address for one in GM");
  call.require(dual == 1, HazardKind::unsupported, "is modelled for dualDstCtl = 1 only");
  call.require(shape.mSize % 2 == 0, HazardKind::bad_parameter, "cannot halve mSize = ", shape.mSize);
  call.require(shape.dstStride % kBlockFloats == 0, HazardKind::misaligned, "has rows that do not start on a block");
  call.issue([=] {
    nz_to_rows(upper, in, shape, rows);
    nz_to_rows(lower, in + rows * kSide, shape, rows);
  });
}

}  // namespace fourstroke::ascend::model
