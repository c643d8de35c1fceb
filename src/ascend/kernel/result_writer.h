// Finished rows on their way out: the sinks, the one division by the sum, the lse, and the copies to GM.
#pragma once

#include "ascend/kernel/mx_quantizer.h"
#include "ascend/kernel/tiles.h"

namespace fourstroke::ascend::kernel {

/// The first three rotate together.
struct Outboxes {
  const Buffer &values, &lse, &scales, &scratch;
};

/// A slice at the end of its task: O before the division, and a block a row of its maximum and its sum.
struct FinishedRows {
  LocalTensor<float> o, row_max, row_sum;
};

/// The type of the output is a run-time choice: it matters once a task.
template <class Arch>
class ResultWriter {
 public:
  __aicore__ ResultWriter(const TilingData& tiling, const KernelArguments& arguments, const Outboxes& outboxes,
                          OutboundRing& ring)
      : tiling_(tiling), arguments_(arguments), outboxes_(outboxes), ring_(ring), width_(tiling.padded_v_dim) {}

  /// Overwrites what it is given. A sum is 0 if its row has seen nothing, and O is 0 then too. Any other sum is at
  /// least 1, since the largest score contributes exp(0).
  __aicore__ void write_output(const Task& task, const Slice& slice, const FinishedRows& rows) {
    ring_.claim();
    const OutputType type = tiling_.output;
    const int32_t blocks = elements(slice.rows, kBlockFloats), count = elements(slice.rows, width_);
    const auto factors = scratch(), divisors = scratch()[blocks];
    if (arguments_.sinks.address != 0 && task.owned) {
      add_sinks(task, slice, rows);
    } else {
      AscendC::Duplicate(factors, 1.0F, blocks);
    }
    AscendC::Maxs(divisors, rows.row_sum, 0.5F, blocks);
    const bool with_lse = arguments_.lse.address != 0;
    if (with_lse) AscendC::Ln(lse(), rows.row_sum, blocks);
    vector_barrier();
    AscendC::Div(factors, factors, divisors, blocks);
    if (with_lse) AscendC::Add(lse(), lse(), rows.row_max, blocks);
    vector_barrier();
    scale_rows(type == OutputType::float32 ? outbox<float>() : rows.o, rows.o, factors, slice.rows, width_);
    vector_barrier();
    if (type == OutputType::float16) AscendC::Cast(outbox<half>(), rows.o, kNearest, count);
    if (type == OutputType::bfloat16) AscendC::Cast(outbox<bfloat16_t>(), rows.o, kNearest, count);
    for (uint32_t row = 0; type >= OutputType::mxfp8 && row < least(slice.rows, task.rows - slice.row);
         row += kCombineRows) {
      if (type == OutputType::int8) quantize_to_int8(rows.o[row * width_], row);
      if constexpr (Arch::kHasMx) {
        if (type == OutputType::mxfp8) quantize_to_mxfp8(rows.o[row * width_], row);
      }
      vector_barrier();
    }
    store(task, slice);
  }

  /// One split's result, for the combine kernel. Its maximum and sum stay apart: next to a maximum as low as an
  /// additive mask can make it, a float has no room for the logarithm of the sum.
  __aicore__ void write_partial(const Task& task, const Slice& slice, const FinishedRows& rows) {
    ring_.claim();
    const int32_t blocks = elements(slice.rows, kBlockFloats);
    copy_floats(outbox<float>(), rows.o, elements(slice.rows, width_));
    copy_floats(lse(), rows.row_max, blocks);
    copy_floats(lse()[blocks], rows.row_sum, blocks);
    vector_barrier();
    ring_.hand_over();
    store_partial(tiling_.layout.partial_out, task, slice, outbox<float>(), width_);
    store_partial(tiling_.layout.partial_max, task, slice, lse(), kBlockFloats);
    store_partial(tiling_.layout.partial_sum, task, slice, lse()[blocks], kBlockFloats);
    ring_.release();
  }

 private:
  static constexpr auto kNearest = AscendC::RoundMode::CAST_RINT;

  template <class T>
  __aicore__ LocalTensor<T> outbox() const {
    return local_slot<T, kOutbound>(outboxes_.values, ring_.slot());
  }
  __aicore__ LocalTensor<float> lse() const { return local_slot<float, kOutbound>(outboxes_.lse, ring_.slot()); }
  /// A row's scales take a block, which is how the copy to GM wants them.
  __aicore__ LocalTensor<uint8_t> scales() const {
    return local_slot<uint8_t, kOutbound>(outboxes_.scales, ring_.slot());
  }
  __aicore__ LocalTensor<float> scratch() const { return local_slot<float>(outboxes_.scratch); }

