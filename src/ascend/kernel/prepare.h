// The first kernel, where one is needed: it gathers the scales of quantized tensors into the workspace, in the order in
// which the strokes fetch them, and zeroes the counter of dynamic balance.
#pragma once

#include "ascend/kernel/rows.h"
#include "ascend/kernel/tiles.h"

namespace fourstroke::ascend::kernel {

/// Moves short runs of bytes from anywhere in GM to evenly spaced places. A copy to UB starts each run on a block, and
/// a copy back takes any number of bytes from each block, so the two together transpose.
class Mover {
 public:
  __aicore__ explicit Mover(const BufferLayout& layout)
      : layout_(layout), inbox_ring_(layout.prepare_inbox.slots), outbox_ring_(layout.prepare_outbox.slots) {}

  /// The runs that follow go to `target`, `stride` bytes apart. Numbers become floats on the way, times `factor`.
  __aicore__ void begin(const Array& source, uint32_t bytes, const GlobalTensor<uint8_t>& target, uint32_t stride,
                        float factor = 1) {
    source_ = &source;
    bytes_ = bytes;
    target_ = target;
    stride_ = stride;
    factor_ = factor;
  }

  /// `count` runs, from element `first` of the source on and `step` elements apart.
  __aicore__ void add(uint64_t first, uint64_t step, uint32_t count) {
    const uint32_t size = bytes_of(source_->type);
    for (uint32_t done = 0; done < count;) {
      if (held_ == 0) inbox_ring_.claim();
      const uint32_t runs = least(count - done, kStagedRuns - held_);
      copy_in(inbox<uint8_t>()[held_ * kBlockBytes], global_tensor<uint8_t>(*source_, (first + done * step) * size),
              {runs, bytes_, step * size, kBlockBytes});
      done += runs;
      if ((held_ += runs) == kStagedRuns) flush();
    }
  }

  __aicore__ void flush() {
    if (held_ == 0) return;
    inbox_ring_.hand_over();
    const auto out = local_slot<float, kOutbound>(layout_.prepare_outbox, outbox_ring_.claim());
    const ElementType type = source_->type;
    const uint32_t pitch = bytes_of(type) == 2 ? 2 * kBlockBytes : kBlockBytes;
    const int32_t count = elements(held_, pitch / sizeof(float));
    if (type == ElementType::float16) AscendC::Cast(out, inbox<half>(), AscendC::RoundMode::CAST_NONE, count);
    if (type == ElementType::bfloat16) AscendC::Cast(out, inbox<bfloat16_t>(), AscendC::RoundMode::CAST_NONE, count);
    if (type == ElementType::bytes) {
      AscendC::Adds(out.ReinterpretCast<int32_t>(), inbox<int32_t>(), 0, count);
    } else {
      if (type != ElementType::float32) vector_barrier();
      AscendC::Muls(out, type == ElementType::float32 ? inbox<float>() : out, factor_, count);
    }
    inbox_ring_.release();
    outbox_ring_.hand_over();
    copy_out(target_, out.ReinterpretCast<uint8_t>(), {held_, type == ElementType::bytes ? bytes_ : 4, stride_, pitch});
    outbox_ring_.release();
    target_ = target_[uint64_t{held_} * stride_];
    held_ = 0;
  }

  __aicore__ void fill(const GlobalTensor<uint8_t>& target, uint32_t bytes, float value) {
    for (uint32_t done = 0; done < bytes; done += layout_.prepare_outbox.slot_bytes) {
      const uint32_t part = least(bytes - done, layout_.prepare_outbox.slot_bytes);
      const auto out = local_slot<float, kOutbound>(layout_.prepare_outbox, outbox_ring_.claim());
      AscendC::Duplicate(out, value, elements(1, part / sizeof(float)));
      outbox_ring_.hand_over();
      copy_out(target[done], out.ReinterpretCast<uint8_t>(), {1, part, part, pad(part, kBlockBytes)});
      outbox_ring_.release();
    }
  }

  __aicore__ void drain() {
    inbox_ring_.drain();
    outbox_ring_.drain();
  }

 private:
  template <class T>
  __aicore__ LocalTensor<T> inbox() const {
    return local_slot<T, kInbound>(layout_.prepare_inbox, inbox_ring_.slot());
  }

