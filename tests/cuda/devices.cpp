#include "devices.h"

#include "api/call.h"
#include "core/tables.h"
#include "cuda/backend.h"
#include "emulated_devices.h"
#include "support/random.h"

#ifdef FOURSTROKE_HAS_CUDA
#include "cuda/check.h"
#endif

namespace fourstroke::test {
namespace {

/// Other devices, with at most FOURSTROKE_TEST_SMS SMs.
class CappedDevices final : public cuda::Devices {
 public:
  explicit CappedDevices(const Devices& devices) : devices_(devices) {}

  [[nodiscard]] cuda::Chip chip(int device) const override {
    cuda::Chip chip = devices_.chip(device);
    const char* text = std::getenv("FOURSTROKE_TEST_SMS");
    const int most = text != nullptr ? std::atoi(text) : chip.sms;
    if (most < 1) fail("FOURSTROKE_TEST_SMS is '", text, "'; expected a number from 1");
    return most < chip.sms ? with_sms(chip, most) : chip;
  }
  [[nodiscard]] std::string unavailable() const override { return devices_.unavailable(); }
  void run(int device, const cuda::Plan& plan, cuda::Launch launch) const override {
    devices_.run(device, plan, launch);
  }
  void merge(int device, const cuda::MergeParams& params, void* stream) const override {
    devices_.merge(device, params, stream);
  }
  void write_kv(int device, const cuda::WriteParams& params, void* stream) const override {
    devices_.write_kv(device, params, stream);
  }

 private:
  const Devices& devices_;
};

/// It starts out poisoned. On the emulator too, the host faults if it touches it.
std::shared_ptr<std::byte> device_memory(std::size_t bytes) {
#ifdef FOURSTROKE_HAS_CUDA
  if (on_a_gpu()) {
    void* memory = nullptr;
    cuda::check("cudaMalloc", cudaMalloc(&memory, std::max<std::size_t>(bytes, 1)));
    cuda::check("cudaMemset",
                cudaMemset(memory, std::to_integer<int>(kPoison), std::min(bytes, cuda::emulator::kMostPoisonedBytes)));
    return {static_cast<std::byte*>(memory), [](std::byte* first) { EXPECT_EQ(cudaFree(first), cudaSuccess); }};
  }
#endif
  const std::shared_ptr<std::byte> memory = cuda::emulator::allocate(bytes);
  return {memory, std::bit_cast<std::byte*>(std::bit_cast<std::uintptr_t>(memory.get()) | cuda::emulator::kDeviceOnly)};
}

/// In bytes from the first element.
Range reach_of(const Tensor& tensor) {
  Range reach{0, size_of(tensor.dtype)};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 0) return {};
    const int64_t step = tensor.strides[axis] * size_of(tensor.dtype);
    (step < 0 ? reach.begin : reach.end) += (tensor.shape[axis] - 1) * step;
  }
  return reach;
}

/// Gaps are copied too, so that a write into one shows; but not those of a sparse mapping.
void copy_like(const Tensor& like, const void* from, void* to, int axis = 0) {
  Tensor rest = like;
  std::fill_n(rest.shape.begin(), axis, 1);
  const auto* source = static_cast<const std::byte*>(from);
  auto* target = static_cast<std::byte*>(to);
  if (const Range reach = reach_of(rest); reach.size() <= int64_t{cuda::emulator::kMostPoisonedBytes}) {
    copy_bytes(source + reach.begin, target + reach.begin, reach.size());
    return;
  }
  for (int64_t n = 0; n < like.shape[axis]; ++n) {
    const int64_t offset = n * like.strides[axis] * size_of(like.dtype);
    copy_like(like, source + offset, target + offset, axis + 1);
  }
}

Result run_in_turn(const Inputs& inputs, const Overrides& overrides, bool with_lse) {
  // Counted within each test, so that one that fails does so alone too.
  static const testing::TestInfo* test = nullptr;
  static std::uint64_t runs = 0;
  const testing::TestInfo* current = testing::UnitTest::GetInstance()->current_test_info();
  runs = std::exchange(test, current) == current ? runs + 1 : 1;
  const WithSettings settings({static_cast<cuda::emulator::Timing>(runs % 3), runs});
  return DeviceCall(inputs, with_lse).run(overrides);
}

}  // namespace

bool on_a_gpu() {
  const char* name = std::getenv("FOURSTROKE_TEST_DEVICE");
  if (name == nullptr) return false;
  if (std::string_view(name) != "cuda") fail("FOURSTROKE_TEST_DEVICE is '", name, "'; expected 'cuda', or nothing");
  static const std::string reason = cuda::real_devices().unavailable();
  if (!reason.empty()) fail("FOURSTROKE_TEST_DEVICE is 'cuda', but ", reason);
  return true;
}

bool has_hopper() { return !on_a_gpu() || cuda::real_devices().chip(0).architecture == 90; }

