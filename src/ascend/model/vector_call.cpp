#include "ascend/model/vector_call.h"

#include <bit>
#include <bitset>

namespace fourstroke::ascend::model {
namespace {

/// Calls visit(lane, count, byte offset in the repeat) for the pieces of a run that are contiguous in memory.
template <class Visit>
void for_each_piece(const Operand& operand, Walk::Run run, const Visit& visit) {
  const auto size = static_cast<uint32_t>(bytes_of(operand.type));
  const uint32_t in_block = kBlockBytes / size;
  for (uint32_t lane = run.begin; lane < run.end;) {
    const uint32_t end =
        operand.block_stride == kBlockBytes ? run.end : std::min(run.end, (lane / in_block + 1) * in_block);
    visit(lane, end - lane, lane / in_block * operand.block_stride + lane % in_block * size);
    lane = end;
  }
}

std::vector<Walk::Run> runs_of(const std::array<uint64_t, 2>& bits, uint32_t width) {
  std::vector<Walk::Run> runs;
  for (uint32_t lane = 0; lane < width; ++lane) {
    if ((bits.at(lane / 64) >> lane % 64 & 1) == 0) continue;
    if (runs.empty() || runs.back().end != lane) runs.push_back({lane, lane});
    ++runs.back().end;
  }
  return runs;
}

}  // namespace

void set_vector_mask(LaneMask mask) { Core::current().modes.mask = mask; }
void set_mask_counts(bool counts) { Core::current().modes.counts = counts; }

void Operand::load(const Walk& walk, uint64_t repeat, Values& values) const {
  walk.for_each_run(repeat, [&](Walk::Run run) {
    for_each_piece(*this, run, [&](uint32_t lane, uint32_t count, uint64_t offset) {
      widen(type, first + repeat * repeat_stride + offset, &values[lane], count);
    });
  });
}

void Operand::store(const Walk& walk, uint64_t repeat, const Values& values) const {
  walk.for_each_run(repeat, [&](Walk::Run run) {
    for_each_piece(*this, run, [&](uint32_t lane, uint32_t count, uint64_t offset) {
      narrow(type, &values[lane], first + repeat * repeat_stride + offset, count);
    });
  });
}

VectorCall::VectorCall(const char* name, const Lanes& lanes, Type widest, Site site)
    : Call(name, Pipe::vector, site), dense_(lanes.form == Lanes::Form::count) {
  require_modelled(widest != Type::other, "this element type");
  Modes& modes = core().modes;
  const LaneMask mask = lanes.form == Lanes::Form::preset ? modes.mask : lanes.mask;
  if (lanes.form == Lanes::Form::masked) modes.mask = mask;
  const uint32_t width = walk_.width = walk_.last_width =
      std::min<uint32_t>(kRepeatBytes / bytes_of(widest), kMostLanes);
  if (dense_ || modes.counts) {
    require_between("its count", mask.low, 0, INT32_MAX);
    walk_.repeats = valid() ? (mask.low + width - 1) / width : 0;
    walk_.last_width = (mask.low + width - 1) % width + 1;
    walk_.runs = {{0, width}};
    return;
  }
  require_between("repeatTime", lanes.repeats, 0, UINT16_MAX);
  walk_.repeats = valid() ? lanes.repeats : 0;
  if (mask.by_bits) {
    walk_.runs = runs_of({mask.low, mask.high}, width);
  } else if (mask.low != 0) {
    require_between("mask", mask.low, 1, width);
    walk_.runs = {{0, static_cast<uint32_t>(std::min<uint64_t>(mask.low, width))}};
  }
}

Operand VectorCall::layout_of(const Strided& tensor) const {
  if (dense_) return {nullptr, tensor.type, kBlockBytes, walk_.width * bytes_of(tensor.type)};
  return {nullptr, tensor.type, uint64_t{tensor.block} * kBlockBytes, uint64_t{tensor.repeat} * kBlockBytes};
}

Operand VectorCall::declare(Use use, const Strided& tensor) {
  require_modelled(tensor.type != Type::other, "this element type");
  Operand result = layout_of(tensor);
  const uint64_t size = bytes_of(tensor.type);
  const auto add = [&](const Extent& extent) {
    if (uint8_t* first = operand(use, Memory::ub, tensor.address, extent)) result.first = first - extent.skipped;
  };
  if (dense_) return add({((walk_.repeats - 1) * walk_.width + walk_.last_width) * size}), result;
  // Such a write leaves the other lanes as they are, so it may well be meant to replace some values only.
  if (use == Use::write && (walk_.runs.size() > 1 || walk_.runs.front().begin != 0)) use = Use::patch;
  const uint64_t whole = walk_.repeats - (walk_.last_width < walk_.width ? 1 : 0);
  for (const auto& [first, count] : {std::pair(uint64_t{0}, whole), std::pair(whole, walk_.repeats - whole)}) {
    if (count == 0) continue;
    walk_.for_each_run(first + count - 1, [&, first = first, count = count](Walk::Run run) {
      // With a block stride of 0, every block is the first.
      if (result.block_stride == 0 && run.begin == 0) run.end = std::min<uint32_t>(run.end, kBlockBytes / size);
      for_each_piece(result, run, [&](uint32_t /*lane*/, uint32_t lanes, uint64_t offset) {
        add({lanes * size, count, result.repeat_stride, first * result.repeat_stride + offset});
      });
    });
  }
  return result;
}

void VectorCall::require_no_partial_overlap(const Strided& target, const Strided& source, bool accumulates) {
  if (!valid() || target.address.storage != source.address.storage) return;
  const Operand out = layout_of(target), in = layout_of(source);
  const uint64_t out_first = target.address.offset, in_first = source.address.offset;
  const auto end_of = [&](uint64_t first, const Operand& operand) {
    return first + (walk_.repeats - 1) * operand.repeat_stride + 7 * operand.block_stride + kBlockBytes;
  };
  if (end_of(out_first, out) <= in_first || end_of(in_first, in) <= out_first) return;
  const bool in_step =
      out_first == in_first && out.block_stride == in.block_stride && out.repeat_stride == in.repeat_stride;
  const bool narrows_in_place = out_first == in_first && bytes_of(target.type) < bytes_of(source.type);
  if (narrows_in_place || (in_step && (out.repeat_stride != 0 || walk_.repeats == 1))) return;

  std::bitset<256 * 1024 / kBlockBytes> written;
  for (uint64_t repeat = 0; repeat < walk_.repeats; ++repeat) {
    const auto blocks_of = [&](uint64_t first, const Operand& operand) {
      std::vector<uint64_t> blocks;
      walk_.for_each_run(repeat, [&](Walk::Run run) {
        const uint32_t in_block = kBlockBytes / bytes_of(operand.type);
        for (uint64_t block = run.begin / in_block; block * in_block < run.end; ++block)
          blocks.push_back((first + repeat * operand.repeat_stride + block * operand.block_stride) / kBlockBytes);
      });
      return blocks;
    };
    const std::vector<uint64_t> stores = blocks_of(out_first, out), loads = blocks_of(in_first, in);
    const bool follows = std::any_of(loads.begin(), loads.end(), [&](uint64_t block) { return written.test(block); });
    const bool may_follow = accumulates && (out.repeat_stride == 0 || in.repeat_stride == 0);
    const bool meets = std::find_first_of(loads.begin(), loads.end(), stores.begin(), stores.end()) != loads.end();
    require((!follows || may_follow) && (!meets || loads == stores), HazardKind::bad_parameter,
            "overlaps its source in part");
    require(!follows || !on_950() || !launch().compiled.repeats_apart, HazardKind::bad_parameter,
            "reads what an earlier repeat wrote, although NO_OVERLAP_IN_MULTI_REPEAT is defined");
    for (const uint64_t block : stores) written.set(block);
  }
}

void VectorCall::require_type(Type type, std::initializer_list<Type> on_910b, std::initializer_list<Type> more_on_950) {
  const auto is_in = [&](std::initializer_list<Type> list) {
    return std::find(list.begin(), list.end(), type) != list.end();
  };
  require(is_in(on_910b) || (on_950() && is_in(more_on_950)), HazardKind::unsupported,
          "does not take this element type on the ", chip().name);
}

void VectorCall::takes_passes(double passes, bool has_repeat_barrier) {
  if (has_repeat_barrier && !dense_ && !launch().compiled.repeats_apart) passes += chip().costs().repeat_barrier;
  takes(passes * static_cast<double>(walk_.repeats), kVectorStartCycles);
}

}  // namespace fourstroke::ascend::model
