#include "tools/ascend_export.h"

#include <fstream>
#include <numeric>

#include "ascend/host/staging.h"
#include "reference/reference.h"
#include "tools/ascend_inputs.h"

namespace fourstroke::ascend {
namespace {

template <class Container>
void write_file(const std::filesystem::path& path, const Container& contents) {
  std::ofstream file(path, std::ios::binary);
  file.write(reinterpret_cast<const char*>(contents.data()),
             static_cast<std::streamsize>(contents.size() * sizeof(contents[0])));
  if (!file.flush()) fail("cannot write ", path.filename().string(), ": ", std::strerror(errno));
}

/// Stands in for the device: what would be uploaded goes into a file, and each tensor gets an address of its own.
class FileRuntime final : public Allocator {
 public:
  struct Allocation {
    std::string name;
    uint64_t bytes;
    bool input;
  };

  explicit FileRuntime(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::byte* upload(const char* name, std::vector<uint8_t> bytes) override {
    write_file(folder_ / concat(name, ".bin"), bytes);
    return add({name, bytes.size(), true});
  }
  std::byte* allocate(const char* name, uint64_t bytes) override { return add({name, bytes, false}); }

  [[nodiscard]] const Allocation& at(uint64_t address) const { return allocations_.at(address / kSpacing - 1); }

 private:
  static constexpr uint64_t kSpacing = 64;

  std::byte* add(Allocation allocation) {
    allocations_.push_back(std::move(allocation));
    return std::bit_cast<std::byte*>(allocations_.size() * kSpacing);
  }

  std::filesystem::path folder_;
  std::vector<Allocation> allocations_;
};

std::string literal(bool value) { return value ? "true" : "false"; }
std::string literal(float value) { return concat(std::showpoint, std::setprecision(9), value, "F"); }
std::string literal(Numbers value) {
  return concat("Numbers::", std::array{"plain", "antiquant", "int8", "mxfp8"}.at(static_cast<size_t>(value)));
}
std::string literal(OutputType value) {
  return concat("OutputType::",
                std::array{"float16", "bfloat16", "float32", "mxfp8", "int8"}.at(static_cast<size_t>(value)));
}
std::string literal(ElementType value) {
  return concat("ElementType::",
                std::array{"bytes", "float16", "bfloat16", "float32", "int32", "int64"}.at(static_cast<size_t>(value)));
}
std::string literal(std::integral auto value) { return concat(value); }

/// The members that the host tiling reads.
std::string workload_source(const Workload& workload) {
  std::string text = "inline Workload exported_workload() {\n  Workload workload;\n";
#define FOURSTROKE_MEMBER(name) concat("  workload." #name " = ", literal(workload.name), ";\n")
  for (const std::string& line : {FOURSTROKE_MEMBER(batch),
                                  FOURSTROKE_MEMBER(kv_heads),
                                  FOURSTROKE_MEMBER(group),
                                  FOURSTROKE_MEMBER(head_dim),
                                  FOURSTROKE_MEMBER(rope_dim),
                                  FOURSTROKE_MEMBER(v_head_dim),
                                  FOURSTROKE_MEMBER(packed),
                                  FOURSTROKE_MEMBER(q_tokens),
                                  FOURSTROKE_MEMBER(kv_tokens),
                                  FOURSTROKE_MEMBER(pool_pages),
                                  FOURSTROKE_MEMBER(most_queries),
                                  FOURSTROKE_MEMBER(most_keys),
                                  FOURSTROKE_MEMBER(has_q_offset),
                                  FOURSTROKE_MEMBER(q_offset),
                                  FOURSTROKE_MEMBER(numbers),
                                  FOURSTROKE_MEMBER(bfloat16),
                                  FOURSTROKE_MEMBER(output),
                                  FOURSTROKE_MEMBER(scale),
                                  FOURSTROKE_MEMBER(softcap),
                                  FOURSTROKE_MEMBER(key_columns),
                                  FOURSTROKE_MEMBER(value_columns),
                                  FOURSTROKE_MEMBER(latent),
                                  FOURSTROKE_MEMBER(rule.causal),
                                  FOURSTROKE_MEMBER(rule.window_left),
                                  FOURSTROKE_MEMBER(rule.window_right),
                                  FOURSTROKE_MEMBER(rule.keep_first),
                                  FOURSTROKE_MEMBER(rule.chunk),
                                  FOURSTROKE_MEMBER(block_rows),
                                  FOURSTROKE_MEMBER(block_keys),
                                  FOURSTROKE_MEMBER(mask_bytes)}) {
    text += line;
  }
#undef FOURSTROKE_MEMBER
  return text + "  return workload;\n}\n";
}

std::string design_source(const Design& design) {
  std::string text = "/// DESIGN.md gives the reasons.\ninline Design exported_design() {\n  Design design;\n";
  for (const Decision& decision : kDecisions) {
    const uint32_t value = design.*decision.field;
    text += concat("  design.", decision.field == &Design::slice_rows ? "slice_rows" : decision.name, " = ", value, ";",
                   decision.words[0] != nullptr ? "  // " + decision.text(value) : "", "\n");
  }
  return text + concat("  design.row_step = ", design.row_step, ";\n  return design;\n}\n");
}

std::string tensors_source(const KernelArguments& arguments, const FileRuntime& files) {
  std::string text = "inline constexpr DeviceTensor kTensors[] = {\n";
  const auto add = [&](const char* member, const Array& array) {
    if (array.address == 0) return;
    const FileRuntime::Allocation& allocation = files.at(array.address);
    text += concat("    {&KernelArguments::", member, ", \"", allocation.name, "\", ", allocation.bytes, ", ",
                   literal(allocation.input), ", {0, ", literal(array.type), ", ", array.batch, ", ", array.head, ", ",
                   array.token, ", ", array.column, "}},\n");
  };
#define FOURSTROKE_MEMBER(name) std::pair(#name, &arguments.name)
  for (const auto& [member, array] : {FOURSTROKE_MEMBER(q),
                                      FOURSTROKE_MEMBER(k),
                                      FOURSTROKE_MEMBER(v),
                                      FOURSTROKE_MEMBER(q_rope),
                                      FOURSTROKE_MEMBER(k_rope),
                                      FOURSTROKE_MEMBER(q_scales),
                                      FOURSTROKE_MEMBER(k_scales),
                                      FOURSTROKE_MEMBER(v_scales),
                                      FOURSTROKE_MEMBER(mask),
                                      FOURSTROKE_MEMBER(block_mask),
                                      FOURSTROKE_MEMBER(sinks),
                                      FOURSTROKE_MEMBER(block_table),
                                      FOURSTROKE_MEMBER(cu_seqlens_q),
                                      FOURSTROKE_MEMBER(cu_seqlens_k),
                                      FOURSTROKE_MEMBER(kv_lens),
                                      FOURSTROKE_MEMBER(kv_starts),
                                      FOURSTROKE_MEMBER(q_offset),
                                      FOURSTROKE_MEMBER(out),
                                      FOURSTROKE_MEMBER(out_scales),
                                      FOURSTROKE_MEMBER(lse)}) {
    add(member, *array);
  }
#undef FOURSTROKE_MEMBER
  return text + "};\n";
}

std::string kernel_source(const KernelPlan& plan) {
  const Numbers numbers = plan.workload.numbers;
  const char* element = numbers == Numbers::mxfp8  ? "fp8_e4m3fn_t"
                        : numbers == Numbers::int8 ? "int8_t"
                        : plan.workload.bfloat16   ? "bfloat16_t"
                                                   : "half";
  return concat(
      "// The one variant of the kernels that this problem needs. Their source begins at "
      "src/ascend/kernel/attention.h.\n",
      "#define FOURSTROKE_ASCEND_ARCH ", plan.chip.architecture(), "\n#define FOURSTROKE_ASCEND_VARIANT ", element,
      ", ", literal(plan.design.handoff == kOnChip), ", ", literal(numbers),
      "\n#include \"ascend/driver/launch.asc\"\n");
}

/// Writes the exact results of all rows, or of as many as the reference does in seconds. An odd step between those that
/// shares no factor with the heads reaches every head, and every place in a tile.
Tolerance write_expected(const Problem& problem, const Workload& workload, const Operands& operands,
                         const std::filesystem::path& folder) {
  constexpr double kMostMultiplications = 1e9, kMostValues = 1 << 20;
  const double rows = workload.queries * static_cast<double>(workload.heads());
  const double of_a_row = workload.mean_keys * (workload.depth() + workload.v_head_dim) + 4.0 * workload.most_keys;
  auto step = static_cast<int64_t>(
      std::ceil(std::max({1.0, rows * of_a_row / kMostMultiplications, rows * workload.v_head_dim / kMostValues})));
  while (std::gcd(step, 2 * problem.heads) != 1) ++step;

  std::vector<std::array<int64_t, 3>> places;
  int64_t seen = 0;
  reference::attend(problem, operands, [&](int64_t batch, int64_t query, int64_t head) {
    if (seen++ % step != 0) return false;
    places.push_back({batch, head, problem.sequences[batch].q_begin + query});
    return true;
  });
  std::vector<double> out;
  std::vector<float> lse;
  for (const auto& [batch, head, token] : places) {
    const auto* row = reinterpret_cast<const double*>(operands.out.row(batch, token, head));
    out.insert(out.end(), row, row + problem.v_head_dim);
    lse.push_back(read<float>(operands.lse.at(batch, head, token)));
  }
  write_file(folder / "expected_rows.bin", places);
  write_file(folder / "expected_out.bin", out);
  write_file(folder / "expected_lse.bin", lse);
  return {workload, problem.dtype, out};
}

}  // namespace

void export_problem(const Problem& problem, const Tables& tables, const KernelPlan& plan, double estimated_us,
                    const std::filesystem::path& folder) {
  const Workload& workload = plan.workload;
  if (workload.queries == 0) fail("the problem has no queries, so there is no kernel to launch");
  constexpr double kMostElements = 1 << 30;
  const double elements = static_cast<double>(workload.rows()) * (workload.depth() + 4 * workload.v_head_dim) +
                          static_cast<double>(workload.stored_rows()) * workload.stored_columns();
  if (elements > kMostElements) {
    fail("the problem is ", std::setprecision(2), elements / kMostElements,
         " times too large to export with its data; use fewer heads, sequences or tokens");
  }
  std::filesystem::create_directory(folder / "data");
  const SeededInputs inputs(problem, workload, tables, /*seed=*/1);
  std::vector<double> out;
  std::vector<float> lse;
  Operands operands = inputs.operands(problem, out, lse);
  const Tolerance limits = write_expected(problem, workload, operands, folder / "data");

  if (const std::optional<Format> format = problem.out_format)
    operands.out = writable(
        input_view("out", describe_quantized(problem.out_shape(), problem.dtype, {*format}, Role::q, problem.layout),
                   problem.layout));
  FileRuntime files(folder / "data");
  const KernelArguments arguments = stage(files, plan, problem, operands);
  write_file(folder / "kernel.asc", kernel_source(plan));
  write_file(
      folder / "problem.h",
      concat("// The problem and the design that this project was exported for. The files in data/ belong to them.\n",
             "#pragma once\n\n#include \"device_tensor.h\"\n#include \"plan/ascend/design.h\"\n\nnamespace "
             "fourstroke::ascend {\n\n",
             "inline constexpr const Chip& kChip = kChips[", &chip_of_target(target_of(plan.chip)) - kChips.data(),
             "];  // ", plan.chip.name, "\n", "inline constexpr double kEstimatedUs = ", estimated_us,
             ";  // By a simulation on a model.\n", "inline constexpr double kTolerance = ", limits.tolerance,
             ", kLseTolerance = ", limits.lse_tolerance, ";\n\n", workload_source(workload), "\n",
             design_source(plan.design), "\n", tensors_source(arguments, files),
             "\n}  // namespace fourstroke::ascend\n"));
}

}  // namespace fourstroke::ascend
