#include "plan/ascend/layout.h"

namespace fourstroke::ascend {
namespace {

using Bytes = decltype(Footprint::bytes);

constexpr uint64_t kFloatBytes = 4;
constexpr uint32_t kPingPong = 2;

Buffer place(Bytes& used, Memory memory, uint64_t slot_bytes, uint32_t slots, uint64_t owners = 1) {
  const uint64_t step = memory == Memory::gm ? kCacheLine : kBlockBytes;
  const uint64_t padded = blocks_of(slot_bytes, step) * step;
  uint64_t& end = used.at(static_cast<size_t>(memory));
  const Buffer buffer{end, static_cast<uint32_t>(std::min<uint64_t>(padded, UINT32_MAX)), slots, memory};
  end += padded * slots * owners;
  return buffer;
}

/// What row_maxima() in kernel/rows.h needs.
uint64_t reduction_scratch(uint64_t rows, uint64_t width) {
  return rows * (width / kBlockFloats + kBlockFloats + 1) * kFloatBytes;
}

/// A block for each row, three times. A quantized output is taken eight rows at a time: its magnitudes, and then for
/// MXFP8 32 scales a row as maxima, factors and blocks.
uint64_t output_scratch(const Workload& workload, uint64_t rows) {
  const uint64_t width = workload.padded_v_dim();
  uint64_t quantizing = 0;
  if (workload.output == OutputType::mxfp8)
    quantizing = kCombineRows * (width + kBlockBytes * (2 + kBlockFloats)) * kFloatBytes;
  if (workload.output == OutputType::int8)
    quantizing = kCombineRows * width * kFloatBytes + reduction_scratch(kCombineRows, width);
  return std::max(quantizing, 3 * rows * kBlockBytes);
}

class Placer {
 public:
  Placer(const Chip& chip, const Workload& workload, const Design& design)
      : chip_(chip),
        workload_(workload),
        design_(design),
        rows_(design.padded_rows()),
        keys_(design.block_kv),
        dim_(workload.padded_dim()),
        v_dim_(workload.padded_v_dim()),
        slice_(design.slice_rows) {}

  Footprint place_all() {
    if (design_.balance == kDynamic) layout_.tickets = in_gm(sizeof(uint32_t), 1, design_.cores_used + 1);
    place_cube_side();
    place_handoff();
    place_vector_side();
    if (workload_.numbers == Numbers::mxfp8) place_mx_scales();
    if (workload_.numbers == Numbers::int8 || workload_.numbers == Numbers::antiquant) place_int8_scales();
    if (workload_.mask_bytes != 0) place_mask();
    if (workload_.numbers != Numbers::plain) place_staged_scales();
    if (design_.kv_splits > 1) place_split_kv();
    return footprint_;
  }

 private:
  Buffer in(Memory memory, uint64_t slot_bytes, uint32_t slots) {
    return place(footprint_.bytes, memory, slot_bytes, slots);
  }
  Buffer in_gm(uint64_t slot_bytes, uint32_t slots, uint64_t owners) {
    return place(footprint_.bytes, Memory::gm, slot_bytes, slots, owners);
  }

  /// For another kernel's buffers, which have UB to themselves.
  void make_room(const Bytes& other) {
    constexpr auto kUb = static_cast<size_t>(Memory::ub);
    footprint_.bytes.at(kUb) = std::max(footprint_.bytes.at(kUb), other.at(kUb));
  }

  void place_cube_side() {
    const uint64_t size = workload_.operand_bytes();
    layout_.queries = in(Memory::l1, rows_ * dim_ * size, design_.query_slots);
    layout_.keys_values = in(Memory::l1, keys_ * std::max(dim_, v_dim_) * size, design_.kv_slots);
    layout_.left = in(Memory::l0a, rows_ * design_.k_base * size, design_.l0_slots);
    layout_.right = in(Memory::l0b, size * design_.n_base * design_.k_base, design_.l0_slots);
    layout_.results = in(Memory::l0c, rows_ * design_.n_base * kFloatBytes, design_.l0c_slots);
  }

