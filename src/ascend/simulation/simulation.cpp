#include "ascend/simulation/simulation.h"

#include "plan/ascend/loads.h"

namespace fourstroke::ascend::model {
namespace {

std::vector<Label> labels_of(const BufferLayout& layout, std::span<const NamedBuffer> buffers) {
  std::vector<Label> labels;
  for (const auto& [name, field] : buffers) {
    if ((layout.*field).slots > 0) labels.push_back({name, layout.*field});
  }
  return labels;
}

/// When the first vector core has finished V2 of each tile.
std::vector<double> tile_ends(const Timing& timing, uint32_t planes) {
  std::vector<double> ends;
  uint64_t products = 0;
  for (const FlagSet& flag : timing.flags.at(1)) {
    if (flag.id == kProductsFree && flag.time >= 0 && ++products % planes == 0) ends.push_back(flag.time);
  }
  return ends;
}

/// The first tiles fill the pipeline, and do not show its pace.
double at_the_same_pace(const std::vector<double>& ends, uint64_t tiles) {
  const size_t last = ends.size() - 1, first = last / 4;
  return ends[last] +
         (ends[last] - ends[first]) / static_cast<double>(last - first) * static_cast<double>(tiles - 1 - last);
}

class ModelRuntime final : public Runtime {
 public:
  /// With a sample, it holds no values.
  ModelRuntime(const KernelPlan& plan, const Kernels& kernels, std::optional<Sample> sample = {})
      : device(plan.chip),
        kernels_(kernels),
        sample_(std::move(sample)),
        real_workspace_(plan.tiling.layout.tickets.slot_bytes * uint64_t{plan.tiling.cores + 1}) {}

  std::byte* upload(const char* name, std::vector<uint8_t> bytes) override {
    return as_bytes(device.upload(name, std::move(bytes)));
  }

  std::byte* upload_values(const char* name, uint64_t bytes,
                           const std::function<std::vector<uint8_t>()>& values) override {
    return sample_ ? as_bytes(device.reserve(name, bytes, true)) : upload(name, values());
  }

  std::byte* allocate(const char* name, uint64_t bytes) override {
    return as_bytes(device.reserve(name, bytes, false, sample_ ? std::min(bytes, real_workspace_) : bytes));
  }

  void launch(const KernelPlan& plan, const KernelArguments& arguments) override {
    const TilingData& tiling = plan.tiling;
    Storage& workspace = storage_at(arguments.workspace);
    workspace.labels = labels_of(tiling.layout, attention_buffers());
    workspace.l2_miss_rate = 1 - plan.roofline.l2_hit_rate;
    for (const Array* tensor : {&arguments.k, &arguments.v, &arguments.k_rope}) {
      if (tensor->address != 0) storage_at(tensor->address).l2_miss_rate = plan.roofline.kv_miss_rate;
    }
    // A mask that the heads share stays in L2 for all but the first.
    if (arguments.mask.address != 0 && arguments.mask.head == 0)
      storage_at(arguments.mask.address).l2_miss_rate = 1.0 / static_cast<double>(plan.workload.heads());

    double cycles = 0;
    if (needs_preparing(tiling)) cycles += on_vector_cores(kernels_.prepare, prepare_buffers(), arguments, tiling);
    cycles += attend(plan, arguments);
    if (tiling.kv_splits > 1) cycles += on_vector_cores(kernels_.combine, combine_buffers(), arguments, tiling);
    simulation_.estimated_us = kLaunchUs + cycles / plan.chip.cycles_per_us();
  }

  std::vector<uint8_t> download(const std::byte* allocation, uint64_t /*bytes*/) override {
    return device.download(reinterpret_cast<const uint8_t*>(allocation));
  }

  Simulation finish(Results results) {
    simulation_.results = std::move(results);
    simulation_.hazards = device.hazards();
    simulation_.statistics = device.statistics();
    return std::move(simulation_);
  }

  Device device;

 private:
  static constexpr CompilerOptions kCompiled{.auto_sync = false, .repeats_apart = true};

  static std::byte* as_bytes(uint8_t* address) { return reinterpret_cast<std::byte*>(address); }
  Storage& storage_at(uint64_t address) { return *device.storage_at(std::bit_cast<const void*>(address)); }

