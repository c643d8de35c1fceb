#include "ascend/model/api/cube.h"

#include <cstring>

#include "ascend/model/api/arch3510.h"
#include "ascend/model/call.h"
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

Memory operand_buffer(const Address& target) { return memory_of(target) == Memory::l0b ? Memory::l0b : Memory::l0a; }

/// The MX scales of an operand in L0 lie in a buffer of their own, at a sixteenth of its address.
Address scales_of(const Address& operand) {
  Storage& storage = Core::current().group.mx_scales(operand_buffer(operand));
  return {&storage, operand.offset / 16, storage.size};
}

/// One side of a product in L0: `outer` rows or columns of the result by `depth`, in fractals of 16 by one block.
struct Side {
  const uint8_t* data;
  const uint8_t* scales;
  uint64_t outer;
  bool by_strips;          ///< NZ or ZN; otherwise ZZ.
  bool is_vector = false;  ///< For m = 1, the one row lies in L0A without gaps.

  /// Row-major.
  [[nodiscard]] std::vector<float> values(Type type, uint64_t depth) const {
    const uint64_t strip = kBlockBytes / bytes_of(type);
    const uint64_t strips = (depth + strip - 1) / strip;
    std::vector<float> matrix(outer * depth);
    for (uint64_t row = 0; row < (is_vector ? 1 : outer); ++row) {
      for (uint64_t index = 0; index < strips; ++index) {
        const uint64_t fractal = by_strips ? index * fractals(outer) + row / kSide : row / kSide * strips + index;
        float* target = &matrix[row * depth + index * strip];
        std::array<double, kBlockBytes> exact{};
        const uint64_t block = is_vector ? index : fractal * kSide + row % kSide;
        widen(type, data + block * kBlockBytes, exact.data(), strip);
        std::copy_n(exact.begin(), std::min(strip, depth - index * strip), target);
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
void product(Sum* c, const Side& a, const Side& b, const Sum* bias, const AscendC::MmadParams& params, Type type) {
  const uint64_t k = params.k;
  const std::vector<float> left = a.values(type, k);
  const std::vector<float> right = b.values(type, k);
  std::vector<Sum> terms(k * kSide);
  for (uint64_t strip = 0; strip < b.outer; strip += kSide) {
    for (uint64_t i = 0; i < terms.size(); ++i) terms[i] = static_cast<Sum>(right[(strip + i % kSide) * k + i / kSide]);
    for (uint64_t row = 0; row < a.outer; ++row, c += kSide) {
      std::array<Sum, kSide> sums{};
      if (!params.cmatrixInitVal || params.isBias) std::copy_n(bias != nullptr ? bias + strip : c, kSide, sums.begin());
      for (uint64_t inner = 0; inner < k; ++inner) {
        const auto factor = static_cast<Sum>(left[row * k + inner]);
        for (uint64_t lane = 0; lane < kSide; ++lane) sums[lane] += factor * terms[inner * kSide + lane];
      }
      std::copy(sums.begin(), sums.end(), c);
    }
  }
}

/// Fixpipe's way from L0C, in the NZ layout, to rows.
struct Outflow {
  Outflow(Call& call, const Address& source, Type from_type, Type to_type, const FixpipeShape& given)
      : from(from_type), to(to_type), shape(given) {
    const Extent strips{shape.mSize * kSide * 4, fractals(shape.nSize), shape.srcStride * kSide * 4};
    first = call.operand(Use::read, Memory::l0c, source, strips);
    const QuantMode_t needed = to == from ? NoQuant : to == Type::float16 ? F322F16 : F322BF16;
    call.require_modelled(to == from || (from == Type::float32 && (to == Type::float16 || to == Type::bfloat16)),
                          "quantization");
    call.require_modelled(shape.unitFlag == 0 && !shape.isChannelSplit, "unitFlag or isChannelSplit");
    call.require(shape.quantPre == needed, HazardKind::bad_parameter, "has a quantPre that does not fit its types");
    call.require_between("nSize", shape.nSize, 1, 4095);
  }

  [[nodiscard]] Extent rows(uint64_t count) const {
    return {bytes_of(to) * shape.nSize, count, bytes_of(to) * shape.dstStride};
  }

  /// `strip_stride` is in bytes, and makes the layout NZ.
  void write(uint8_t* target, uint64_t first_row, uint64_t count, uint64_t strip_stride = 0, bool adds = false) const {
    std::array<double, kSide> values{}, old{};
    for (uint64_t row = 0; row < count; ++row) {
      for (uint64_t column = 0; column < shape.nSize; column += kSide) {
        const uint64_t width = std::min(kSide, shape.nSize - column);
        uint8_t* out = target + (strip_stride != 0 ? column / kSide * strip_stride + bytes_of(to) * row * kSide
                                                   : bytes_of(to) * (row * shape.dstStride + column));
        widen(from, first + 4 * (column * shape.srcStride + (first_row + row) * kSide), values.data(), kSide);
        if (adds) widen(to, out, old.data(), width);
        for (uint64_t lane = 0; lane < width; ++lane) {
          if (shape.reluEn && values[lane] < 0) values[lane] = 0;
          if (adds) values[lane] += old[lane];
        }
        narrow(to, values.data(), out, width);
      }
    }
  }

  Type from, to;
  FixpipeShape shape;
  const uint8_t* first;
};

}  // namespace

void load_line(const Address& target, const Address& source, const AscendC::LoadData2DParams& params, Type type,
               Site site) {
  const bool from_gm = memory_of(source) == Memory::gm, to_l1 = from_gm && memory_of(target) == Memory::l1;
  Call call("LoadData", from_gm ? Pipe::mte2 : Pipe::mte1, site);
  if (params.repeatTimes == 0) return;
  call.require(!from_gm || (!params.ifTranspose && (to_l1 || !call.on_950())), HazardKind::unsupported,
               "cannot transpose from GM, nor on the 950 load L0 from there");
  call.require_modelled(params.addrMode == 0, "addrMode");
  call.require_modelled(!call.on_950() || params.startIndex + params.dstGap == 0,
                        "startIndex or dstGap on the 950, where they mean something else: use LoadData2DParamsV2");
  const Extent read{kFractalBytes, params.repeatTimes, params.srcStride * kFractalBytes,
                    params.startIndex * kFractalBytes};
  const Extent written{kFractalBytes, params.repeatTimes, (params.dstGap + 1) * kFractalBytes};
  const uint8_t* in = call.operand(Use::read, from_gm ? Memory::gm : Memory::l1, source, read);
  uint8_t* out = call.operand(Use::write, to_l1 ? Memory::l1 : operand_buffer(target), target, written);
  call.require(!params.ifTranspose || bytes_of(type) == 2, HazardKind::bad_parameter, "transposes 16-bit types only");
  call.issue([=] {
    for (uint64_t i = 0; i < read.count; ++i) {
      if (params.ifTranspose) {
        transpose_square(out + i * written.stride, in + i * read.stride, 2);
      } else {
        std::memcpy(out + i * written.stride, in + i * read.stride, kFractalBytes);
      }
    }
  });
}

void load_squares(const Address& target, const Address& source, const AscendC::LoadData2dTransposeParams& params,
                  Type type, Site site) {
  Call call("LoadDataWithTranspose", Pipe::mte1, site);
  if (params.repeatTimes == 0) return;
  const uint64_t size = bytes_of(type);
  call.require_modelled(size == 2 || (size == 1 && params.dstFracGap == 0), "32-bit types or dstFracGap");
  const uint64_t square = 2 * kFractalBytes / size;
  const Extent read{square, params.repeatTimes, params.srcStride * square, params.startIndex * square};
  const Extent written{square, params.repeatTimes, (params.dstGap + 1) * kFractalBytes};
  const uint8_t* in = call.operand(Use::read, Memory::l1, source, read);
  uint8_t* out = call.operand(Use::write, call.on_950() ? Memory::l0b : operand_buffer(target), target, written);
  call.issue([=] {
    for (uint64_t i = 0; i < read.count; ++i) transpose_square(out + i * written.stride, in + i * read.stride, size);
  });
}

void load_matrix(const Address& target, const Address& source, const AscendC::LoadData2DParamsV2& params, Type type,
                 const MxScales* scales, Site site) {
  Call call("LoadData", Pipe::mte1, site);
  const uint64_t size = bytes_of(type);
  call.require_modelled(params.srcStride >= 0 && (!params.ifTranspose || size < 4),
                        "a negative stride, or to transpose 32 bits");
  const uint64_t square = 2 * kFractalBytes / size;
  const Extent read{params.mStep * kFractalBytes, params.kStep, params.srcStride * kFractalBytes,
                    (uint64_t{params.kStartPosition} * params.srcStride + params.mStartPosition) * kFractalBytes};
  const Extent written{params.ifTranspose ? read.count * square : read.bytes,
                       params.ifTranspose ? read.bytes / square : read.count, params.dstStride * kFractalBytes};
  const uint8_t* in = call.operand(Use::read, Memory::l1, source, read);
  const uint8_t* scales_in = nullptr;
  uint8_t* scales_out = nullptr;
  const AscendC::LoadData2DMxParams mx = scales != nullptr ? scales->params : AscendC::LoadData2DMxParams();
  const uint64_t line = uint64_t{mx.yStep} * kBlockBytes;
  if (scales != nullptr) {
    const uint64_t skipped = (uint64_t{mx.xStartPosition} * mx.srcStride + mx.yStartPosition) * kBlockBytes;
    scales_in = call.operand(Use::read, Memory::l1, scales->source,
                             {line, mx.xStep, uint64_t{mx.srcStride} * kBlockBytes, skipped});
    scales_out =
        call.operand(Use::write, Memory::l1, scales_of(target), {line, mx.xStep, uint64_t{mx.dstStride} * kBlockBytes});
  }
  uint8_t* out = call.operand(Use::write, operand_buffer(target), target, written);
  call.require_950("LoadData2DParamsV2");
  call.require_between("mStep", params.mStep, 1, 255);
  call.require_between("kStep", params.kStep, 1, 255);
  call.require(!params.ifTranspose || read.bytes % square == 0, HazardKind::bad_parameter,
               "needs an even mStep to transpose bytes");
  const double rate =
      operand_buffer(target) == Memory::l0a ? kL0aBytesPerCycle : call.chip().costs().l0b_bytes_per_cycle;
  call.takes(static_cast<double>(read.bytes * read.count) / rate +
             static_cast<double>(line * mx.xStep) / kMxScaleBytesPerCycle);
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

void multiply(const Address& result, Type sums, const Address& left, const Address& right, const Address* bias,
              const AscendC::MmadParams& params, Type type, Site site) {
  const bool mx = type == Type::e4m3;
  Call call(mx ? "MmadMx" : "Mmad", Pipe::matrix, site);
  if (params.m == 0 || params.n == 0 || params.k == 0) return;
  call.require_modelled(params.unitFlag == 0, "unitFlag");
  const bool floats = mx || type == Type::float16 || type == Type::bfloat16 || type == Type::float32;
  call.require(floats ? sums == Type::float32 : type == Type::int8 && sums == Type::int32, HazardKind::unsupported,
               "takes floats into float, or int8 into int32");
  const bool adds = !params.cmatrixInitVal || params.isBias;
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
  if (mx) call.require_950("MX products");
  call.require(!mx || params.k % kMxPair == 0, HazardKind::bad_parameter, "has k = ", params.k,
               ", not a multiple of 64");
  const bool is_gemv = params.m == 1 && !(params.disableGemv && call.on_950());
  call.require_modelled(!is_gemv || !mx, "m = 1");
  const Side a = is_gemv
                     ? Side{call.operand(Use::read, Memory::l0a, left, {k * kBlockBytes}), nullptr, kSide, false, true}
                     : operand(Memory::l0a, left, m, call.on_950());
  const Side b = operand(Memory::l0b, right, n, true);
  const uint8_t* start = nullptr;
  if (adds && (bias != nullptr || params.cmatrixSource)) {
    Storage& table = call.core().group.bias_table();
    call.require_modelled(bias == nullptr || bias->storage == &table, "a bias that is not in C2");
    start =
        call.operand(Use::read, Memory::l1, bias != nullptr ? *bias : Address{&table, 0, table.size}, {n * kSide * 4});
  } else if (adds) {
    call.operand(Use::read, Memory::l0c, result, {m * n * kArea * 4});
  }
  uint8_t* c = call.operand(Use::write, Memory::l0c, result, {m * n * kArea * 4});
  call.require(result.offset % 1024 == 0, HazardKind::misaligned, "needs its result at a multiple of 1024 bytes");
  call.require_between("m", params.m, 1, 4095);
  call.require_between("n", params.n, 1, 4095);
  call.require_between("k", params.k, 1, 4095);
  call.takes(kCubeStartCycles + static_cast<double>(m * n * k * (type == Type::float32 ? 2 : 1)));
  call.instruction().completes_in_order = (params.m / kSide) * (params.n / kSide) >= 10;
  call.issue([=] {
    if (type == Type::int8)
      return product(reinterpret_cast<int32_t*>(c), a, b, reinterpret_cast<const int32_t*>(start), params, type);
    product(reinterpret_cast<float*>(c), a, b, reinterpret_cast<const float*>(start), params, type);
  });
}

void move_out(const Address& target, Type to, const Address& source, Type from, const FixpipeShape& shape,
              const FixpipeTarget& form, Site site) {
  Call call("Fixpipe", Pipe::fix, site);
  const bool is_nz = form.layout == AscendC::CO2Layout::NZ, to_gm = memory_of(target) == Memory::gm;
  const bool adds = to_gm && call.core().modes.atomic_add;
  call.require_modelled(!adds || call.core().modes.atomic_extreme == 0, "SetAtomicMax or SetAtomicMin");
  call.require_modelled(form.matrices == 1, "an ndNum other than 1");
  call.require_modelled(!call.on_950() || !form.is_v220 || (to_gm && !is_nz),
                        "FixpipeParamsV220 on the 950, except for rows in GM");
  const Outflow flow(call, source, from, to, shape);
  const uint64_t strip_stride = !is_nz ? 0 : shape.dstStride * (form.is_v220 ? kBlockBytes : bytes_of(to));
  const Extent strips{shape.mSize * kSide * bytes_of(to), fractals(shape.nSize), strip_stride};
  uint8_t* out = call.operand(adds ? Use::atomic : Use::write, to_gm ? Memory::gm : Memory::l1, target,
                              is_nz ? strips : flow.rows(shape.mSize));
  call.require_between("dstStride", shape.dstStride, 1, UINT32_MAX);
  call.require(!is_nz || shape.nSize % kSide == 0, HazardKind::bad_parameter, "needs a multiple of 16 columns for NZ");
  call.require(to_gm || (is_nz && to != from), HazardKind::unsupported,
               "writes L1 only in NZ, and only while it converts");
  // On the 910B, the form that writes GM has a barrier of its own.
  call.instruction().completes_in_order = to_gm && !call.on_950();
  call.issue([=] { flow.write(out, 0, shape.mSize, strip_stride, adds); });
}

void move_to_ub(const Address& target, Type to, const Address& source, Type from,
                const AscendC::FixpipeParamsArch3510<>& params, bool is_to_ub, Site site) {
  Call call("Fixpipe", Pipe::fix, site);
  call.require_modelled(params.dualDstCtl <= 1 && memory_of(target) != Memory::l1, "dualDstCtl = 2, or a target in L1");
  const bool halves = params.dualDstCtl == 1;
  const Outflow flow(call, source, from, to, params);
  const uint64_t rows = params.mSize / (halves ? 2 : 1);
  const Address in_second{&call.core().group.local(Memory::ub, 2), target.offset, target.limit};
  // A vector core that has only padding rows reads none of them.
  uint8_t* lower = halves ? call.operand(Use::by_product, Memory::ub, in_second, flow.rows(rows)) : nullptr;
  uint8_t* upper =
      call.operand(Use::write, Memory::ub, !halves && params.subBlockId ? in_second : target, flow.rows(rows));
  call.require_950("the path from L0C to UB");
  call.require(call.launch().cores.kind == KernelKind::mixed_1_2, HazardKind::unsupported,
               "reaches UB in a __mix__(1, 2) kernel only");
  call.require(is_to_ub, HazardKind::bad_parameter, "lacks isToUB, and would take this address for one in GM");
  call.require(!halves || params.mSize % 2 == 0, HazardKind::bad_parameter, "cannot halve mSize = ", params.mSize);
  call.require(!halves || (to == from && !params.reluEn), HazardKind::bad_parameter, "cannot convert while it halves");
  call.require(flow.rows(rows).bytes % kBlockBytes == 0 && flow.rows(rows).stride % kBlockBytes == 0,
               HazardKind::misaligned, "has rows that are not whole blocks");
  call.issue([=] {
    flow.write(upper, 0, rows);
    if (halves) flow.write(lower, rows, rows);
  });
}

}  // namespace fourstroke::ascend::model
