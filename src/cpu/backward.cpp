#include "cpu/backward.h"

#include "cpu/mask_summary.h"
#include "cpu/parallel.h"
#include "plan/cpu/workspace.h"
#include "plan/json.h"

namespace fourstroke::cpu {
namespace {

void compute_deltas(const Kernels& kernels, const BackwardOperands& operands, const MutableTable& deltas,
                    Executor& executor) {
  const Input& out = operands.out;
  parallel_ranges(
      executor, out.batches * out.tokens, 0.5 * static_cast<double>(out.heads * out.width), [&](Range tokens) {
        float values[kMaxWidth];
        float gradients[kMaxWidth];
        for (int64_t index = tokens.begin; index < tokens.end; ++index) {
          const Slot slot{index / out.tokens, index % out.tokens};
          for (int64_t head = 0; head < out.heads; ++head) {
            kernels.dequantize_row(out, slot, head, values);
            kernels.dequantize_row(operands.d_out, slot, head, gradients);
            const float d_lse = operands.d_lse ? read<float>(operands.d_lse.at(slot.batch, head, slot.token)) : 0;
            write(deltas.at(slot.batch, head, slot.token), kernels.dot(values, gradients, out.width) - d_lse);
          }
        }
      });
}

/// A sink is a key whose value is 0.
void compute_sink_gradients(const Problem& problem, const BackwardOperands& operands, const Table& deltas,
                            Executor& executor) {
  const auto nanoseconds = 10 * static_cast<double>(operands.out.batches * operands.out.tokens);
  parallel_ranges(executor, problem.heads, nanoseconds, [&](Range heads) {
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      const double sink = operands.inputs.tables.sinks.number(head);
      double sum = 0;
      for (int64_t index = 0; index < problem.batch() && sink != -kInfinity; ++index) {
        const Sequence& sequence = problem.sequences[index];
        for (int64_t token = sequence.q_begin; token < sequence.q_begin + sequence.q_len; ++token) {
          sum -= std::exp(sink - operands.lse.number(index, head, token)) * deltas.number(index, head, token);
        }
      }
      write(operands.d_sinks.at(head), static_cast<float>(sum));
    }
  });
}

/// The workspace holds each worker's scratch, the mask's summary, and then the deltas.
class CpuBackwardPlan final : public BackendBackwardPlan {
 public:
  CpuBackwardPlan(const Isa& isa, const Chip& chip, const Problem& problem, const TableForm& d_mask)
      : isa_(isa),
        plan_(make_backward_plan(problem, d_mask, chip)),
        summary_(room_for_mask_summary(problem, plan_.tiles.workers * plan_.tiles.scratch.bytes)),
        rows_((problem.layout == Layout::thd ? 1 : problem.batch()) * problem.q_tokens * problem.heads) {}

  [[nodiscard]] std::string to_json() const override {
    return JsonObject()
        .add("version", 1)
        .add("target", "cpu")
        .add("arithmetic", plan_.tiles.arithmetic == Arithmetic::bfloat16 ? "bfloat16" : "float32")
        .add("block_q", plan_.block_rows)
        .add("block_kv", plan_.tile_keys)
        .add("tasks", plan_.tasks.size())
        .add("cores_used", plan_.tiles.workers)
        .add("workspace_bytes", workspace_bytes())
        .text();
  }
  [[nodiscard]] std::size_t workspace_bytes() const override { return kWorkspaceAlignment + summary_.end + 4 * rows_; }

  void run(const Problem& problem, const BackwardOperands& operands, std::byte* workspace,
           Executor& executor) const override {
    if (plan_.tiles.arithmetic == Arithmetic::bfloat16) isa_.acquire();
    workspace = aligned_start(workspace);
    // Token by token, as they are computed: in the order of an lse, workers would write to the same cache lines.
    const int64_t batch_stride = problem.layout == Layout::thd ? 0 : 4 * problem.q_tokens * problem.heads;
    const Table deltas{workspace + summary_.end, DType::float32, true, {batch_stride, 4, 4 * problem.heads}};
    compute_deltas(*isa_.kernels, operands, writable(deltas), executor);
    if (operands.d_sinks) compute_sink_gradients(problem, operands, deltas, executor);
    const MaskSummary summary(problem, operands.inputs.tables.mask,
                              {workspace + summary_.begin, workspace + summary_.end});
    operands.inputs.tables.start_mods(plan_.tiles.workers);
    parallel_for(executor, usable_workers(plan_.tiles.workers, executor), std::ssize(plan_.tasks),
                 [&](int64_t index, Worker& worker) {
                   run_task({problem, operands, plan_, plan_.tasks[index], deltas,
                             workspace + worker.number() * plan_.tiles.scratch.bytes, summary.if_any(), &worker});
                 });
  }

 private:
  void run_task(const BackwardTask& task) const {
    for (int64_t index = task.planned.sequences.begin; index < task.planned.sequences.end; ++index) {
      const bool bfloat16 = plan_.takes_bfloat16(task.problem, task.problem.sequences[index]);
      for (int64_t head = task.planned.kv_heads.begin; head < task.planned.kv_heads.end; ++head) {
        (bfloat16 ? isa_.bfloat16->backward : isa_.kernels->backward)(task, index, head);
      }
    }
  }

  const Isa& isa_;
  BackwardPlan plan_;
  Range summary_;
  int64_t rows_;
};

}  // namespace

std::unique_ptr<BackendBackwardPlan> plan_backward(const Isa& isa, const Chip& chip, const Problem& problem,
                                                   const TableForm& d_mask) {
  return std::make_unique<CpuBackwardPlan>(isa, chip, problem, d_mask);
}

}  // namespace fourstroke::cpu
