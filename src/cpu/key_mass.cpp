#include "cpu/key_mass.h"

#include "core/memory.h"
#include "cpu/key_walk.h"
#include "cpu/mask_summary.h"
#include "cpu/parallel.h"
#include "plan/cpu/key_mass_plan.h"

namespace fourstroke::cpu {

void run_key_mass(const Isa& isa, const Chip& chip, const Problem& problem, const Operands& operands,
                  const MutableTable& mass, Executor& executor) {
  const KeyMassPlan sweeps = make_key_mass_plan(problem, chip);
  const Plan& plan = sweeps.first_sweep;
  const bool bfloat16 = plan.arithmetic == Arithmetic::bfloat16;
  if (bfloat16) isa.acquire();
  const KeyMassKernel kernel = bfloat16 ? isa.bfloat16->key_mass : isa.kernels->key_mass;

  const auto memory = allocate(plan.workspace_bytes);
  std::byte* workspace = memory.get();
  const MaskSummary summary(problem, operands.tables.mask,
                            {workspace + plan.mask_summary.begin, workspace + plan.mask_summary.end});
  // The rows of a sequence lie together, and among them those of a KV head.
  const bool packed = problem.layout == Layout::thd;
  std::vector<SoftmaxState> states((packed ? 1 : problem.batch()) * problem.q_tokens * problem.heads);

  const auto sweep = [&](const PlannedTask& planned, Worker& worker, const MutableTable& sums) {
    const Sequence& sequence = problem.sequences[planned.sequence];
    std::byte* scratch = workspace + plan.scratch_offset + worker.number() * plan.scratch.bytes;
    const Task task{problem, operands, plan, planned, sequence, nullptr, scratch, summary.if_any(), &worker};
    if (problem.indices) std::construct_at(task.buffer<ChosenKeys>(&ScratchLayout::last_chosen));
    const int64_t first_token = packed ? sequence.q_begin : planned.sequence * problem.q_tokens;
    const int64_t first =
        first_token * problem.heads + planned.kv_heads.begin * sequence.q_len * problem.group + planned.rows.begin;
    kernel(task, {&states[first], sums});
  };
  operands.tables.start_mods(plan.workers);
  parallel_for(executor, plan.workers, std::ssize(plan.tasks),
               [&](int64_t index, Worker& worker) { sweep(plan.tasks[index], worker, {}); });
  parallel_for(executor, plan.workers, std::ssize(sweeps.second_sweep), [&](int64_t index, Worker& worker) {
    PlannedTask block = sweeps.second_sweep[index];
    const int64_t rows = block.rows.end;
    for (block.rows = {}; block.rows.end < rows && !interrupted();) {
      block.rows = block_from(problem, block.rows.end, rows);
      sweep(block, worker, mass);
    }
  });
}

}  // namespace fourstroke::cpu
