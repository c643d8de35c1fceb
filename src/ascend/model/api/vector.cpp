#include "ascend/model/api/vector.h"

#include <bit>
#include <cmath>

#include "ascend/model/recorder.h"

namespace fourstroke::ascend::model {
namespace {

using AscendC::Floats;

template <class T = float>
T* array_in_ub(Call& call, Use use, const Address& address, uint64_t count) {
  return call.operand<T>(use, Memory::ub, address, {count * sizeof(T)});
}

/// A result may take a source's place exactly, or lie apart from it.
void require_no_partial_overlap(Call& call, const Address& target, const Address& source, uint64_t bytes) {
  const uint64_t distance = std::max(target.offset, source.offset) - std::min(target.offset, source.offset);
  call.require(distance == 0 || distance >= bytes, HazardKind::bad_parameter, "overlaps its source in part");
}

template <class T, class Operation>
void elementwise(const char* name, const AscendC::LocalTensor<T>& dst, const AscendC::LocalTensor<T>& src0,
                 const AscendC::LocalTensor<T>& src1, uint32_t count, Site site, Operation apply) {
  Call call(name, Pipe::vector, site);
  const T* a = array_in_ub<T>(call, Use::read, address_of(src0), count);
  const T* b = array_in_ub<T>(call, Use::read, address_of(src1), count);
  T* out = array_in_ub<T>(call, Use::write, address_of(dst), count);
  require_no_partial_overlap(call, address_of(dst), address_of(src0), count * sizeof(float));
  require_no_partial_overlap(call, address_of(dst), address_of(src1), count * sizeof(float));
  call.issue([=] { std::transform(a, a + count, b, out, apply); });
}

/// One operand of an instruction that repeats.
struct Repeated {
  float* first;
  uint64_t block_stride, repeat_stride;

