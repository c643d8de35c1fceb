#include "cpu/key_mass.h"

#include "core/memory.h"
#include "cpu/key_walk.h"
#include "cpu/mask_summary.h"
#include "cpu/parallel.h"
#include "plan/cpu/key_mass_plan.h"

namespace fourstroke::cpu {

void run_key_mass(const Isa& isa, const Chip& chip, const Problem& problem, const Operands& operands,
                  const MutableTable& mass, Executor& executor) {
  const KeyMassPlan both = make_key_mass_plan(problem, chip);
  const Plan& plan = both.rows;
  const bool bfloat16 = plan.arithmetic == Arithmetic::bfloat16;
  if (bfloat16) isa.acquire();
  const KeyMassKernel kernel = bfloat16 ? isa.bfloat16->key_mass : isa.kernels->key_mass;

  const auto memory = allocate(plan.workspace_bytes);
  std::byte* workspace = memory.get();
  const MaskSummary summary(problem, operands.tables.mask,
                            {workspace + plan.mask_summary.begin, workspace + plan.mask_summary.end});
  // The rows of a sequence lie together, and among them those of a KV head.
  const int64_t batch_tokens = problem.layout == Layout::thd ? 0 : problem.q_tokens;
  std::vector<SoftmaxState> states(std::max(problem.batch() * batch_tokens, problem.q_tokens) * problem.heads);

  const auto sweep = [&](const PlannedTask& planned, Worker& worker, const MutableTable& sums) {
    const Sequence& sequence = problem.sequences[planned.sequence];
    std::byte* scratch = workspace + plan.scratch_offset + worker.number() * plan.scratch.bytes;
    const Task task{problem, operands, plan, planned, sequence, nullptr, scratch, summary ? &summary : nullptr,
                    &worker};
    if (problem.indices) std::construct_at(task.buffer<ChosenKeys>(&ScratchLayout::last_chosen));
    const int64_t first = (planned.sequence * batch_tokens + sequence.q_begin) * problem.heads +
                          planned.kv_heads.begin * sequence.q_len * problem.group + planned.rows.begin;
    kernel(task, {&states[first], sums});
  };
  operands.tables.start_mods(plan.workers);
  parallel_for(executor, plan.workers, std::ssize(plan.tasks),
               [&](int64_t index, Worker& worker) { sweep(plan.tasks[index], worker, {}); });
  parallel_for(executor, plan.workers, std::ssize(both.keys), [&](int64_t index, Worker& worker) {
    PlannedTask block = both.keys[index];
    const int64_t rows = block.rows.end;
    for (block.rows = {}; block.rows.end < rows && !interrupted();) {
      block.rows = block_from(problem, block.rows.end, rows);
      sweep(block, worker, mass);
    }
  });
}

}  // namespace fourstroke::cpu
