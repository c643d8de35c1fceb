#include "ascend/model/api/cube.h"

#include <cstring>

#include "ascend/model/recorder.h"
#include "core/formats.h"

namespace fourstroke::ascend::model {
namespace {

constexpr uint64_t kSide = kFractal;
constexpr uint64_t kArea = kSide * kSide;
constexpr uint64_t kFractalBytes = 2 * kArea;

uint64_t fractals(uint64_t length) { return (length + kSide - 1) / kSide; }

/// Turns a square whose rows are a block each: one fractal of 16-bit numbers, or two of bytes.
void transpose_square(uint8_t* target, const uint8_t* source, uint64_t size) {
  const uint64_t side = kBlockBytes / size;
  for (uint64_t row = 0; row < side; ++row) {
    for (uint64_t column = 0; column < side; ++column) {
      for (uint64_t byte = 0; byte < size; ++byte)
        target[(row * side + column) * size + byte] = source[(column * side + row) * size + byte];
    }
  }
}

/// The MX scales of an operand in L0 lie in a buffer of their own, at a sixteenth of its address.
Address scales_of(const Address& operand) {
  Storage& storage = Recorder::current().device.mx_scales(operand.storage->memory);
  return {&storage, operand.offset / 16, storage.size};
}

Memory operand_buffer(const Address& target) {
  return target.storage->memory == Memory::l0b ? Memory::l0b : Memory::l0a;
}

/// One side of a product in L0: `outer` rows or columns of the result by `depth`, in fractals of 16 by one block.
struct Side {
  const uint8_t* data;
  const uint8_t* scales;
  uint64_t outer;
  bool by_strips;  ///< NZ or ZN; otherwise ZZ.