  const BufferLayout& layout_;
  InboundRing inbox_ring_;
  OutboundRing outbox_ring_;
  const Array* source_ = nullptr;
  GlobalTensor<uint8_t> target_;
  uint32_t bytes_ = 0, stride_ = 0, held_ = 0;
  float factor_ = 1;
};

/// Padding, and keys outside the valid ones, get scales of 0, so that none is NaN.
class ScaleStager {
 public:
  __aicore__ ScaleStager(const TilingData& tiling, const KernelArguments& arguments)
      : tiling_(tiling),
        scales_(tiling.scales),
        at_(arguments),
        mx_(tiling.numbers == Numbers::mxfp8),
        mover_(tiling.layout) {}

  /// The blocks take the tasks' rows in turn, and then the tiles.
  __aicore__ void run(uint32_t block, uint32_t blocks) {
    for (uint64_t owner = block; scales_.queries.slots != 0 && owner < tiling_.tasks / tiling_.kv_splits;
         owner += blocks) {
      const Task task = read_task<Scalar>(tiling_, at_, owner * tiling_.kv_splits);
      if (task.rows != 0 && task.owned) stage_queries(task);
    }
    uint64_t next = block;
    for (Task task; task.batch < tiling_.batch; ++task.batch) {
      read_keys<Scalar>(tiling_, at_, task);
      if (task.valid.empty()) continue;
      const uint32_t first = task.valid.begin / tiling_.block_kv,
                     tiles = (task.valid.end - 1) / tiling_.block_kv + 1 - first;
      Scalar::work(20, 2);
      for (; next < uint64_t{tiles} * tiling_.kv_heads; next += blocks) {
        task.kv_head = next / tiles;
        if (next % tiles == 0) stage_columns(task);
        stage_tile(task, (first + next % tiles) * tiling_.block_kv);
      }
      next -= uint64_t{tiles} * tiling_.kv_heads;
    }
    mover_.drain();
  }

 private:
  /// With zeros in it, unless the scales to come fill it.
  __aicore__ GlobalTensor<uint8_t> open_slot(const Buffer& buffer, uint64_t owner, bool fills) {
    const auto slot = workspace_slot<uint8_t>(at_.workspace, buffer, owner);
    if (fills) return slot;
    mover_.fill(slot, buffer.slot_bytes, 0);
    PipeBarrier<PIPE_MTE3>();
    return slot;
  }

  /// The MX scales of a row of Q or K.
  __aicore__ uint32_t scales_a_row() const { return pad(tiling_.head_dim, kMxBlock) / kMxBlock; }

  __aicore__ void stage_queries(const Task& task) {
    const Array& source = at_.q_scales;
    const uint32_t padded_rows = pad(task.rows, tiling_.row_step), count = mx_ ? scales_a_row() : 1;
    const auto slot =
        open_slot(scales_.queries, row_owner(tiling_, task), task.rows == padded_rows && (!mx_ || count % 2 == 0));
    for (uint32_t scale = 0; scale < count; scale += 2) {
      mover_.begin(source, mx_ ? least(2U, count - scale) : bytes_of(source.type), slot[scale * padded_rows],
                   mx_ ? 2 : 4);
      for (uint32_t row = 0; row < task.rows;) {
        const Run run = run_at(task, row, task.rows);
        mover_.add(run.offset(source, task) + scale, run.stride(source), run.rows);
        row += run.rows;
      }
      mover_.flush();
    }
  }

  __aicore__ void stage_columns(const Task& task) {
    if (scales_.key_columns.slots != 0)
      stage_columns(scales_.key_columns, at_.k_scales, task, tiling_.head_dim, tiling_.padded_dim);
    if (scales_.value_columns.slots != 0)
      stage_columns(scales_.value_columns, at_.v_scales, task, tiling_.v_head_dim, tiling_.padded_v_dim);
  }

  __aicore__ void stage_columns(const Buffer& buffer, const Array& source, const Task& task, uint32_t width,
                                uint32_t padded) {
    mover_.begin(source, bytes_of(source.type), open_slot(buffer, head_owner(tiling_, task), width == padded), 4);
    mover_.add(offset_of(source, task.batch, task.kv_head, 0), source.column, width);
    mover_.flush();
  }

