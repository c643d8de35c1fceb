#include "plan/ascend/layout.h"

namespace fourstroke::ascend {
namespace {

using Bytes = decltype(Footprint::bytes);

constexpr uint32_t kFloatBytes = 4;
constexpr uint32_t kPingPong = 2;

Buffer place(Bytes& used, Memory memory, uint64_t slot_bytes, uint32_t slots, uint64_t owners = 1) {
  constexpr int64_t kCacheLine = 512;  // Of L2. Slots that share no line never stall each other.
  const uint64_t padded = round_up(static_cast<int64_t>(slot_bytes), memory == Memory::gm ? kCacheLine : kBlockBytes);
  uint64_t& end = used.at(static_cast<size_t>(memory));
  const Buffer buffer{end, static_cast<uint32_t>(std::min<uint64_t>(padded, UINT32_MAX)), slots, memory};
  end += padded * slots * owners;
  return buffer;
}

void place_cube_side(Footprint& footprint, const Workload& workload, const Design& design) {
  auto& [layout, used] = footprint;
  const uint64_t rows = design.padded_rows();
  const uint64_t widest = std::max(workload.padded_dim(), workload.padded_v_dim());
  layout.queries = place(used, Memory::l1, rows * workload.padded_dim() * kElementBytes, design.query_slots);
  layout.keys_values = place(used, Memory::l1, design.block_kv * widest * kElementBytes, design.kv_slots);
  layout.left = place(used, Memory::l0a, rows * design.k_base * kElementBytes, design.l0_slots);
  layout.right = place(used, Memory::l0b, uint64_t{design.n_base} * design.k_base * kElementBytes, design.l0_slots);
  layout.results = place(used, Memory::l0c, rows * design.n_base * kFloatBytes, design.l0c_slots);
}

void place_handoff(Footprint& footprint, const Workload& workload, const Design& design) {
  auto& [layout, used] = footprint;
  const uint64_t rows = design.padded_rows();
  const uint64_t scores = rows * design.block_kv * kFloatBytes;
  const uint64_t weights = rows * design.block_kv * kElementBytes;
  const uint64_t products = rows * workload.padded_v_dim() * kFloatBytes;
  if (design.handoff == kOnChip) {
    layout.scores = place(used, Memory::ub, scores / kVectorCores, design.score_slots);
    layout.weights = place(used, Memory::l1, weights, design.p_slots);
    layout.products = place(used, Memory::ub, products / kVectorCores, design.pv_slots);
    return;
  }
  layout.scores = place(used, Memory::gm, scores, design.score_slots, design.cores_used);
  layout.weights = place(used, Memory::gm, weights, design.p_slots, design.cores_used);
  layout.products = place(used, Memory::gm, products, design.pv_slots, design.cores_used);
  layout.weights_staging = place(used, Memory::l1, weights, design.kv_slots);
  layout.inbox = place(used, Memory::ub, std::max(scores, products) / rows * design.chunk_rows, kPingPong);
}

void place_vector_side(Footprint& footprint, const Chip& chip, const Workload& workload, const Design& design) {
  auto& [layout, used] = footprint;
  const uint64_t half = design.half_rows();
  const uint32_t chunk = design.chunk_rows;
  const uint64_t float_row = uint64_t{workload.padded_v_dim()} * kFloatBytes;
  layout.row_max = place(used, Memory::ub, half * kBlockBytes, design.state_slots);
  layout.row_sum = place(used, Memory::ub, half * kBlockBytes, design.state_slots);
  layout.rescale = place(used, Memory::ub, half * kBlockBytes, design.rescale_slots);

  // Enough for a ragged last tile too, and for the 910B to take the chunk in one pass.
  const uint32_t scratch = std::max({softmax_scratch_bytes(chip, chunk, design.block_kv, false),
                                     softmax_scratch_bytes(chip, chunk, std::min(design.block_kv, 256U), false),
                                     chunk * (kBlockFloats + kLanes) * kFloatBytes});
  layout.softmax_scratch = place(used, Memory::ub, scratch, 1);

  if (design.o_acc == kInUb) {
    layout.accumulator = place(used, Memory::ub, half * float_row, 1);
  } else {
    layout.accumulator = place(used, Memory::gm, half * float_row, kVectorCores, design.cores_used);
    layout.accumulator_inbox = place(used, Memory::ub, chunk * float_row, kPingPong);
  }
  const bool sends_floats = design.o_acc == kInGm || design.kv_splits > 1;
  const uint64_t outgoing_row =
      std::max<uint64_t>(uint64_t{design.block_kv} * kElementBytes, float_row / (sends_floats ? 1 : 2));
  layout.outbox = place(used, Memory::ub, chunk * outgoing_row, kPingPong);
  layout.outbox_lse = place(used, Memory::ub, uint64_t{chunk} * kBlockBytes, kPingPong);
}

void place_split_kv(Footprint& footprint, const Workload& workload, const Design& design) {
  auto& [layout, used] = footprint;
  const uint64_t tasks = design.row_blocks(workload) * design.kv_splits;
  const uint64_t rows = design.padded_rows();
  const uint64_t float_row = uint64_t{workload.padded_v_dim()} * kFloatBytes;
  layout.partial_out = place(used, Memory::gm, rows * float_row, 1, tasks);
  layout.partial_lse = place(used, Memory::gm, rows * kBlockBytes, 1, tasks);

  constexpr uint64_t kState = uint64_t{kCombineRows} * kBlockBytes;
  Bytes own{};
  layout.combine_inbox = place(own, Memory::ub, kCombineRows * float_row, kPingPong);
  layout.combine_inbox_lse = place(own, Memory::ub, kState, kPingPong);
  layout.combine_out = place(own, Memory::ub, kCombineRows * float_row, 1);
  layout.combine_max = place(own, Memory::ub, kState, 1);
  layout.combine_sum = place(own, Memory::ub, kState, 1);
  layout.combine_outbox = place(own, Memory::ub, kCombineRows * float_row / 2, kPingPong);
  layout.combine_outbox_lse = place(own, Memory::ub, kState, kPingPong);
  uint64_t& ub = used.at(static_cast<size_t>(Memory::ub));
  ub = std::max(ub, own.at(static_cast<size_t>(Memory::ub)));
}

}  // namespace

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
      {"softmax_scratch", &L::softmax_scratch},
      {"accumulator", &L::accumulator},
      {"accumulator_inbox", &L::accumulator_inbox},
      {"outbox", &L::outbox},
      {"outbox_lse", &L::outbox_lse},
      {"partial_out", &L::partial_out},
      {"partial_lse", &L::partial_lse},
  };
  return kBuffers;
}

std::span<const NamedBuffer> combine_buffers() {
  using L = BufferLayout;
  static constexpr NamedBuffer kBuffers[] = {
      {"combine_inbox", &L::combine_inbox},
      {"combine_inbox_lse", &L::combine_inbox_lse},
      {"combine_out", &L::combine_out},
      {"combine_max", &L::combine_max},
      {"combine_sum", &L::combine_sum},
      {"combine_outbox", &L::combine_outbox},
      {"combine_outbox_lse", &L::combine_outbox_lse},
  };
  return kBuffers;
}

std::optional<Memory> Footprint::overflow(const Chip& chip) const {
  for (const Memory memory : kLocalMemories) {
    if (used(memory) > chip.capacity(memory)) return memory;
  }
  return std::nullopt;
}

Footprint lay_out(const Chip& chip, const Workload& workload, const Design& design) {
  Footprint footprint;
  place_cube_side(footprint, workload, design);
  place_handoff(footprint, workload, design);
  place_vector_side(footprint, chip, workload, design);
  if (design.kv_splits > 1) place_split_kv(footprint, workload, design);
  return footprint;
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