  /// Row-major.
  [[nodiscard]] std::vector<float> values(Type type, uint64_t depth) const {
    const uint64_t strip = kBlockBytes / bytes_of(type);
    const uint64_t strips = (depth + strip - 1) / strip;
    std::vector<float> matrix(outer * depth);
    for (uint64_t row = 0; row < outer; ++row) {
      for (uint64_t index = 0; index < strips; ++index) {
        const uint64_t fractal = by_strips ? index * fractals(outer) + row / kSide : row / kSide * strips + index;
        float* target = &matrix[row * depth + index * strip];
        widen(type, data + fractal * kFractalBytes + row % kSide * kBlockBytes, target,
              std::min(strip, depth - index * strip));
        if (scales == nullptr) continue;
        const uint8_t code = scales[(row / kSide * strips / 2 + index / 2) * kBlockBytes + row % kSide * 2 + index % 2];
        for (uint64_t lane = 0; lane < strip; ++lane) target[lane] *= e8m0_to_float(code);
      }
    }
    return matrix;
  }
};

/// L0C is NZ.
template <class Sum>
void product(Sum* c, const Side& a, const Side& b, const AscendC::MmadParams& params, Type type) {
  const uint64_t k = params.k;
  const std::vector<float> left = a.values(type, k);
  const std::vector<float> right = b.values(type, k);
  std::vector<Sum> terms(k * kSide);
  for (uint64_t strip = 0; strip < b.outer; strip += kSide) {
    for (uint64_t i = 0; i < terms.size(); ++i) terms[i] = static_cast<Sum>(right[(strip + i % kSide) * k + i / kSide]);
    for (uint64_t row = 0; row < a.outer; ++row, c += kSide) {
      std::array<Sum, kSide> sums{};
      if (!params.cmatrixInitVal) std::copy_n(c, kSide, sums.begin());
      for (uint64_t inner = 0; inner < k; ++inner) {
        const auto factor = static_cast<Sum>(left[row * k + inner]);
        for (uint64_t lane = 0; lane < kSide; ++lane) sums[lane] += factor * terms[inner * kSide + lane];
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

void load_line(const Address& target, const Address& source, const AscendC::LoadData2DParams& params, Type type,
               Site site) {
  Call call("LoadData", Pipe::mte1, site);
  const uint64_t count = params.repeatTimes;
  const uint64_t stride = params.srcStride * kFractalBytes;
  const uint8_t* in = call.operand(Use::read, Memory::l1, source, {kFractalBytes, count, stride});
  uint8_t* out = call.operand(Use::write, operand_buffer(target), target, {count * kFractalBytes});
  call.require(!params.ifTranspose || bytes_of(type) == 2, HazardKind::bad_parameter, "transposes 16-bit types only");
  call.issue([=] {
    for (uint64_t i = 0; i < count; ++i) {
      if (params.ifTranspose) {
        transpose_square(out + i * kFractalBytes, in + i * stride, 2);
      } else {
        std::memcpy(out + i * kFractalBytes, in + i * stride, kFractalBytes);
      }
    }
  });
}

void load_squares(const Address& target, const Address& source, const AscendC::LoadData2dTransposeParams& params,
                  Site site) {
  Call call("LoadDataWithTranspose", Pipe::mte1, site);
  const Extent read{2 * kFractalBytes, params.repeatTimes, params.srcStride * (2 * kFractalBytes)};
  const Extent written{2 * kFractalBytes, params.repeatTimes, (params.dstGap + 1) * kFractalBytes};
  const uint8_t* in = call.operand(Use::read, Memory::l1, source, read);
  uint8_t* out = call.operand(Use::write, operand_buffer(target), target, written);
  call.issue([=] {
    for (uint64_t i = 0; i < read.count; ++i) transpose_square(out + i * written.stride, in + i * read.stride, 1);
  });
}

void load_matrix(const Address& target, const Address& source, const AscendC::LoadData2DParamsV2& params, Type type,
                 const std::optional<MxScales>& scales, Site site) {
  Call call("LoadData", Pipe::mte1, site);
  const uint64_t size = bytes_of(type);
  const uint64_t square = 2 * kFractalBytes / size;
  const Extent read{params.mStep * kFractalBytes, params.kStep, params.srcStride * kFractalBytes};
  const Extent written{params.ifTranspose ? read.count * square : read.bytes,
                       params.ifTranspose ? read.bytes / square : read.count, params.dstStride * kFractalBytes};
  const uint8_t* in = call.operand(Use::read, Memory::l1, source, read);
  const uint8_t* scales_in = nullptr;
  uint8_t* scales_out = nullptr;
  const AscendC::LoadData2DMxParams mx = scales ? scales->params : AscendC::LoadData2DMxParams();
  const uint64_t line = uint64_t{mx.yStep} * kBlockBytes;
  if (scales) {
    const uint64_t skipped = (uint64_t{mx.xStartPosition} * mx.srcStride + mx.yStartPosition) * kBlockBytes;
    scales_in = call.operand(Use::read, Memory::l1, scales->source,
                             {line, mx.xStep, uint64_t{mx.srcStride} * kBlockBytes, skipped});
    scales_out =
        call.operand(Use::write, Memory::l1, scales_of(target), {line, mx.xStep, uint64_t{mx.dstStride} * kBlockBytes});
  }
  uint8_t* out = call.operand(Use::write, operand_buffer(target), target, written);
  call.require_direct_paths("LoadData2DParamsV2");
  call.require_between("mStep", params.mStep, 1, 255);
  call.require_between("kStep", params.kStep, 1, 255);
  call.require(!params.ifTranspose || read.bytes % square == 0, HazardKind::bad_parameter,
               "needs an even mStep to transpose bytes");
  call.issue([=] {
    for (uint64_t strip = 0; strip < read.count; ++strip) {
      if (!params.ifTranspose) std::memcpy(out + strip * written.stride, in + strip * read.stride, read.bytes);
      for (uint64_t band = 0; params.ifTranspose && band < written.count; ++band) {
        transpose_square(out + band * written.stride + strip * square, in + strip * read.stride + band * square, size);
      }
    }
    for (uint64_t x = 0; x < mx.xStep; ++x) {
      std::memcpy(scales_out + x * mx.dstStride * kBlockBytes, scales_in + x * mx.srcStride * kBlockBytes, line);
    }
  });
}

void multiply(const Address& result, const Address& left, const Address& right, const AscendC::MmadParams& params,
              Type type, Site site) {
  const bool mx = type == Type::e4m3;
  Call call(mx ? "MmadMx" : "Mmad", Pipe::matrix, site);
  const uint64_t m = fractals(params.m);
  const uint64_t n = fractals(params.n);
  const uint64_t k = (params.k * bytes_of(type) + kBlockBytes - 1) / kBlockBytes;
  const auto operand = [&](Memory memory, const Address& address, uint64_t outer, bool by_strips) {
    const uint8_t* data = call.operand(Use::read, memory, address, {outer * k * kFractalBytes});
    if (!mx) return Side{data, nullptr, outer * kSide, by_strips};
    call.require(address.offset % 1024 == 0, HazardKind::misaligned, "needs its operands at multiples of 1024 bytes");
    return Side{data, call.operand(Use::read, Memory::l1, scales_of(address), {outer * k * kSide}), outer * kSide,
                by_strips};
  };
  if (mx) call.require_direct_paths("MX products");
  call.require(!mx || params.k % kMxPair == 0, HazardKind::bad_parameter, "has k = ", params.k,
               ", not a multiple of 64");
  const Side a = operand(Memory::l0a, left, m, call.chip().generation == Generation::a5);
  const Side b = operand(Memory::l0b, right, n, true);
  if (!params.cmatrixInitVal) call.operand(Use::read, Memory::l0c, result, {m * n * kArea * 4});
  uint8_t* c = call.operand(Use::write, Memory::l0c, result, {m * n * kArea * 4});
  call.require(result.offset % 1024 == 0, HazardKind::misaligned, "needs its result at a multiple of 1024 bytes");
  call.require_between("m", params.m, 2, 4095);  // One row would be read in another layout.
  call.require_between("n", params.n, 1, 4095);
  call.require_between("k", params.k, 1, 4095);
  call.takes({static_cast<double>(m * n * k)});
  call.instruction().completes_in_order = (params.m / kSide) * (params.n / kSide) >= 10;
  call.issue([=] {
    if (type == Type::int8) return product(reinterpret_cast<int32_t*>(c), a, b, params, type);
    product(reinterpret_cast<float*>(c), a, b, params, type);
  });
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
