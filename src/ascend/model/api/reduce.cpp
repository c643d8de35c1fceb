#include "ascend/model/api/reduce.h"

#include <cmath>

#include "ascend/model/vector_call.h"

namespace fourstroke::ascend::model {
namespace {

using AscendC::ReduceOrder;
using AscendC::ReduceType;

/// Of equal values the first wins, and a NaN wins over all.
struct Result {
  explicit Result(ReduceType kind)
      : type(kind),
        value(kind == ReduceType::SUM   ? 0
              : kind == ReduceType::MAX ? -HUGE_VAL
                                        : HUGE_VAL) {}

  void add(double next, uint64_t place) {
    if (type == ReduceType::SUM) {
      value += next;
    } else if (!std::isnan(value) && (std::isnan(next) || (type == ReduceType::MAX ? next > value : next < value))) {
      value = next;
      index = static_cast<double>(place);
    }
  }

  void store(uint8_t* target, Type element, ReduceOrder order) const {
    if (order == ReduceOrder::ORDER_ONLY_INDEX) return narrow(Type::uint32, &index, target, 1);
    const uint64_t size = bytes_of(element);
    narrow(element, &value, target + (order == ReduceOrder::ORDER_INDEX_VALUE ? size : 0), 1);
    if (order == ReduceOrder::ORDER_ONLY_VALUE) return;
    narrow(size == 2 ? Type::uint16 : Type::uint32, &index,
           target + (order == ReduceOrder::ORDER_VALUE_INDEX ? size : 0), 1);
  }

  ReduceType type;
  double value, index = 0;
};

ReduceOrder order_of(const Reduction& reduction) {
  return reduction.type == ReduceType::SUM ? ReduceOrder::ORDER_ONLY_VALUE : reduction.order;
}

uint64_t result_bytes(const Reduction& reduction, Type type) {
  if (order_of(reduction) == ReduceOrder::ORDER_ONLY_INDEX) return sizeof(uint32_t);
  return bytes_of(type) * (order_of(reduction) == ReduceOrder::ORDER_ONLY_VALUE ? 1 : 2);
}

template <class T = float>
T* array_in_ub(Call& call, Use use, const Address& address, uint64_t count) {
  return call.operand<T>(use, Memory::ub, address, {count * sizeof(T)});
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
  call.require_modelled(shape.oriSrcM == shape.srcM && shape.oriSrcK == shape.srcK, "padding");
  const uint32_t needed = softmax_scratch_bytes(call.chip(), shape.srcM, shape.srcK, update);
  call.require(tiling.scratch_bytes >= needed, HazardKind::overflow, "needs ", needed, " bytes of scratch and has ",
               tiling.scratch_bytes);
}

}  // namespace

void reduce(const Reduction& reduction, const Lanes& lanes, const Address& target, uint32_t target_stride,
            const Strided& source, Site site) {
  VectorCall call(reduction.name, lanes, source.type, site);
  if (call.empty()) return;
  const Walk& all = call.walk();
  const uint32_t covered = reduction.reach == Reach::pair    ? 2
                           : reduction.reach == Reach::block ? all.width / 8
                                                             : all.width;
  const uint64_t size = result_bytes(reduction, source.type), unit = all.width / covered * size;
  const Operand in = call.declare(Use::read, source);
  // The 910B leaves out the results whose lanes are all masked. The 950 writes them too.
  const uint32_t begin = call.on_950() ? 0 : all.runs.front().begin / covered;
  const uint32_t end = call.on_950() ? all.width / covered : (all.runs.back().end + covered - 1) / covered;
  uint8_t* out = call.operand(Use::write, Memory::ub, target,
                              {(end - begin) * size, all.repeats, target_stride * unit, begin * size},
                              std::max<uint64_t>(std::min<uint64_t>(unit, kBlockBytes), reduction.alignment));
  call.require_type(source.type, {Type::float16, Type::float32});
  if (lanes.form != Lanes::Form::count && !call.core().modes.counts)
    call.require_between("repeatTime", all.repeats, 1, 255);
  const bool is_quick = reduction.reach != Reach::repeat && source.type == Type::float32;
  call.takes_passes(is_quick ? 1 : call.chip().costs().reduce_passes, false);
  call.issue([=, walk = all] {
    Values values{};
    std::vector<Result> results;
    for (uint64_t repeat = 0; repeat < walk.repeats; ++repeat) {
      in.load(walk, repeat, values);
      results.assign(end, Result(reduction.type));
      walk.for_each_run(repeat, [&](Walk::Run run) {
        for (uint32_t lane = run.begin; lane < run.end; ++lane) results[lane / covered].add(values[lane], lane);
      });
      for (uint32_t index = begin; index < end; ++index)
        results[index].store(out + repeat * target_stride * unit + (index - begin) * size, in.type,
                             order_of(reduction));
    }
  });
}

void reduce_all(const Reduction& reduction, const Lanes& lanes, const Address& target, const Strided& source,
                const Address& work, Site site) {
  VectorCall call(reduction.name, lanes, source.type, site);
  if (call.empty()) return;
  const Operand in = call.declare(Use::read, source);
  const bool is_plain_sum = reduction.type == ReduceType::SUM && lanes.form == Lanes::Form::count;
  const uint64_t size = result_bytes(reduction, source.type);
  if (!call.on_950() && !is_plain_sum) {
    const uint64_t for_each_repeat = bytes_of(source.type) * (reduction.type == ReduceType::SUM ? 1 : 2);
    call.operand(Use::by_product, Memory::ub, work, {for_each_repeat * call.walk().repeats});
  }
  uint8_t* out = call.operand(Use::write, Memory::ub, target, {size}, size);
  call.require_type(source.type, {Type::float16, Type::float32}, {Type::int32, Type::uint32});
  call.takes_passes(call.chip().costs().reduce_passes, false);
  // On the 910B the scalar unit writes the result, so the call has events of its own.
  const bool has_events =
      !call.on_950() && (is_plain_sum || (reduction.type != ReduceType::SUM && size == bytes_of(source.type)));
  call.issue([=, walk = call.walk()] {
    Values values{};
    Result result(reduction.type);
    for (uint64_t repeat = 0; repeat < walk.repeats; ++repeat) {
      in.load(walk, repeat, values);
      walk.for_each_run(repeat, [&](Walk::Run run) {
        for (uint32_t lane = run.begin; lane < run.end; ++lane) result.add(values[lane], repeat * walk.width + lane);
      });
    }
    result.store(out, in.type, order_of(reduction));
  });
  for (const Action action : {Action::set, Action::wait}) {
    if (has_events) signal_event(reduction.name, action, Pipe::vector, Pipe::scalar, kPrivateEvents, site);
  }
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
  float* rescales = update ? state(Use::by_product, operands.rescale) : nullptr;
  float* maxima = state(Use::write, operands.max);
  float* sums = state(Use::write, operands.sum);
  float* weights = array_in_ub(call, Use::write, operands.weights, rows * keys);
  array_in_ub<uint8_t>(call, Use::by_product, operands.scratch, tiling.scratch_bytes);
  call.takes(
      kSoftmaxPasses * (kVectorStartCycles + std::ceil(static_cast<double>(rows * keys) / kLanes)) - kVectorStartCycles,
      kVectorStartCycles);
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