const Backend& cuda_backend() {
  static const EmulatedDevices emulated;
  static const CappedDevices devices(on_a_gpu() ? cuda::real_devices() : emulated);
  static const Backend backend = cuda::backends(devices).front();
  return backend;
}

Subject cuda_subject(const char* kernel) {
  return {.backend = &cuda_backend(),
          .overrides = {{"kernel", kernel}},
          .any_strides = std::string_view(kernel) != "hopper",
          .run_on_device = run_in_turn};
}

void copy_bytes(const void* from, void* to, std::size_t bytes) {
  if (bytes == 0) return;
#ifdef FOURSTROKE_HAS_CUDA
  // Tests queue their kernels on the default stream, so this waits for them and reports their faults.
  if (on_a_gpu()) return cuda::check("cudaMemcpy", cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
#endif
  const auto on_host = [](const void* address) {
    return std::bit_cast<void*>(std::bit_cast<std::uintptr_t>(address) & ~cuda::emulator::kDeviceOnly);
  };
  std::memcpy(on_host(to), on_host(from), bytes);
}

template <class AnyTensor>
void DeviceCopies::move_to_device(AnyTensor& tensor) {
  const Range reach = reach_of(tensor);
  void*& copy = copies_[tensor.data];
  if (copy == nullptr) {
    copy = memory_.emplace_back(device_memory(reach.size())).get() - reach.begin;
    copy_like(tensor, tensor.data, copy);
  }
  tensor.data = copy;
  tensor.device = 0;
}

Operand DeviceCopies::copy_of(Operand operand) {
  move_to_device(operand);
  if (operand.quantized) for_each_array(*operand.quantized, [&](Tensor& array) { move_to_device(array); });
  return operand;
}

void DeviceCopies::copy_back(const MutableTensor& tensor) const {
  copy_like(tensor, copies_.at(tensor.data), tensor.data);
}

DeviceCall::DeviceCall(const Inputs& inputs, bool with_lse) : options(inputs.options), inputs_(inputs) {
  q = copy_of(inputs.operand(Role::q));
  k = copy_of(inputs.operand(Role::k));
  v = copy_of(inputs.operand(Role::v));
  const auto move = [&](const char* /*name*/, std::optional<Tensor>& tensor) {
    if (tensor) move_to_device(*tensor);
  };
  for (auto* lengths : {&options.cu_seqlens_q, &options.cu_seqlens_k, &options.kv_lens, &options.kv_starts})
    move("", *lengths);
  if (auto* offsets = std::get_if<Tensor>(&options.q_offset)) move_to_device(*offsets);
  for_each_table(move, options);
  const Result poisoned(inputs);
  outputs = poisoned.outputs();
  move_to_device(outputs.out);
  if (!with_lse) outputs.lse.reset();
  if (outputs.lse) move_to_device(*outputs.lse);
  forget_originals();
}

Result DeviceCall::run(const Overrides& overrides) const {
  const Call call(make_problem(q, k, v, options), cuda_backend(), executor_of(options), overrides);
  const std::size_t bytes = call.plan().workspace_bytes();
  const std::size_t skew = inputs_.scramble % 64;
  const auto workspace = device_memory(skew + bytes);
  call.run(bind(call.problem(), q, k, v, outputs, arguments_of(options, q.location())), executor_of(options),
           std::span(workspace.get() + skew, bytes));
  return result();
}

void DeviceCall::spoil_lengths(std::uint64_t seed) const {
  Random random(hash(seed, 'l'));
  const auto spoil = [&](const char* /*name*/, const std::optional<Tensor>& given) {
    if (!given) return;
    const Tensor& table = *given;
    const Range reach = reach_of(table);
    std::vector<std::byte> bytes(reach.size());
    Array values;
    static_cast<MutableTensor&>(values) = std::bit_cast<MutableTensor>(table);
    values.data = bytes.data() - reach.begin;
    copy_like(table, table.data, values.data);
    const double limit = table.dtype == DType::int32 ? 0x1p31 - 1 : 0x1p63 - 1024;
    std::ignore = values.filled([&](const Index& i) {
      return random.pick({values.get(i), values.get(i), -1.0, 0.0, values.get(i) + 9, 1e3, limit, -limit});
    });
    copy_like(table, values.data, const_cast<void*>(table.data));
  };
  const Arguments arguments = arguments_of(options, q.location());
  for_each_length(spoil, arguments);
  spoil("", options.block_table);
}

Result DeviceCall::result() const {
  Result result(inputs_);
  copy_like(result.out, outputs.out.data, result.out.data);
  if (outputs.lse) copy_like(result.lse, outputs.lse->data, result.lse.data);
  EXPECT_TRUE(result.out.gaps_untouched() && result.lse.gaps_untouched());
  return result;
}

std::vector<Subject> subjects() {
  std::vector<Subject> all{cuda_subject("prefill"), cuda_subject("decode"), cuda_subject("latent")};
  if (has_hopper()) all.push_back(cuda_subject("hopper"));
  return all;
}

}  // namespace fourstroke::test
