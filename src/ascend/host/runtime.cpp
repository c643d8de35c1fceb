#include "ascend/host/runtime.h"

#include "plan/ascend/report.h"

namespace fourstroke::ascend {
namespace {

/// Calls visit(batch, token, head, the row's place in the dense copy).
template <class View, class Visit>
void for_each_row(const View& view, const Strides& dense, Visit visit) {
  for (int64_t batch = 0; batch < view.batches; ++batch) {
    for (int64_t token = 0; token < view.tokens; ++token) {
      for (int64_t head = 0; head < view.heads; ++head) {
        visit(batch, token, head, batch * dense.batch + token * dense.token + head * dense.head);
      }
    }
  }
}

std::vector<uint8_t> pack(const Heads& view, const Strides& dense) {
  std::vector<uint8_t> bytes(view.batches * dense.batch * kElementBytes);
  for_each_row(view, dense, [&](int64_t batch, int64_t token, int64_t head, uint64_t place) {
    const std::byte* row = view.row(batch, token, head);
    for (int64_t d = 0; d < view.width; ++d) {
      std::memcpy(&bytes[(place + d) * kElementBytes], row + d * view.dim_stride, kElementBytes);
    }
  });
  return bytes;
}

std::vector<uint8_t> sequence_table(const Problem& problem) {
  using Entry = std::array<int64_t, 2>;
  std::vector<uint8_t> bytes(problem.sequences.size() * sizeof(Entry));
  for (size_t index = 0; const Sequence& sequence : problem.sequences) {
    write(&bytes[index++ * sizeof(Entry)], Entry{sequence.valid_keys.end, sequence.q_offset});
  }
  return bytes;
}

class AscendPlan final : public BackendPlan {
 public:
  using Run = Results (*)(const KernelPlan&, const Problem&, const Operands&);

  AscendPlan(const KernelPlan& plan, Run runner) : plan_(plan), run_(runner) {}

  [[nodiscard]] std::string to_json(const Problem& /*problem*/) const override { return ascend::to_json(plan_).text(); }
  [[nodiscard]] std::string report(const Problem& /*problem*/) const override { return design_report(plan_); }
  /// The kernel's workspace is on the device.
  [[nodiscard]] std::size_t workspace_bytes() const override { return 0; }
  void run(const Problem& problem, const Operands& operands, std::byte* /*workspace*/,
           Executor& /*executor*/) const override {
    store(run_(plan_, problem, operands), plan_, operands);
  }

 private:
  KernelPlan plan_;
  Run run_;
};

}  // namespace

Results execute(Runtime& runtime, const KernelPlan& plan, const Problem& problem, const Operands& operands) {
  const TilingData& tiling = plan.tiling;
  if (tiling.tasks == 0) return {};
  const uint64_t out_bytes = tiling.batch * tiling.out.batch * kElementBytes;
  const uint64_t lse_bytes = tiling.batch * tiling.lse.batch * sizeof(float);
  const DeviceTensors tensors{.q = runtime.upload("q", pack(operands.q, tiling.q)),
                              .k = runtime.upload("k", pack(operands.k, tiling.k)),
                              .v = runtime.upload("v", pack(operands.v, tiling.v)),
                              .sequences = runtime.upload("sequences", sequence_table(problem)),
                              .out = runtime.allocate("out", out_bytes),
                              .lse = runtime.allocate("lse", lse_bytes),
                              .workspace = runtime.allocate("workspace", plan.workspace_bytes())};
  runtime.launch(plan, tensors);
  return {runtime.download(tensors.out, out_bytes), runtime.download(tensors.lse, lse_bytes)};
}

void store(const Results& results, const KernelPlan& plan, const Operands& operands) {
  const MutableHeads& out = operands.out;
  for_each_row(out, plan.tiling.out, [&](int64_t batch, int64_t token, int64_t head, uint64_t place) {
    for (int64_t d = 0; d < out.width; ++d) {
      const double value = read_float(&results.out[(place + d) * kElementBytes], plan.workload.dtype);
      write_float(out.row(batch, token, head) + d * out.dim_stride, out.dtype, value);
    }
  });
  if (!operands.lse) return;
  for_each_row(out, plan.tiling.lse, [&](int64_t batch, int64_t token, int64_t head, uint64_t place) {
    std::memcpy(operands.lse.at(batch, head, token), &results.lse[place * sizeof(float)], sizeof(float));
  });
}

Backend make_backend(BackendInfo info, const Chip& chip, AscendPlan::Run run) {
  const auto plan = [&chip, run](const Problem& problem, const Overrides& overrides, int /*workers*/) {
    return std::make_unique<AscendPlan>(make_plan(problem, chip, overrides), run);
  };
  return {std::move(info), target_of(chip), refusal, plan};
}

}  // namespace fourstroke::ascend