  [[nodiscard]] float& at(uint64_t repeat, uint64_t lane) const {
    return first[(repeat * repeat_stride + lane / kBlockFloats * block_stride) * kBlockFloats + lane % kBlockFloats];
  }
};

template <class Operation>
void repeated(const char* name, Floats dst, Floats src0, Floats src1, uint64_t lanes, uint64_t repeats,
              const AscendC::BinaryRepeatParams& params, Site site, Operation apply) {
  Call call(name, Pipe::vector, site);
  const auto operand = [&](Use use, Floats tensor, uint64_t block_stride, uint64_t repeat_stride) {
    const uint64_t distinct = block_stride == 0 ? std::min<uint64_t>(lanes, kBlockFloats) : lanes;
    const Extent extent{distinct * sizeof(float), repeats, repeat_stride * kBlockBytes};
    auto* first = call.operand<float>(use, Memory::ub, address_of(tensor), extent);
    call.require(block_stride <= 1, HazardKind::unsupported, "is modelled for block strides of 0 and 1 only");
    return Repeated{first, block_stride, repeat_stride};
  };
  const Repeated a = operand(Use::read, src0, params.src0BlkStride, params.src0RepStride);
  const Repeated b = operand(Use::read, src1, params.src1BlkStride, params.src1RepStride);
  const Repeated out = operand(Use::write, dst, params.dstBlkStride, params.dstRepStride);
  call.require_between("mask", lanes, 1, kLanes);
  call.issue([=] {
    for (uint64_t repeat = 0; repeat < repeats; ++repeat) {
      for (uint64_t lane = 0; lane < lanes; ++lane)
        out.at(repeat, lane) = apply(a.at(repeat, lane), b.at(repeat, lane));
    }
  });
}

template <class T>
void fill(const Address& target, T value, uint32_t count, Site site) {
  Call call("Duplicate", Pipe::vector, site);
  T* out = array_in_ub<T>(call, Use::write, target, count);
  call.issue([=] { std::fill_n(out, count, value); });
}

void require_matching_tiling(Call& call, const AscendC::SoftMaxTiling& tiling, const AscendC::SoftMaxShapeInfo& shape,
                             bool update, bool basic_block) {
  constexpr HazardKind kKind = HazardKind::softmax_tiling;
  call.require(tiling.basic_block == basic_block, kKind, "and its tiling disagree on isBasicBlock");
  call.require(tiling.update == update, kKind, "and its tiling disagree on isUpdate");
  call.require(tiling.shape.srcM == shape.srcM && tiling.shape.srcK == shape.srcK && tiling.source_bytes == 4 &&
                   tiling.state_bytes == 4,
               kKind, "has the tiling of another shape or type");
  call.require(!basic_block || (shape.srcM % 8 == 0 && shape.srcK % kLanes == 0), kKind,
               "has isBasicBlock, which needs multiples of 8 rows and 64 columns, on ", shape.srcM, " x ", shape.srcK);
  call.require(shape.srcK % kBlockFloats == 0, HazardKind::misaligned, "has rows that do not start on a block");
  call.require(shape.oriSrcM == shape.srcM && shape.oriSrcK == shape.srcK, HazardKind::unsupported,
               "is modelled without padding only");
  const uint32_t needed = softmax_scratch_bytes(call.chip(), shape.srcM, shape.srcK, update);
  call.require(tiling.scratch_bytes >= needed, HazardKind::overflow, "needs ", needed, " bytes of scratch and has ",
               tiling.scratch_bytes);
}

}  // namespace

void cast(const Address& target, Type to, const Address& source, Type from, bool rounds, uint32_t count, Site site) {
  struct Conversion {
    Type from, to;
    bool rounds, on_910b;
  };
  using enum Type;
  constexpr Conversion kConversions[] = {
      {float32, float16, true, true},  {float32, bfloat16, true, true},  {float32, e4m3, true, false},
      {float16, float32, false, true}, {float16, bfloat16, true, false}, {float16, int8, true, true},
      {int8, float16, false, true},    {int32, float32, true, true},     {int32, uint8, false, false}};
  Call call("Cast", Pipe::vector, site);
  const auto* in = array_in_ub<uint8_t>(call, Use::read, source, count * bytes_of(from));
  auto* out = array_in_ub<uint8_t>(call, Use::write, target, count * bytes_of(to));
  const auto offered = [&](const Conversion& known) {
    return known.from == from && known.to == to && known.rounds == rounds &&
           (known.on_910b || call.chip().generation == Generation::a5);
  };
  call.require(std::any_of(std::begin(kConversions), std::end(kConversions), offered), HazardKind::unsupported,
               "has types or a rounding that the ", call.chip().name, " or the model lacks");
  const bool apart =
      target.offset + count * bytes_of(to) <= source.offset || source.offset + count * bytes_of(from) <= target.offset;
  call.require(apart || (target.offset == source.offset && bytes_of(to) == bytes_of(from)), HazardKind::bad_parameter,
               "overlaps its source in part");
  call.issue([=] {
    std::vector<float> values(count);
    widen(from, in, values.data(), count);
    narrow(to, values.data(), out, count);
  });
}

void reduce_to_maxima(const Address& target, uint64_t step, const Address& source, const Extent& rows,
                      int32_t block_stride, Site site) {
  Call call("ReduceRepeat", Pipe::vector, site);
  const auto* in = call.operand<float>(Use::read, Memory::ub, source, rows);
  // Its target need only start on a number.
  const uint64_t skipped = target.offset % kBlockBytes / 4 * 4;
  auto* out = call.operand<float>(Use::write, Memory::ub, {target.storage, target.offset - skipped, target.limit},
                                  {4, rows.count, 4 * step, skipped});
  call.require_between("mask", rows.bytes / 4, 1, kLanes);
  call.require_between("repeatTime", rows.count, 1, 255);
  call.require(block_stride == 1, HazardKind::unsupported, "is modelled for a block stride of 1 only");
  call.takes({kReducePasses});
  call.issue([=] {
    for (uint64_t row = 0; row < rows.count; ++row) {
      const float* first = in + row * rows.stride / 4;
      out[row * step] = *std::max_element(first, first + rows.bytes / 4);
    }
  });
}

void softmax(const SoftmaxOperands& operands, const AscendC::SoftMaxTiling& tiling,
             const AscendC::SoftMaxShapeInfo& shape, bool update, bool basic_block, Site site) {
  Call call("SoftmaxFlashV2", Pipe::vector, site);
  const uint64_t rows = shape.srcM;
  const uint64_t keys = shape.srcK;
  const auto state = [&](Use use, const Address& at) { return array_in_ub(call, use, at, rows * kBlockFloats); };
  const float* scores = array_in_ub(call, Use::read, operands.scores, rows * keys);
  require_matching_tiling(call, tiling, shape, update, basic_block);
  const float* old_max = update ? state(Use::read, operands.old_max) : nullptr;
  const float* old_sum = update ? state(Use::read, operands.old_sum) : nullptr;
  float* rescales = update ? state(Use::write, operands.rescale) : nullptr;
  float* maxima = state(Use::write, operands.max);
  float* sums = state(Use::write, operands.sum);
  float* weights = array_in_ub(call, Use::write, operands.weights, rows * keys);
  array_in_ub<uint8_t>(call, Use::by_product, operands.scratch, tiling.scratch_bytes);
  call.takes({kSoftmaxPasses, kSoftmaxPasses});
  call.issue([=] {
    for (uint64_t row = 0; row < rows; ++row) {
      const uint64_t block = row * kBlockFloats;
      float max = *std::max_element(scores + row * keys, scores + (row + 1) * keys);
      if (update) max = std::max(max, old_max[block]);
      float sum = 0;
      for (uint64_t i = row * keys; i < (row + 1) * keys; ++i) sum += weights[i] = std::exp(scores[i] - max);
      if (update) {
        std::fill_n(rescales + block, kBlockFloats, std::exp(old_max[block] - max));
        sum += rescales[block] * old_sum[block];
      }
      std::fill_n(maxima + block, kBlockFloats, max);
      std::fill_n(sums + block, kBlockFloats, sum);
    }
  });
}

}  // namespace fourstroke::ascend::model