  /// These kernels deal their work out evenly, so a sample plays the first group whole.
  double on_vector_cores(const decltype(Kernels::prepare)& kernel, std::span<const NamedBuffer> buffers,
                         const KernelArguments& arguments, const TilingData& tiling) {
    Launch launch{{kVectorCores * tiling.cores, KernelKind::vector}, kCompiled};
    launch.labels = labels_of(tiling.layout, buffers);
    if (sample_) launch.sample = {.checked_instructions = sample_->checked_instructions};
    return device.launch(launch, [&] { kernel(arguments, tiling); }).cycles;
  }

  double attend(const KernelPlan& plan, const KernelArguments& arguments) {
    const TilingData& tiling = plan.tiling;
    CoreLoads loads = count_tiles(tiling, arguments);
    Launch launch{{tiling.cores, KernelKind::mixed_1_2}, kCompiled};
    launch.labels = labels_of(tiling.layout, attention_buffers());
    launch.sharers = loads.sharers;
    if (sample_)
      launch.sample = {loads.busiest, sample_->instructions, sample_->checked_instructions, kProductsFree,
                       std::move(loads.tickets)};
    const LaunchTiming& timed = simulation_.attention =
        device.launch(launch, [&] { kernels_.attention(arguments, tiling); });
    const std::vector<double> ends = tile_ends(timed.timing, plan.workload.planes());
    simulation_.played_tiles = ends.size();
    simulation_.tiles = timed.cut ? loads.tiles[timed.group] : ends.size();
    return timed.cut ? at_the_same_pace(ends, simulation_.tiles) : timed.cycles;
  }

  const Kernels& kernels_;
  std::optional<Sample> sample_;
  uint64_t real_workspace_;  ///< Even a sample passes tickets through its start.
  Simulation simulation_;
};

/// Views without memory, of the forms that quantize() and attention() would give.
Operands describe_operands(const Problem& problem, const Tables& tables) {
  const auto view = [&](const Shape& shape, const Encoding& encoding, Role role, Layout layout) {
    if (!encoding.format) return input_view("a tensor", placeholder(shape, problem.dtype), layout);
    Quantization how{*encoding.format};
    if (how.format == Format::int8 && encoding.column_scales) how.granularity = Granularity::channel;
    Input described = input_view("a tensor", describe_quantized(shape, problem.dtype, how, role, layout), layout);
    if (problem.block_table && how.granularity == Granularity::channel) described.scales.batch_stride = 0;
    return described;
  };
  const Input k = view(problem.k_shape, problem.k_encoding, Role::k, problem.kv_layout());
  Input v = problem.v_is_view_of_k ? k : view(problem.v_shape, problem.v_encoding, Role::v, problem.kv_layout());
  v.width = problem.v_head_dim;
  return {view(problem.q_shape, problem.q_encoding, Role::q, problem.layout),
          k,
          v,
          writable(view(problem.out_shape(), {problem.out_format}, Role::q, problem.layout)),
          {nullptr, DType::float32, true},
          tables};
}

}  // namespace

Simulation simulate(const KernelPlan& plan, const Problem& problem, const Operands& operands, const Kernels& kernels,
                    const Interceptor& interceptor) {
  ModelRuntime runtime(plan, kernels);
  runtime.device.intercept(interceptor);
  return runtime.finish(execute(runtime, plan, problem, operands));
}

Simulation sample(const KernelPlan& plan, const Problem& problem, const Tables& tables, uint64_t instructions,
                  uint64_t checked_instructions) {
  if (plan.tiling.tasks == 0) return {};
  constexpr uint64_t kMostTasks = 1 << 26, kMostWorkspace = uint64_t{1} << 32;
  if (plan.tiling.tasks > kMostTasks || plan.workspace_bytes() > kMostWorkspace) {
    fail("the plan is too large to simulate: it has ", plan.tiling.tasks, " tasks and a workspace of ",
         plan.workspace_bytes(), " bytes, and the limits are ", kMostTasks, " and ", kMostWorkspace);
  }
  const Kernels kernels = kernels_for(plan);
  ModelRuntime runtime(plan, kernels,
                       Sample{.instructions = instructions, .checked_instructions = checked_instructions});
  runtime.launch(plan, stage(runtime, plan, problem, describe_operands(problem, tables)));
  return runtime.finish({});
}

}  // namespace fourstroke::ascend::model