  void place_handoff() {
    const uint64_t scores = rows_ * keys_ * kFloatBytes, products = rows_ * v_dim_ * kFloatBytes;
    const uint64_t weights = rows_ * keys_ * workload_.operand_bytes() * workload_.planes();
    if (design_.handoff == kOnChip) {
      layout_.scores = in(Memory::ub, scores / design_.vector_cores, design_.score_slots);
      layout_.weights = in(Memory::l1, weights, design_.p_slots);
      layout_.products = in(Memory::ub, products / design_.vector_cores, design_.pv_slots);
      return;
    }
    layout_.scores = in_gm(scores, design_.score_slots, design_.cores_used);
    layout_.weights = in_gm(weights, design_.p_slots, design_.cores_used);
    layout_.products = in_gm(products, design_.pv_slots, design_.cores_used);
    layout_.weights_staging = in(Memory::l1, weights, design_.kv_slots);
    layout_.inbox = in(Memory::ub, std::max(scores, products) / rows_ * slice_, kPingPong);
  }

  [[nodiscard]] uint64_t widened_elements() const {
    const auto of = [&](uint64_t width) { return widened_rows(design_.block_kv, width) * width; };
    return workload_.numbers == Numbers::antiquant ? std::max(of(dim_), of(v_dim_)) : 0;
  }

  /// The steps of a slice follow each other, so the one that needs most decides.
  [[nodiscard]] uint64_t scratch_bytes() const {
    const uint64_t scores = slice_ * keys_, floats = scores * kFloatBytes;
    uint64_t bytes =
        std::max(output_scratch(workload_, slice_), slice_ * kBlockBytes + reduction_scratch(slice_, keys_));
    const auto need = [&](bool applies, uint64_t more) { bytes = std::max(bytes, applies ? more : 0); };
    // The 910B takes the slice in one pass if it has this much.
    need(design_.softmax == kSoftmaxApi, std::max<uint64_t>(softmax_scratch_bytes(chip_, slice_, 256, true),
                                                            slice_ * (kBlockFloats + kLanes) * kFloatBytes));
    need(workload_.softcap != 0, workload_.softcap <= kQuickSoftcap ? floats : 2 * floats);
    need(workload_.mask_bytes != 0, floats + scores * kElementBytes);
    need(workload_.numbers == Numbers::mxfp8, scores / kMxBlock * (2 + kBlockFloats) * kFloatBytes);
    need(workload_.numbers == Numbers::int8 || workload_.numbers == Numbers::antiquant,
         floats + reduction_scratch(slice_, keys_));
    need(true, widened_elements() * (kElementBytes + kFloatBytes));
    return bytes;
  }

  void place_vector_side() {
    const uint64_t own_rows = design_.core_rows(), float_row = v_dim_ * kFloatBytes;
    layout_.row_max = in(Memory::ub, own_rows * kBlockBytes, design_.state_slots);
    layout_.row_sum = in(Memory::ub, own_rows * kBlockBytes, design_.state_slots);
    layout_.rescale = in(Memory::ub, own_rows * kBlockBytes, design_.rescale_slots);
    layout_.scratch = in(Memory::ub, scratch_bytes(), 1);
    if (design_.o_acc == kInUb) {
      layout_.accumulator = in(Memory::ub, own_rows * float_row, 1);
    } else {
      layout_.accumulator = in_gm(own_rows * float_row, design_.vector_cores, design_.cores_used);
      layout_.accumulator_inbox = in(Memory::ub, slice_ * float_row, kPingPong);
    }
    const bool sends_floats = design_.o_acc == kInGm || design_.kv_splits > 1;
    const uint64_t row = std::max(keys_ * workload_.operand_bytes() * workload_.planes(),
                                  sends_floats ? float_row : v_dim_ * workload_.out_bytes());
    layout_.outbox = in(Memory::ub, std::max(slice_ * row, widened_elements() * kElementBytes), design_.outbox_slots);
    // A partial result has a maximum and a sum in the place of the lse.
    layout_.outbox_lse = in(Memory::ub, slice_ * kBlockBytes * (design_.kv_splits > 1 ? 2 : 1), design_.outbox_slots);
    if (workload_.numbers == Numbers::mxfp8 || workload_.output >= OutputType::mxfp8) {
      layout_.outbox_scales =
          in(Memory::ub, slice_ * std::max<uint64_t>(keys_ / kMxBlock, kBlockBytes), design_.outbox_slots);
    }
  }

