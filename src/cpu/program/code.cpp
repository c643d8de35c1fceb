#include "cpu/program/code.h"

#include "core/error.h"
#include "cpu/isa.h"

namespace fourstroke::cpu {
namespace {

Step step_named(const Operations& operations, std::string_view name) {
  using enum Step::Kind;
  // Those that the interpreter does itself.
  constexpr Step kOwn[] = {{constant, by_nothing, "constant"},
                           {sequence, by_nothing, "sequence"},
                           {head, by_row, "head"},
                           {query, by_row, "query"},
                           {key, by_key, "key"},
                           {score, by_pair, "score"},
                           {gradient, by_pair, "gradient"},
                           {read, by_nothing, "read", nullptr, 1},
                           {accumulate, by_pair, "accumulate", nullptr, 2}};
  for (const Step& step : kOwn) {
    if (step.name == name) return step;
  }
  for (const NamedOperation& known : operations.named) {
    if (known.name == name) return {operation, by_nothing, known.name, known.run, known.operands};
  }
  fail("a program has no operation '", name, "'");
}

/// The instructions as steps, with a spread wherever a step for pairs takes a value for rows or keys.
std::vector<Step> make_steps(const Operations& operations, std::span<const Instruction> instructions) {
  std::vector<Step> steps;
  // For each instruction: the step that computes its value, and the one that a step for pairs reads. That is -1 while
  // the value has yet to be spread.
  std::vector<int32_t> plain, for_pairs;
  const auto append = [&](const Step& step) {
    steps.push_back(step);
    return static_cast<int32_t>(steps.size() - 1);
  };
  const auto spread = [&](int32_t step) { return append({Step::Kind::spread, by_pair, "spread", nullptr, 1, {step}}); };
  for (const Instruction& instruction : instructions) {
    Step step = step_named(operations, instruction.operation);
    step.immediate = instruction.immediate;
    const auto operands = std::span(instruction.operands).first(step.operand_count);
    for (const int32_t operand : operands) {
      if (operand < 0 || operand >= std::ssize(plain)) {
        fail("instruction ", plain.size(), " has operand ", operand, "; expected an earlier instruction");
      }
      step.varies = static_cast<Varies>(step.varies | steps[plain[operand]].varies);
    }
    for (std::size_t n = 0; n < operands.size(); ++n) {
      int32_t& wide = for_pairs[operands[n]];
      if (step.varies == by_pair && wide < 0) wide = spread(plain[operands[n]]);
      step.operands[n] = step.varies == by_pair ? wide : plain[operands[n]];
    }
    plain.push_back(append(step));
    for_pairs.push_back(step.varies == by_row || step.varies == by_key ? -1 : plain.back());
  }
  if (steps.empty() || steps.back().kind == Step::Kind::accumulate) fail("a program must end with its result");
  if (for_pairs.back() < 0) spread(plain.back());
  return steps;
}

/// Returns how many slots there are.
int32_t assign_slots(std::vector<Step>& steps) {
  std::vector<std::size_t> last_use(steps.size());
  for (std::size_t n = 0; n < steps.size(); ++n) {
    for (int operand = 0; operand < steps[n].operand_count; ++operand) last_use[steps[n].operands[operand]] = n;
  }
  int32_t slots = 0;
  std::vector<int32_t> free;
  for (std::size_t n = 0; n < steps.size(); ++n) {
    Step& step = steps[n];
    const bool reuses = step.varies == by_pair && !free.empty();
    step.slot = reuses ? free.back() : slots++;
    if (reuses) free.pop_back();
    for (int operand = 0; operand < step.operand_count; ++operand) {
      const int32_t from = step.operands[operand];
      if (steps[from].kind == Step::Kind::accumulate) fail("an instruction uses 'accumulate', which has no value");
      if (steps[from].varies != by_pair || last_use[from] != n) continue;
      free.push_back(steps[from].slot);
      last_use[from] = 0;  // So that it is freed only once, even if this step takes it twice.
    }
  }
  return slots;
}

}  // namespace
}  // namespace fourstroke::cpu

fourstroke::Program::Program(std::span<const Instruction> instructions) {
  const cpu::Operations& operations = *cpu::default_isa().kernels->operations;
  Code made{&operations, cpu::make_steps(operations, instructions)};
  made.slots = cpu::assign_slots(made.steps);
  code_ = std::make_shared<const Code>(std::move(made));
}
