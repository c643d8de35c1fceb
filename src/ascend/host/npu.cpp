#include "ascend/host/npu.h"

#include <dlfcn.h>
#include <unistd.h>

#include "ascend/driver/driver.h"
#include "ascend/host/arguments.h"
#include "ascend/host/plan.h"
#include "ascend/host/staging.h"

namespace fourstroke::ascend {
namespace {

struct Loaded {
  const Driver* driver = nullptr;
  std::string failure{};
};

/// In a wheel it lies in lib/ beside the Python module, and in an installation beside the C library.
void* open_library() {
  constexpr int kFlags = RTLD_NOW | RTLD_LOCAL;
  if (const char* path = std::getenv("FOURSTROKE_ASCEND_LIBRARY")) return dlopen(path, kFlags);
  const std::string name = "libfourstroke_ascend.so";
  Dl_info own{};
  const std::string file = dladdr(reinterpret_cast<void*>(&open_library), &own) != 0 ? own.dli_fname : "";
  const std::string folder = file.substr(0, file.rfind('/') + 1);
  for (const char* subfolder : {"lib/", ""}) {
    const std::string path = concat(folder, subfolder, name);
    if (!folder.empty() && access(path.c_str(), F_OK) == 0) return dlopen(path.c_str(), kFlags);
  }
  return dlopen(name.c_str(), kFlags);
}

Loaded load() {
  void* library = open_library();
  void* entry = library != nullptr ? dlsym(library, "fourstroke_ascend_driver") : nullptr;
  if (entry == nullptr)
    return {nullptr, concat("it needs libfourstroke_ascend, which docs/ascend-npu.md says how to build with CANN (",
                            dlerror(), ")")};
  const Driver* driver = reinterpret_cast<decltype(&fourstroke_ascend_driver)>(entry)();
  if (driver->version != kDriverVersion)
    return {nullptr, "libfourstroke_ascend is from another version of Fourstroke; build it again"};
  return {driver};
}

const Loaded& loaded() {
  static const Loaded once = load();
  return once;
}

const Driver& driver() { return *loaded().driver; }

void check(const char* failure) {
  if (failure != nullptr) fail(failure);
}

/// Fills in the part, or says why it cannot be used.
std::string find_part(Part& part) {
  if (loaded().driver == nullptr) return loaded().failure;
  if (const char* failure = driver().describe(part)) return failure;
  const int architecture = architecture_of(part.soc);
  if (architecture == 0) return concat("the NPU is an ", part.soc, "; expected a 910B, a 910C or a 950");
  if (architecture == driver().architecture) return "";
  return concat("libfourstroke_ascend is built for architecture ", driver().architecture, ", and the ", part.soc,
                " has ", architecture);
}

Part part_of(const Problem& problem) {
  Part part{problem.on_host() ? -1 : problem.device.index};
  if (const std::string reason = find_part(part); !reason.empty()) fail("backend 'ascend' cannot run here: ", reason);
  return part;
}

/// While it lives, the thread has this device. A thread that had none keeps it, since ACL cannot take it away again
/// without resetting it for all.
class NpuRuntime final : public Runtime {
 public:
  NpuRuntime(int32_t device, void* stream) : stream_(stream) { check(driver().select(device, previous_)); }
  NpuRuntime(const NpuRuntime&) = delete;
  NpuRuntime& operator=(const NpuRuntime&) = delete;

  ~NpuRuntime() override {
    for (void* allocation : allocations_) driver().release(allocation);
    if (previous_ >= 0) driver().select(previous_, previous_);
  }

  std::byte* allocate(const char* /*name*/, uint64_t bytes) override {
    void* address = nullptr;
    check(driver().allocate(bytes, address));
    return static_cast<std::byte*>(allocations_.emplace_back(address));
  }

  std::byte* upload(const char* name, std::vector<uint8_t> bytes) override {
    std::byte* address = allocate(name, bytes.size());
    check(driver().copy(address, bytes.data(), bytes.size(), true));
    return address;
  }

  /// Waits only if the kernels use memory of its own.
  void launch(const KernelPlan& plan, const KernelArguments& arguments) override {
    const char* failure = driver().launch(plan.tiling, arguments, stream_);
    const std::string reason = failure != nullptr ? failure : "";
    if (!allocations_.empty()) check(driver().synchronize(stream_));
    if (!reason.empty()) fail(reason);
  }

  std::vector<uint8_t> download(const std::byte* allocation, uint64_t bytes) override {
    std::vector<uint8_t> copy(bytes);
    check(driver().copy(copy.data(), allocation, bytes, false));
    return copy;
  }

 private:
  void* stream_;
  int32_t previous_ = -1;
  std::vector<void*> allocations_;
};

class NpuPlan final : public AscendPlan {
 public:
  NpuPlan(const Problem& problem, const Part& part, const Overrides& overrides)
      : AscendPlan(make_plan(problem, chip_of_part(part.soc, part.cores), overrides)),
        device_(part.device),
        on_host_(problem.on_host()) {}

  /// With room to move the start to a cache line.
  [[nodiscard]] std::size_t workspace_bytes() const override {
    return on_host_ || kernel_plan().workspace_bytes() == 0 ? 0 : kernel_plan().workspace_bytes() + kCacheLine;
  }

  void run(const Problem& problem, const Operands& operands, std::byte* workspace,
           Executor& /*executor*/) const override {
    if (kernel_plan().tiling.tasks == 0) return;
    NpuRuntime runtime(device_, on_host_ ? nullptr : operands.stream);
    if (on_host_) return store(execute(runtime, kernel_plan(), problem, operands), problem, operands);
    KernelArguments arguments = kernel_arguments(problem, kernel_plan().tiling, operands, workspace);
    if (workspace == nullptr && workspace_bytes() > 0)
      arguments.workspace = reinterpret_cast<uintptr_t>(runtime.allocate("workspace", workspace_bytes()));
    arguments.workspace += -arguments.workspace % kCacheLine;
    runtime.launch(kernel_plan(), arguments);
  }

 private:
  int32_t device_;
  bool on_host_;
};

}  // namespace

Backend npu_backend() {
  const auto plan = [](const Problem& problem, const Overrides& overrides, int /*workers*/) {
    return std::make_unique<NpuPlan>(problem, part_of(problem), overrides);
  };
  // The newest chip takes whatever any does. Planning asks the real one.
  return {.info = {"ascend", "never run on an NPU by this project; the same source has run on a model", ""},
          .target = "ascend",
          .memory = DeviceKind::ascend,
          .features = kFeatures,
          .limits = [](const Problem& problem) { return limits(problem, kChips.back()); },
          .plan = plan,
          .weighs_block_mask = true,
          .why_unavailable =
              [] {
                Part part;
                return find_part(part);
              }};
}

}  // namespace fourstroke::ascend
