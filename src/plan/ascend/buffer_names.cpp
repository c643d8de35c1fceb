#include "plan/ascend/buffer_names.h"

#include "core/error.h"

namespace fourstroke::ascend {

std::span<const NamedBuffer> attention_buffers() {
  using L = BufferLayout;
  static constexpr NamedBuffer kBuffers[] = {
      {"queries", &L::queries},
      {"keys_values", &L::keys_values},
      {"weights_staging", &L::weights_staging},
      {"left", &L::left},
      {"right", &L::right},
      {"results", &L::results},
      {"scores", &L::scores},
      {"weights", &L::weights},
      {"products", &L::products},
      {"inbox", &L::inbox},
      {"row_max", &L::row_max},
      {"row_sum", &L::row_sum},
      {"rescale", &L::rescale},
      {"scratch", &L::scratch},
      {"mask_inbox", &L::mask_inbox},
      {"accumulator", &L::accumulator},
      {"accumulator_inbox", &L::accumulator_inbox},
      {"outbox", &L::outbox},
      {"outbox_lse", &L::outbox_lse},
      {"query_scales", &L::query_scales},
      {"key_value_scales", &L::key_value_scales},
      {"weight_scales", &L::weight_scales},
      {"outbox_scales", &L::outbox_scales},
      {"side_inbox", &L::side_inbox},
      {"weight_steps", &L::weight_steps},
      {"widened", &L::widened},
      {"partial_out", &L::partial_out},
      {"partial_max", &L::partial_max},
      {"partial_sum", &L::partial_sum},
      {"tickets", &L::tickets},
  };
  return kBuffers;
}

std::span<const NamedBuffer> combine_buffers() {
  using L = BufferLayout;
  static constexpr NamedBuffer kBuffers[] = {
      {"combine_inbox", &L::combine_inbox},
      {"combine_inbox_state", &L::combine_inbox_state},
      {"combine_out", &L::combine_out},
      {"combine_max", &L::combine_max},
      {"combine_sum", &L::combine_sum},
      {"combine_outbox", &L::combine_outbox},
      {"combine_outbox_lse", &L::combine_outbox_lse},
      {"combine_outbox_scales", &L::combine_outbox_scales},
      {"combine_scratch", &L::combine_scratch},
  };
  return kBuffers;
}

std::span<const NamedBuffer> prepare_buffers() {
  static constexpr NamedBuffer kBuffers[] = {{"prepare_inbox", &BufferLayout::prepare_inbox},
                                             {"prepare_outbox", &BufferLayout::prepare_outbox}};
  return kBuffers;
}

std::string list_buffers(const BufferLayout& layout, Memory memory) {
  std::string list;
  for (const auto& [name, field] : attention_buffers()) {
    const Buffer& buffer = layout.*field;
    if (buffer.slots == 0 || buffer.memory != memory) continue;
    list += concat(list.empty() ? "" : ", ", name, " ", buffer.slots, " x ", buffer.slot_bytes);
  }
  return list;
}

std::string describe_overflow(const Chip& chip, const Footprint& footprint, Memory memory) {
  return concat(name_of(memory), " would need ", footprint.used(memory), " bytes and has ", chip.capacity(memory));
}

}  // namespace fourstroke::ascend