  void place_mx_scales() {
    layout_.query_scales = in(Memory::l1, rows_ * dim_ / kMxBlock, design_.query_slots);
    layout_.key_value_scales = in(Memory::l1, keys_ * std::max(dim_, v_dim_) / kMxBlock, design_.kv_slots);
    layout_.weight_scales = in(Memory::l1, rows_ * keys_ / kMxBlock, design_.p_slots);
  }

  /// All that comes in from GM shares the event ids of one pair of pipes. `rings` are still to be placed.
  [[nodiscard]] uint32_t inbound_slots(uint32_t rings) const {
    const uint32_t taken = layout_.inbox.slots + layout_.accumulator_inbox.slots + layout_.side_inbox.slots;
    return std::min(kPingPong, (kEventIds - taken) / rings);
  }

  void place_int8_scales() {
    const uint64_t own_rows = design_.core_rows();
    uint64_t incoming = std::max(2 * keys_ + own_rows * (kBlockFloats + 1), v_dim_) * kFloatBytes;
    if (workload_.numbers == Numbers::antiquant) {
      incoming = std::max(incoming, widened_elements() + dim_ * kFloatBytes);
      layout_.widened = in_gm(keys_ * (dim_ + (workload_.latent ? 0 : v_dim_)) * kElementBytes,
                              v0_lead(workload_) + design_.schedule().v2_lag + 1, design_.cores_used);
    }
    layout_.side_inbox = in(Memory::ub, incoming, inbound_slots(workload_.mask_bytes != 0 ? 2 : 1));
    layout_.weight_steps = in(Memory::ub, own_rows * kBlockBytes, design_.rescale_slots);
  }

  /// A run may bring a mask of another type, so there is room for the widest.
  void place_mask() { layout_.mask_inbox = in(Memory::ub, slice_ * keys_ * kFloatBytes, inbound_slots(1)); }

  void place_staged_scales() {
    const bool mx = workload_.numbers == Numbers::mxfp8;
    const uint64_t heads = uint64_t{workload_.batch} * workload_.kv_heads;
    ScaleLayout& scales = footprint_.scales;
    const bool packed_keys = workload_.packed && !workload_.paged();
    scales.tiles = packed_keys ? 0 : blocks_of(workload_.most_keys, keys_);
    scales.all_tiles = packed_keys ? first_block(workload_.batch, workload_.kv_tokens, design_.block_kv)
                                   : uint64_t{workload_.batch} * scales.tiles;
    const uint64_t tiles = workload_.kv_heads * scales.all_tiles;
    if (workload_.numbers != Numbers::antiquant)
      scales.queries = in_gm(rows_ * (mx ? dim_ / kMxBlock : kFloatBytes), 1, design_.row_blocks(workload_));
    scales.keys = in_gm(keys_ * (mx ? dim_ / kMxBlock : kFloatBytes), 1, tiles);
    scales.values = in_gm(keys_ * (mx ? v_dim_ / kMxBlock : kFloatBytes), 1, tiles);
    if (workload_.key_columns) scales.key_columns = in_gm(dim_ * kFloatBytes, 1, heads);
    if (workload_.value_columns) scales.value_columns = in_gm(v_dim_ * kFloatBytes, 1, heads);

    // Each scale passes through a block of its own, and through two if it is widened. Only the latency matters.
    Bytes own{};
    layout_.prepare_inbox = place(own, Memory::ub, uint64_t{kStagedRuns} * kBlockBytes, kEventIds);
    layout_.prepare_outbox = place(own, Memory::ub, uint64_t{2} * kStagedRuns * kBlockBytes, kEventIds);
    make_room(own);
  }