namespace AscendC {

void Add(Floats dst, Floats src0, Floats src1, int32_t count, Site site) {
  model::elementwise("Add", dst, src0, src1, count, site, std::plus<>());
}

void Sub(Floats dst, Floats src0, Floats src1, int32_t count, Site site) {
  model::elementwise("Sub", dst, src0, src1, count, site, std::minus<>());
}

void Max(Floats dst, Floats src0, Floats src1, int32_t count, Site site) {
  model::elementwise("Max", dst, src0, src1, count, site, [](float a, float b) { return std::max(a, b); });
}

void Muls(Floats dst, Floats src, float scalar, int32_t count, Site site) {
  model::elementwise("Muls", dst, src, src, count, site, [=](float x, float) { return x * scalar; });
}

void Div(Floats dst, Floats src0, Floats src1, int32_t count, Site site) {
  model::elementwise("Div", dst, src0, src1, count, site, std::divides<>());
}

void Adds(Floats dst, Floats src, float scalar, int32_t count, Site site) {
  model::elementwise("Adds", dst, src, src, count, site, [=](float x, float) { return x + scalar; });
}

void Maxs(Floats dst, Floats src, float scalar, int32_t count, Site site) {
  model::elementwise("Maxs", dst, src, src, count, site, [=](float x, float) { return std::max(x, scalar); });
}

void Mins(Floats dst, Floats src, float scalar, int32_t count, Site site) {
  model::elementwise("Mins", dst, src, src, count, site, [=](float x, float) { return std::min(x, scalar); });
}

void Abs(Floats dst, Floats src, int32_t count, Site site) {
  model::elementwise("Abs", dst, src, src, count, site, [](float x, float) { return std::abs(x); });
}

void Adds(Integers dst, Integers src, int32_t scalar, int32_t count, Site site) {
  model::elementwise("Adds", dst, src, src, count, site,
                     [=](int64_t x, int32_t) { return static_cast<int32_t>(x + scalar); });
}

void Muls(Integers dst, Integers src, int32_t scalar, int32_t count, Site site) {
  model::elementwise("Muls", dst, src, src, count, site,
                     [=](int64_t x, int32_t) { return static_cast<int32_t>(x * scalar); });
}

void Maxs(Integers dst, Integers src, int32_t scalar, int32_t count, Site site) {
  model::elementwise("Maxs", dst, src, src, count, site, [=](int32_t x, int32_t) { return std::max(x, scalar); });
}

void ShiftRight(Integers dst, Integers src, int32_t scalar, int32_t count, Site site) {
  model::elementwise("ShiftRight", dst, src, src, count, site, [=](int32_t x, int32_t) { return x >> scalar; });
}

void Brcb(Floats dst, Floats src, uint8_t repeats, const BrcbRepeatParams& params, Site site) {
  using fourstroke::ascend::kBlockFloats;
  model::Call call("Brcb", model::Pipe::vector, site);
  const uint64_t count = uint64_t{repeats} * kBlockFloats;
  const float* in = model::array_in_ub(call, model::Use::read, address_of(src), count);
  float* out = model::array_in_ub(call, model::Use::write, address_of(dst), count * kBlockFloats);
  call.require(params.dstBlkStride == 1 && params.dstRepStride == 8, model::HazardKind::unsupported,
               "is modelled for a dense target only");
  call.issue([=] {
    for (uint64_t i = 0; i < count; ++i) std::fill_n(out + i * kBlockFloats, kBlockFloats, in[i]);
  });
}

void Max(Floats dst, Floats src0, Floats src1, uint64_t mask, uint8_t repeats, const BinaryRepeatParams& params,
         Site site) {
  model::repeated("Max", dst, src0, src1, mask, repeats, params, site, [](float a, float b) { return std::max(a, b); });
}

void Exp(Floats dst, Floats src, int32_t count, Site site) {
  model::elementwise("Exp", dst, src, src, count, site, [](float x, float) { return std::exp(x); });
}

void Ln(Floats dst, Floats src, int32_t count, Site site) {
  model::elementwise("Ln", dst, src, src, count, site, [](float x, float) { return std::log(x); });
}

void Mul(Floats dst, Floats src0, Floats src1, uint64_t mask, uint8_t repeats, const BinaryRepeatParams& params,
         Site site) {
  model::repeated("Mul", dst, src0, src1, mask, repeats, params, site, std::multiplies<>());
}

void Duplicate(Floats dst, float value, int32_t count, Site site) { model::fill(address_of(dst), value, count, site); }

void Duplicate(const LocalTensor<uint16_t>& dst, uint16_t value, int32_t count, Site site) {
  model::fill(address_of(dst), value, count, site);
}

void Duplicate(Floats dst, float value, const uint64_t* mask, uint8_t repeats, uint16_t block_stride,
               uint8_t repeat_stride, Site site) {
  using fourstroke::ascend::kBlockFloats;
  model::Call call("Duplicate", model::Pipe::vector, site);
  const uint64_t stride = uint64_t{repeat_stride} * kBlockFloats;
  const uint64_t lanes = mask[0];
  float* first = nullptr;
  for (uint64_t rest = lanes; rest != 0; rest &= rest + (rest & -rest)) {
    const uint64_t skipped = std::countr_zero(rest);
    const uint64_t run = std::countr_one(rest >> skipped);
    auto* out = call.operand<float>(model::Use::patch, Memory::ub, address_of(dst),
                                    {4 * run, repeats, 4 * stride, 4 * skipped});
    if (out != nullptr) first = out - skipped;
  }
  call.require(lanes != 0 && mask[1] == 0, model::HazardKind::bad_parameter,
               "masks none or more than the 64 lanes of a repeat");
  call.require(block_stride == 1, model::HazardKind::unsupported, "is modelled for a block stride of 1 only");
  call.issue([=] {
    for (uint64_t repeat = 0; repeat < repeats; ++repeat) {
      for (uint64_t rest = lanes; rest != 0; rest &= rest - 1) first[repeat * stride + std::countr_zero(rest)] = value;
    }
  });
}

}  // namespace AscendC
