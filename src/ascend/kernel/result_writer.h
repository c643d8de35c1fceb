// Finished rows on their way out: the one division by the sum, the lse, and the copies to GM.
#pragma once

#include "ascend/kernel/softmax.h"

namespace fourstroke::ascend::kernel {

template <class Traits>
class ResultWriter {
  using Element = typename Traits::Element;

 public:
  __aicore__ ResultWriter(const TilingData& tiling, const Arguments& arguments, const Buffer& outbox,
                          const Buffer& outbox_lse, OutboundRing& ring)
      : tiling_(tiling),
        arguments_(arguments),
        outbox_(outbox),
        outbox_lse_(outbox_lse),
        ring_(ring),
        width_(tiling.padded_v_dim) {}

  __aicore__ void write_output(const Task& task, const Chunk& chunk, const LocalTensor<float>& sums,
                               const LocalTensor<float>& row_max, const LocalTensor<float>& row_sum) {
    const auto out = local_slot<Element, kOutbound>(outbox_, ring_.claim());
    normalize(sums, sums, row_max, row_sum, chunk.rows);
    AscendC::Cast(out, sums, AscendC::RoundMode::CAST_RINT, chunk.rows * width_);
    store(task, chunk);
  }

  /// For a task without a visible key.
  __aicore__ void write_empty_output(const Task& task, const Chunk& chunk) {
    clear(chunk.rows, sizeof(Element));
    store(task, chunk);
  }

  /// One split's (out, lse), in float, for the combine kernel. A row that sees none of the split's keys has an lse of
  /// -inf, and so no weight.
  __aicore__ void write_partial(const Task& task, const Chunk& chunk, const LocalTensor<float>& sums,
                                const LocalTensor<float>& row_max, const LocalTensor<float>& row_sum) {
    normalize(local_slot<float, kOutbound>(outbox_, ring_.claim()), sums, row_max, row_sum, chunk.rows);
    store_partial(task, chunk);
  }

  __aicore__ void write_empty_partial(const Task& task, const Chunk& chunk) {
    clear(chunk.rows, sizeof(float));
    store_partial(task, chunk);
  }

 private:
  __aicore__ LocalTensor<float> lse() const { return local_slot<float, kOutbound>(outbox_lse_, ring_.slot()); }

  /// A row that has seen only hidden keys has uniform weights, not zero ones, but its maximum gives it away. It gets a
  /// factor of 0 in place of 1 / sum. Any other sum is at least 1: the largest score contributes exp(0).
  __aicore__ void normalize(const LocalTensor<float>& out, const LocalTensor<float>& sums,
                            const LocalTensor<float>& row_max, const LocalTensor<float>& row_sum, uint32_t rows) {
    const int32_t count = elements(rows, kBlockFloats);
    const auto sees_a_key = lse();
    AscendC::Adds(sees_a_key, row_max, -kHidden, count);
    AscendC::Maxs(row_sum, row_sum, 1.0F, count);
    vector_barrier();
    AscendC::Mins(sees_a_key, sees_a_key, 1.0F, count);
    vector_barrier();
    AscendC::Div(row_sum, sees_a_key, row_sum, count);
    vector_barrier();
    scale_rows(out, sums, row_sum, rows, width_);
    vector_barrier();
    AscendC::Maxs(row_sum, row_sum, 0x1p-64F, count);  // Below any real factor, and spares the lse 0 / 0.
    vector_barrier();
    AscendC::Div(lse(), sees_a_key, row_sum, count);
    vector_barrier();
    AscendC::Ln(lse(), lse(), count);
    vector_barrier();
    AscendC::Add(lse(), lse(), row_max, count);
  }

  __aicore__ void clear(uint32_t rows, uint32_t element_bytes) {
    const auto out = local_slot<uint16_t, kOutbound>(outbox_, ring_.claim());
    AscendC::Duplicate(out, uint16_t{0}, elements(rows, width_ * element_bytes / 2));
    AscendC::Duplicate(lse(), -__builtin_huge_valf(), elements(rows, kBlockFloats));
  }

  __aicore__ void store_partial(const Task& task, const Chunk& chunk) {
    ring_.hand_over();
    const auto out = local_slot<float, kOutbound>(outbox_, ring_.slot());
    const auto partial_out = workspace_slot<float>(arguments_.workspace, tiling_.layout.partial_out, task.index);
    const auto partial_lse = workspace_slot<float>(arguments_.workspace, tiling_.layout.partial_lse, task.index);
    AscendC::DataCopy(partial_out[chunk.row * width_], out, flat_copy<float>(chunk.rows * width_));
    AscendC::DataCopy(partial_lse[chunk.row * kBlockFloats], lse(), flat_copy<float>(chunk.rows * kBlockFloats));
    ring_.release();
  }

  /// In BSND the tokens of one head lie a whole token apart, so each run takes a strided copy. Padding stays behind.
  __aicore__ void store(const Task& task, const Chunk& chunk) {
    vector_barrier();
    ring_.hand_over();
    const auto out = local_slot<Element, kOutbound>(outbox_, ring_.slot());
    const uint32_t end_row = least(chunk.row + chunk.rows, task.rows);
    for (uint32_t row = chunk.row; row < end_row;) {
      const Run run = run_at(tiling_, task, row, end_row);
      store_run(arguments_.out, tiling_.out, task, run, out[(row - chunk.row) * width_], tiling_.v_head_dim);
      store_run(arguments_.lse, tiling_.lse, task, run, lse()[(row - chunk.row) * kBlockFloats], 1);
      row += run.rows;
    }
    ring_.release();
  }

  /// Rows in UB are padded to whole blocks, which is how this copy reads them.
  template <class T>
  __aicore__ static void store_run(GM_ADDR tensor, const Strides& strides, const Task& task, const Run& run,
                                   const LocalTensor<T>& source, uint32_t width) {
    AscendC::DataCopyExtParams params;
    params.blockCount = run.rows;
    params.blockLen = width * sizeof(T);
    params.dstStride = static_cast<uint32_t>((run.stride(strides) - width) * sizeof(T));
    AscendC::DataCopyPad(global_tensor<T>(tensor)[offset_of(strides, task.batch, run.head, run.token)], source, params);
  }

  const TilingData& tiling_;
  const Arguments& arguments_;
  const Buffer& outbox_;
  const Buffer& outbox_lse_;
  OutboundRing& ring_;
  uint32_t width_;
};

}  // namespace fourstroke::ascend::kernel