  void place_split_kv() {
    const uint64_t tasks = design_.row_blocks(workload_) * design_.kv_splits;
    const uint64_t slice = kCombineRows * v_dim_ * kFloatBytes;
    layout_.partial_out = in_gm(rows_ * v_dim_ * kFloatBytes, 1, tasks);
    layout_.partial_max = in_gm(rows_ * kBlockBytes, 1, tasks);
    layout_.partial_sum = in_gm(rows_ * kBlockBytes, 1, tasks);

    // The splits of a slice are small, so more of them are on their way at once if they are narrow.
    constexpr uint64_t kState = uint64_t{kCombineRows} * kBlockBytes;
    const auto slots = static_cast<uint32_t>(std::clamp<uint64_t>(65536 / slice, kPingPong, kEventIds));
    Bytes own{};
    layout_.combine_inbox = place(own, Memory::ub, slice, slots);
    layout_.combine_inbox_state = place(own, Memory::ub, 2 * kState, slots);
    layout_.combine_out = place(own, Memory::ub, slice, 1);
    layout_.combine_max = place(own, Memory::ub, kState, 1);
    layout_.combine_sum = place(own, Memory::ub, kState, 1);
    layout_.combine_outbox = place(own, Memory::ub, slice, 1);
    layout_.combine_outbox_lse = place(own, Memory::ub, kState, 1);
    layout_.combine_outbox_scales = place(own, Memory::ub, kState, 1);
    layout_.combine_scratch = place(own, Memory::ub, output_scratch(workload_, kCombineRows), 1);
    make_room(own);
  }

  const Chip& chip_;
  const Workload& workload_;
  const Design& design_;
  uint64_t rows_, keys_, dim_, v_dim_, slice_;
  Footprint footprint_;
  BufferLayout& layout_ = footprint_.layout;
};

}  // namespace

std::optional<Memory> Footprint::overflow(const Chip& chip) const {
  for (const Memory memory : kLocalMemories) {
    if (used(memory) > chip.capacity(memory)) return memory;
  }
  return std::nullopt;
}

Footprint lay_out(const Chip& chip, const Workload& workload, const Design& design) {
  return Placer(chip, workload, design).place_all();
}

TilingData tiling_of(const Workload& workload, const Design& design, const Footprint& footprint) {
  TilingData tiling;
  tiling.batch = workload.batch;
  tiling.kv_heads = workload.kv_heads;
  tiling.group = workload.group;
  tiling.head_dim = workload.head_dim;
  tiling.rope_dim = workload.rope_dim;
  tiling.v_head_dim = workload.v_head_dim;
  tiling.rope_column = workload.rope_column();
  tiling.padded_dim = workload.padded_dim();
  tiling.padded_v_dim = workload.padded_v_dim();
  tiling.numbers = workload.numbers;
  tiling.bfloat16 = workload.bfloat16;
  tiling.output = workload.output;
  tiling.scale = workload.scale;
  tiling.softcap = workload.softcap;
  tiling.packed = workload.packed;
  tiling.q_tokens = workload.q_tokens;
  tiling.kv_tokens = workload.kv_tokens;
  tiling.most_queries = workload.most_queries;
  tiling.most_keys = workload.most_keys;
  tiling.pool_pages = workload.pool_pages;
  tiling.has_q_offset = workload.has_q_offset;
  tiling.q_offset = workload.q_offset;
  tiling.block_rows = workload.block_rows;
  tiling.block_keys = workload.block_keys;
  tiling.latent = workload.latent;
  tiling.position = workload.rule;

  tiling.row_step = design.row_step;
  tiling.block_q = design.block_q;
  tiling.block_kv = design.block_kv;
  tiling.heads_per_task = design.heads_per_task;
  tiling.k_base = design.k_base;
  tiling.n_base = design.n_base;
  tiling.slice_rows = design.slice_rows;
  tiling.vector_cores = design.vector_cores;
  tiling.kv_splits = design.kv_splits;
  tiling.score_stride = design.block_kv;
  tiling.product_stride = workload.padded_v_dim();
  tiling.softmax_by_api = design.softmax == kSoftmaxApi;
  tiling.head_blocks = blocks_of(workload.group, design.heads_per_task);
  tiling.cores = design.cores_used;
  tiling.tasks = design.row_blocks(workload) * design.kv_splits;
  tiling.balance = static_cast<Balance>(design.balance - kZigzag);
  tiling.schedule = design.schedule();
  tiling.schedule.v0_lead = v0_lead(workload);
  tiling.layout = footprint.layout;
  tiling.scales = footprint.scales;
  return tiling;
}

}  // namespace fourstroke::ascend
