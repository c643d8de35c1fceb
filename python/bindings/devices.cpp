#include "devices.h"

#include <bit>

namespace fourstroke::python {

nb::dict with_lists_uploaded(nb::handle q, const nb::dict& keywords) {
  const nb::object like = framework_of(q);
  return nb::cast<nb::dict>(ask_framework(like, "upload_lists", like, keywords));
}

void* stream_of(nb::handle array, const Tensor& view) {
  return view.device == kHost ? nullptr
                              : std::bit_cast<void*>(nb::cast<std::uintptr_t>(ask_framework(array, "stream", array)));
}

void run_plan(const Plan& plan, Arrays& arrays, nb::handle q, const std::array<Operand, 3>& inputs,
              const Outputs& outputs, Arguments& arguments) {
  if (inputs[0].device == kHost) {
    return run_interruptibly([&] { plan.run_with(inputs[0], inputs[1], inputs[2], outputs, arguments); });
  }
  const nb::object like = framework_of(q);
  Outputs queued = outputs;
  queued.stream = stream_of(like, inputs[0]);
  // This is freed before the kernels run. The framework's allocator gives it only to later work on the same stream.
  const std::size_t bytes = plan.workspace_bytes();
  const Tensor form(nullptr, DType::uint8, {static_cast<int64_t>(bytes)});
  arguments.workspace = {static_cast<std::byte*>(bytes > 0 ? arrays.create(like, form).second.data : nullptr), bytes};
  const Unlocked unlocked;
  plan.run_with(inputs[0], inputs[1], inputs[2], queued, arguments);
}

}  // namespace fourstroke::python
