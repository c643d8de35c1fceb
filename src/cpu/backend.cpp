#include "cpu/backend.h"

#include "cpu/backward.h"
#include "cpu/hardware.h"
#include "cpu/key_mass.h"
#include "cpu/key_walk.h"
#include "cpu/mask_summary.h"
#include "cpu/parallel.h"
#include "cpu/split_kv.h"
#include "plan/cpu/workspace.h"

namespace fourstroke::cpu {
namespace {

class CpuPlan final : public BackendPlan {
 public:
  CpuPlan(const Isa& isa, Plan plan) : isa_(isa), plan_(std::move(plan)) {}

  [[nodiscard]] std::string to_json(const Problem& problem) const override { return cpu::to_json(problem, plan_); }
  [[nodiscard]] std::string report(const Problem& problem) const override { return cpu::report(problem, plan_); }
  [[nodiscard]] std::size_t workspace_bytes() const override { return plan_.workspace_bytes; }

  void run(const Problem& problem, const Operands& operands, std::byte* workspace, Executor& executor) const override {
    if (plan_.arithmetic == Arithmetic::bfloat16) isa_.acquire();
    workspace = aligned_start(workspace);
    const SharedSplits shared{reinterpret_cast<std::atomic<int32_t>*>(workspace),
                              reinterpret_cast<float*>(workspace + plan_.partials_offset)};
    std::uninitialized_value_construct_n(shared.counters, plan_.split_counters);
    const MaskSummary summary(problem, operands.tables.mask,
                              {workspace + plan_.mask_summary.begin, workspace + plan_.mask_summary.end});

    const auto scratch_of = [&](int worker) { return workspace + plan_.scratch_offset + worker * plan_.scratch.bytes; };
    for (int worker = 0; problem.indices && worker < plan_.workers; ++worker) {
      std::construct_at(reinterpret_cast<ChosenKeys*>(scratch_of(worker) + plan_.scratch.last_chosen));
    }

    operands.tables.start_mods(plan_.workers);
    parallel_for(executor, usable_workers(plan_.workers, executor), std::ssize(plan_.tasks),
                 [&](int64_t index, Worker& worker) {
                   const PlannedTask& planned = plan_.tasks[index];
                   const Task task{.problem = problem,
                                   .operands = operands,
                                   .plan = plan_,
                                   .planned = planned,
                                   .sequence = problem.sequences[planned.sequence],
                                   .partials = nullptr,
                                   .scratch = scratch_of(worker.number()),
                                   .mask_summary = summary.if_any(),
                                   .worker = &worker,
                                   .quad_products = planned.int16 ? isa_.kernels->quad_products : nullptr};
                   const TaskKernel attend = kernel_for(planned);
                   planned.split_rows < 0 ? attend(task) : run_splits(task, attend, *isa_.kernels, shared);
                 });
  }

 private:
  [[nodiscard]] TaskKernel kernel_for(const PlannedTask& planned) const {
    const bool decodes = planned.kernel == Kernel::decode;
    if (planned.bfloat16) return decodes ? isa_.bfloat16->decode : isa_.bfloat16->prefill;
    if (decodes) return isa_.kernels->decode;
    return plan_.arithmetic == Arithmetic::int8 ? isa_.kernels->integer_prefill : isa_.kernels->prefill;
  }

  const Isa& isa_;
  Plan plan_;
};

Chip chip_of(const Isa& isa, int workers) {
  Chip chip{.isa = isa.name,
            .lanes = isa.kernels->lanes,
            .workers = workers,
            .l2_bytes = hardware().l2_bytes,
            .tuning = isa.tuning};
  chip.int16_decode = isa.kernels->quad_products != nullptr;
  if (isa.bfloat16 != nullptr) {
    chip.bfloat16_gain = isa.bfloat16->gain;
    chip.bfloat16_decode = isa.bfloat16->decode != nullptr;
  }
  return chip;
}

std::string limits(const Problem& problem) {
  for (const auto& [name, dtype] : {std::pair{"q", problem.dtype},
                                    {"k", problem.k_encoding.dtype},
                                    {"v", problem.v_encoding.dtype},
                                    {"out", problem.out_dtype}}) {
    if (dtype != DType::float64) continue;
    return concat(name, " is float64; expected float32, float16 or bfloat16: convert it, or use backend 'reference'");
  }
  return {};
}

constexpr Features backward_features() {
  using enum Feature;
  return Features{mixed_types,  packed,     kv_starts, causal,       window, keep_first, chunk,    mask,
                  float64_mask, block_mask, softcap,   alibi_slopes, sinks,  dropout,    mask_mod, score_mod};
}

constexpr Features forward_features() {
  using enum Feature;
  return backward_features() | Features{quantized_q, int8,           fp8_e4m3,   mxfp8,       q8_0,    q4_0,
                                        zero_points, channel_scales, out_format, block_table, indices, share_prefix,
                                        mla};
}

}  // namespace

Backend backend(const Isa& isa) {
  return {.info = {std::string("cpu:") + isa.name, concat(isa.verified, isa.on_request ? "; used only on request" : ""),
                   isa.supported ? "" : "this CPU lacks its instructions"},
          .target = std::string("cpu:") + isa.name,
          .features = forward_features(),
          .limits = limits,
          .plan =
              [&isa](const Problem& problem, const Overrides& overrides, int workers) {
                return std::make_unique<CpuPlan>(isa, make_plan(problem, chip_of(isa, workers), overrides));
              },
          .backward_features = backward_features(),
          .plan_backward = [&isa](const Problem& problem, const TableForm& d_mask,
                                  int workers) { return plan_backward(isa, chip_of(isa, workers), problem, d_mask); },
          .key_mass =
              [&isa](const Problem& problem, const Operands& operands, const MutableTable& mass, Executor& executor) {
                run_key_mass(isa, chip_of(isa, std::max(executor.workers(), 1)), problem, operands, mass, executor);
              }};
}

}  // namespace fourstroke::cpu