  /// `keys` are counted in the sequence.
  __aicore__ void add_keys(const Array& source, const Task& task, KeySpan<uint32_t> keys, uint32_t column) {
    for (uint32_t key = keys.begin; key < keys.end;) {
      const KeyRun run = key_run_at(tiling_, at_.block_table, task, key, keys.end - key);
      mover_.add(offset_of(source, run.batch, task.kv_head, run.token) + column, source.token, run.keys);
      key += run.keys;
    }
    mover_.flush();
  }

  __aicore__ void stage_tile(const Task& task, uint32_t first_key) {
    const KeySpan<uint32_t> keys = task.valid.narrowed(first_key, int64_t{first_key} + tiling_.block_kv);
    const uint64_t owner = tile_owner(tiling_, task, first_key);
    const bool whole = keys.end - keys.begin == tiling_.block_kv;
    const uint32_t skipped = keys.begin - first_key;
    Scalar::work(20, 2);
    if (!mx_) {
      stage_floats(open_slot(scales_.keys, owner, whole)[4 * skipped], at_.k_scales, scales_.key_columns, task, keys,
                   tiling_.scale);
      stage_floats(open_slot(scales_.values, owner, whole)[4 * skipped], at_.v_scales, scales_.value_columns, task,
                   keys, 1);
      return;
    }
    const auto for_keys = open_slot(scales_.keys, owner, whole && scales_a_row() % 2 == 0);
    for (uint32_t scale = 0; scale < scales_a_row(); scale += 2) {
      mover_.begin(at_.k_scales, least(2U, scales_a_row() - scale), for_keys[scale * tiling_.block_kv + 2 * skipped],
                   2);
      add_keys(at_.k_scales, task, keys, scale);
    }
    const auto for_values = open_slot(scales_.values, owner, whole && tiling_.v_head_dim == tiling_.padded_v_dim);
    for (uint32_t block = skipped / kMxBlock; first_key + block * kMxBlock < keys.end; ++block) {
      const uint32_t key = first_key + block * kMxBlock;
      const KeyRun run = key_run_at(tiling_, at_.block_table, task, key < keys.begin ? keys.begin : key, 1);
      mover_.begin(at_.v_scales, 1, for_values[block / 2 * 2 * tiling_.padded_v_dim + block % 2], 2);
      mover_.add(offset_of(at_.v_scales, run.batch, task.kv_head, run.token / kMxBlock), at_.v_scales.column,
                 tiling_.v_head_dim);
      mover_.flush();
    }
  }

  /// Scales that run along the width are applied elsewhere, and leave only the factor here.
  __aicore__ void stage_floats(const GlobalTensor<uint8_t>& target, const Array& source, const Buffer& columns,
                               const Task& task, KeySpan<uint32_t> keys, float factor) {
    const uint32_t bytes = 4 * (keys.end - keys.begin);
    if (columns.slots != 0) return mover_.fill(target, bytes, factor);
    if (source.token == 0 && (tiling_.pool_pages == 0 || source.batch == 0))
      return mover_.fill(target, bytes,
                         factor * Scalar::number(source, offset_of(source, task.batch, task.kv_head, 0)));
    mover_.begin(source, bytes_of(source.type), target, 4, factor);
    add_keys(source, task, keys, 0);
  }

  const TilingData& tiling_;
  const ScaleLayout& scales_;
  const KernelArguments& at_;
  bool mx_;
  Mover mover_;
};

/// Launched with 2 * tiling.cores blocks, before attention() on the same stream.
template <class Arch>
__global__ __vector__ void prepare(KernelArguments arguments, TilingData tiling) {
  AscendC::InitSocState();
  const auto block = static_cast<uint32_t>(AscendC::GetBlockIdx());
  if constexpr (Arch::kHasAtomics) {
    if (tiling.balance == Balance::dynamic && block == 0)
      Arch::write_word(pointer_to<uint32_t>(arguments.workspace + tiling.layout.tickets.offset), 0);
  }
  if (tiling.numbers != Numbers::plain) ScaleStager(tiling, arguments).run(block, kVectorCores * tiling.cores);
  PipeBarrier<PIPE_ALL>();
}

}  // namespace fourstroke::ascend::kernel