  /// A sink is one more step of the online softmax, with one key and no value. It leaves O's factor in the scratch.
  __aicore__ void add_sinks(const Task& task, const Slice& slice, const FinishedRows& rows) const {
    const int32_t blocks = elements(slice.rows, kBlockFloats);
    const auto rescale = scratch(), sinks = scratch()[blocks], new_max = scratch()[2 * blocks];
    for (uint32_t row = slice.row, end_row = slice.row + slice.rows; row < end_row;) {
      const uint32_t head = row / task.tokens;
      const uint32_t end = (head + 1) * task.tokens < task.rows ? least((head + 1) * task.tokens, end_row) : end_row;
      const float sink = Scalar::number(arguments_.sinks, (task.first_head + head) * arguments_.sinks.head);
      AscendC::Duplicate(sinks[(row - slice.row) * kBlockFloats], sink, elements(end - row, kBlockFloats));
      Scalar::work(8, 1);
      row = end;
    }
    vector_barrier();
    AscendC::Max(new_max, rows.row_max, sinks, blocks);
    vector_barrier();
    AscendC::Sub(rescale, rows.row_max, new_max, blocks);
    AscendC::Sub(sinks, sinks, new_max, blocks);
    vector_barrier();
    AscendC::Exp(rescale, rescale, 2 * blocks);
    copy_floats(rows.row_max, new_max, blocks);
    vector_barrier();
    AscendC::Mul(rows.row_sum, rows.row_sum, rescale, blocks);
    vector_barrier();
    AscendC::Add(rows.row_sum, rows.row_sum, sinks, blocks);
    vector_barrier();
  }

  /// These two take eight rows, of which `row` is the first in the slice.
  __aicore__ void quantize_to_mxfp8(const LocalTensor<float>& values, uint32_t row) const {
    const auto magnitudes = scratch();
    const ScaleOrder by_rows{kBlockBytes, 2, kCombineRows * kBlockBytes};
    AscendC::Abs(magnitudes, values, elements(kCombineRows, width_));
    quantize_to_mx(outbox<typename Arch::Fp8>()[row * width_], scales()[row * kBlockBytes],
                   {values, magnitudes, kCombineRows, width_, tiling_.v_head_dim}, by_rows,
                   magnitudes[kCombineRows * width_]);
  }

  __aicore__ void quantize_to_int8(const LocalTensor<float>& values, uint32_t row) const {
    const int32_t count = elements(kCombineRows, width_);
    const auto steps = scales()[row * kBlockBytes].template ReinterpretCast<float>();
    if (tiling_.v_head_dim != width_) {
      // With a latent V, the columns beyond its width are those of K.
      uint64_t padding[2] = {~uint64_t{0} << tiling_.v_head_dim % kLanes, 0};
      AscendC::Duplicate(values[width_ - kLanes], 0.0F, padding, kCombineRows, 1, width_ / kBlockFloats);
      vector_barrier();
    }
    int8_steps(steps, values, kCombineRows, width_, scratch());
    vector_barrier();
    for_rows<RowOperation::divide>(values, values, steps, kCombineRows, width_);
    vector_barrier();
    // No cast goes from float to int8. Once the values are whole numbers, the way through half rounds nothing.
    const auto halves = scratch().template ReinterpretCast<half>();
    AscendC::Cast(values, values, kNearest, count);
    vector_barrier();
    AscendC::Cast(halves, values, kNearest, count);
    vector_barrier();
    AscendC::Cast(outbox<int8_t>()[row * width_], halves, kNearest, count);
  }

  __aicore__ void store_partial(const Buffer& buffer, const Task& task, const Slice& slice,
                                const LocalTensor<float>& source, uint32_t width) const {
    AscendC::DataCopy(workspace_slot<float>(arguments_.workspace, buffer, task.index)[slice.row * width], source,
                      flat_copy<float>(slice.rows * width));
  }

  /// In BSND the tokens of one head lie a whole token apart, so each run takes a strided copy. Padding stays behind.
  __aicore__ void store(const Task& task, const Slice& slice) {
    vector_barrier();
    ring_.hand_over();
    const uint32_t size = bytes_of(tiling_.output);
    const uint32_t end_row = least(slice.row + slice.rows, task.rows);
    for (uint32_t row = slice.row; row < end_row;) {
      const Run run = run_at(task, row, end_row);
      const uint32_t first = row - slice.row;
      store_run(arguments_.out, task, run, outbox<uint8_t>()[first * width_ * size],
                {tiling_.v_head_dim, size, width_ * size});
      if (arguments_.lse.address != 0)
        store_run(arguments_.lse, task, run, lse()[first * kBlockFloats].template ReinterpretCast<uint8_t>(),
                  {1, sizeof(float)});
      if (tiling_.output == OutputType::int8)
        store_run(arguments_.out_scales, task, run, scales()[first * kBlockBytes], {1, sizeof(float)});
      if (tiling_.output == OutputType::mxfp8)
        store_run(arguments_.out_scales, task, run, scales()[first * kBlockBytes], {width_ / kMxBlock, 1});
      row += run.rows;
    }
    ring_.release();
  }

  /// `width` elements of `size` bytes, and the bytes from row to row in UB.
  struct RowShape {
    uint32_t width, size, pitch = kBlockBytes;
  };

  __aicore__ static void store_run(const Array& array, const Task& task, const Run& run,
                                   const LocalTensor<uint8_t>& source, const RowShape& shape) {
    copy_out(global_tensor<uint8_t>(array, run.offset(array, task) * shape.size), source,
             {run.rows, shape.width * shape.size, run.stride(array) * shape.size, shape.pitch});
  }

  const TilingData& tiling_;
  const KernelArguments& arguments_;
  Outboxes outboxes_;
  OutboundRing& ring_;
  uint32_t width_;
};

}  // namespace fourstroke::ascend::kernel
