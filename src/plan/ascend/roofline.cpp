#include "plan/ascend/roofline.h"

#include <cmath>
#include <numeric>

#include "core/range.h"
#include "plan/ascend/layout.h"
#include "plan/ascend/tile_costs.h"

namespace fourstroke::ascend {
namespace {

/// The tasks of a design: the mean one, and how many of those the busiest core's are worth.
struct Load {
  double tasks, tiles, keys;
  double busiest_core;
  double fullest_tile;  ///< The keys of the longest task's first tile.
};

/// The share of the tiles in which the block mask leaves anything, if its blocks are independent.
double live_share(const Workload& workload, const Design& design) {
  if (workload.block_rows == 0) return 1;
  const auto covered = [](uint32_t tile, uint32_t block) {
    return 1.0 * (tile + block - std::gcd(tile, block)) / block;
  };
  const double blocks = (workload.blocks_by_row ? covered(design.block_q, workload.block_rows) : 1) *
                        covered(design.block_kv, workload.block_keys) *
                        (workload.blocks_by_head ? design.heads_per_task : 1);
  return 1 - std::pow(1 - workload.block_density, blocks);
}

/// What each block of a sequence's queries costs, late ones first, in keys. A tile and a task each cost as much as
/// some.
std::vector<double> block_weights(const Workload& workload, const Design& design) {
  constexpr double kKeysForATile = 48, kKeysForATask = 96;
  TilingData tiling;
  tiling.position = workload.rule;
  tiling.block_kv = design.block_kv;
  tiling.kv_splits = 1;
  std::vector<double> weights;
  Task task;
  task.valid = {0, workload.most_keys};
  for (uint32_t first = pad(workload.q_len, design.block_q); first > 0;) {
    first -= design.block_q;
    task.tokens = std::min(design.block_q, workload.q_len - first);
    task.position = first + (workload.has_q_offset ? workload.q_offset : int64_t{workload.most_keys} - workload.q_len);
    assign_keys(tiling, task);
    const uint32_t tiles = task.end_tile - task.first_tile;
    const double keys =
        tiles == 0 ? 0
                   : (tiles - 1.0) * design.block_kv + pad(keys_of_tile(tiling, task, task.end_tile - 1).count, kLanes);
    const double rows = pad(task.tokens * design.heads_per_task, design.row_step);
    weights.push_back((keys + tiles * kKeysForATile + design.kv_splits * kKeysForATask) * (rows + kLanes));
  }
  return weights;
}

/// Deals the tasks of sequences of one length as the kernel does. Returns the busiest core's, in mean tasks.
double deal(const Workload& workload, const Design& design, uint64_t tasks) {
  const std::vector<double> weights = block_weights(workload, design);
  const uint64_t per_block = design.kv_splits * blocks_of(workload.group, design.heads_per_task);
  std::vector<double> cores(design.cores_used);
  size_t block = 0, place = 0, repeat = 0;
  for (bool backwards = false; tasks > 0; --tasks) {
    const size_t core = design.balance == kDynamic ? std::min_element(cores.begin(), cores.end()) - cores.begin()
                        : backwards                ? cores.size() - 1 - place
                                                   : place;
    cores[core] += weights[block];
    if (++repeat == per_block) repeat = 0, block = block + 1 == weights.size() ? 0 : block + 1;
    if (++place == cores.size()) place = 0, backwards = design.balance == kZigzag && !backwards;
  }
  const double mean = std::accumulate(weights.begin(), weights.end(), 0.0) / static_cast<double>(weights.size());
  return *std::max_element(cores.begin(), cores.end()) / mean;
}

Load load_of(const Workload& workload, const Design& design) {
  const auto tasks = static_cast<double>(live_row_blocks(workload, design) * design.kv_splits);
  const double spread = workload.edges() * (design.block_q - 1) / 2.0;
  const bool slides = workload.slides();
  // A run of keys that starts or ends at random within a tile wastes half of it.
  const auto waste = [&](uint32_t step) { return (step - std::gcd(design.block_q, step)) / 2.0; };
  const double before = (slides ? waste(design.block_kv) : 0) + (workload.rule.keep_first > 0 ? kLanes : 0);
  const double longest = workload.longest_keys + (slides ? spread + before : 0);
  const double seen = std::min(longest, workload.mean_keys + spread + before);
  const bool even = seen >= longest && !slides;
  const double most_tiles = std::ceil(longest / design.block_kv);
  const double kept_tile = workload.rule.keep_first > 0 ? 1 - 1.0 * kLanes / design.block_kv : 0;
  const double tiles =
      even ? most_tiles
           : std::clamp((seen + waste(design.block_kv)) / design.block_kv + kept_tile, 1.0, most_tiles + 1);
  const double keys = even ? pad(workload.longest_keys, kLanes) : std::max<double>(seen + waste(kLanes), kLanes);
  const double share = live_share(workload, design) / design.kv_splits;

  const double rounds = tasks / design.cores_used;
  const double heaviest = std::max(longest / std::max(seen, 1.0),
                                   std::ceil(most_tiles / design.kv_splits) * design.kv_splits / std::max(tiles, 1.0));
  double busiest = std::ceil(rounds) * heaviest;
  // Planning must stay quick, and over many rounds the loads even out.
  const double few_rounds = design.balance == kDynamic ? 12 : 128;
  const bool alike = workload.q_lens.size() == 1 && !workload.mixed_lengths && workload.block_rows == 0;
  if (alike && rounds <= few_rounds && workload.q_len > design.block_q) {
    busiest = deal(workload, design, static_cast<uint64_t>(tasks));
  } else if (design.balance == kDynamic) {
    // The last task to be drawn is one of the lighter ones, and on average the others are half through theirs.
    const double lightest = even && workload.block_rows == 0 ? 1 : std::max(2 - heaviest, 0.5);
    busiest = std::min(busiest, std::max(heaviest, rounds + lightest));
  } else if (!even) {
    // Zigzag pairs long tasks with short ones. Dealt in turn, the first core gets the longer of each round.
    const double per_head = tasks / workload.batch / workload.kv_heads;
    const double step = 2 * (heaviest - 1) * std::min(1.0, design.cores_used / per_head);
    // Sequences of different lengths fall to the cores by chance.
    const double by_chance = workload.mixed_lengths ? (std::min(heaviest, 2.0) - 1) * std::sqrt(rounds) : 0;
    const double excess = (design.balance == kZigzag ? step / 4 : step * rounds / 2) + by_chance;
    busiest = std::min(
        busiest, std::max(heaviest, rounds + excess + (std::ceil(rounds) - rounds) * (2 - std::min(heaviest, 2.0))));
  }
  return {tasks, tiles * share, keys * share, busiest,
          std::min<double>(pad(static_cast<uint32_t>(longest), kLanes), design.block_kv)};
}

/// The least cycles from one tile to the next that the slots allow: a slot is not free until its user is done.
double round_trip(const Chip& chip, const Workload& workload, const Design& design, const TileCosts& tile) {
  const Schedule schedule = design.schedule();
  const double to_v1 = tile.c1.way() + tile.scores_in;
  const double to_c2 = tile.v1 + tile.weights_across;
  const double to_v2 = tile.c2.way() + tile.products_in;
  const double in_l0 = tile.c1.cube + tile.c2.cube;
  const double load = tile.load + (workload.latent ? 1 : 2) * kLatencyCycles;
  const double in_cube = std::max(in_l0, tile.c1.feed + tile.c2.feed);
  // The slots of the latent tiles between C1 and C2 are of no use for loading ahead.
  const double spare_slots = workload.latent ? std::max(1.0, 1.0 * design.kv_slots - schedule.c2_lag) : design.kv_slots;
  const double stores = design.handoff == kInGm ? (tile.c1.base_blocks + tile.c2.base_blocks) * kLatencyCycles : 0;
  // One pipe takes both results out of L0C, in order. While PV waits for its slot, so does the next S.
  const uint32_t whole_slots = design.pv_slots / workload.planes();
  const double behind_products = tile.products_in + tile.c2.out + tile.c1.out + tile.scores_in + tile.v1 + tile.v2 +
                                 (whole_slots == 0 ? 2 * kLatencyCycles : 0);
  // With short queues, the scalar unit gets to the next load only near the end of the product before it.
  const double ahead =
      chip.has_short_queues() ? 2 * kCubeQueueDepth * kCallCycles / (tile.c1.issue + tile.c2.issue) : 1;
  return std::max({
      ahead < 1 ? load + (1 - ahead) * in_cube : 0,
      behind_products / (whole_slots + 1 + schedule.v1_lag),
      (to_v1 + to_c2 + tile.c2.feed + (design.kv_slots == 1 ? load / 2 : 0)) / (schedule.c2_lag + 1),
      (to_c2 + to_v2 + tile.v2 + tile.v0) / schedule.tiles_in_flight,
      (tile.c1.out + tile.scores_in + tile.v1 + kLatencyCycles) / design.score_slots,
      (tile.c2.out + workload.planes() * (tile.products_in + kLatencyCycles) + tile.v2) / design.pv_slots,
      (in_l0 + tile.c1.feed + tile.c2.feed) / design.l0_slots,
      (in_l0 + tile.c1.out + tile.c2.out + stores) / design.l0c_slots,
      (load + in_cube) / spare_slots,
  });
}

/// For each eight rows: the splits' maxima, and then their results, through as many slots as UB has for them.
double combine_cycles(const Workload& workload, const Design& design, double tasks) {
  if (design.kv_splits == 1) return 0;
  const double slices = tasks / design.kv_splits * std::ceil(1.0 * design.m_eff() / kCombineRows);
  const double pass = kCombineRows * std::ceil(1.0 * workload.padded_v_dim() / kLanes);
  const double copy = kLanes * sizeof(float) * pass / kGmBytesPerCycle, waiting = kLatencyCycles / kEventIds;
  const double split = waiting + std::max({waiting, copy, 4 * kVectorStartCycles + 2 * pass});
  const double slice = kTaskCycles + kLatencyCycles + design.kv_splits * split + 6 * kVectorStartCycles + 3 * pass;
  return std::ceil(slices / (kVectorCores * design.cores_used)) * slice + kLatencyCycles;
}

/// Each scale passes through a block of UB, and a vector core moves a few runs of them for each tile.
double prepare_cycles(const Workload& workload, const Design& design, double tasks) {
  if (workload.numbers == Numbers::plain) return 0;
  const bool mx = workload.numbers == Numbers::mxfp8;
  const double of_a_row = mx ? std::ceil(1.0 * workload.head_dim / kMxPair) : 1;
  const double of_a_key = of_a_row + (mx ? 1.0 * workload.v_head_dim / kMxBlock : 1);
  double scales = workload.stored_keys * workload.kv_heads * of_a_key;
  if (workload.numbers != Numbers::antiquant)
    scales += tasks / design.kv_splits * (design.m_eff() * of_a_row + kTaskCycles);
  return 2 * kLatencyCycles + scales / (kVectorCores * design.cores_used) * kBlockBytes / kGmBytesPerCycle;
}

/// Each byte of the tensors crosses HBM once. The rest does so as far as what is in use at one time exceeds L2.
void count_traffic(Roofline& roofline, const Chip& chip, const Workload& workload, const Design& design,
                   const Load& load, double spilled, uint64_t workspace_bytes) {
  const double key_bytes = workload.key_bytes();
  const double kv_heads = 1.0 * workload.batch * workload.kv_heads;
  const double loaded =
      std::max(1.0, load.tasks * std::min<double>(load.keys, workload.longest_keys + design.block_kv) * key_bytes);
  const double kv_bytes = std::min(loaded, workload.stored_keys * workload.kv_heads * key_bytes);
  const double readers = static_cast<double>(live_row_blocks(workload, design)) / kv_heads;
  const double heads_in_use = readers > 1 ? std::min(kv_heads, std::ceil(design.cores_used / readers)) : 0;
  const double head_bytes = std::min(kv_bytes / kv_heads, design.cores_used * load.keys * key_bytes);
  const double working_set = heads_in_use * head_bytes + static_cast<double>(workspace_bytes);
  roofline.l2_hit_rate = std::min(1.0, chip.l2_megabytes * 0x1p20 / std::max(working_set, 1.0));
  const double kv_missed = kv_bytes + (1 - roofline.l2_hit_rate) * (loaded - kv_bytes);
  roofline.kv_miss_rate = readers > 1 ? kv_missed / loaded : 1;
  const double q_and_out = static_cast<double>(workload.rows()) *
                           (workload.operand_bytes() * workload.depth() + workload.out_bytes() * workload.v_head_dim);
  roofline.hbm_bytes = kv_missed + q_and_out + (1 - roofline.l2_hit_rate) * 2 * load.tasks * load.tiles * spilled;
}

/// Nothing hides the first loads, which all cores make at once, or the last store.
double ends_of_the_run(const Chip& chip, const Workload& workload, const Design& design, const Roofline& roofline) {
  const double queries = 1.0 * design.m_eff() * workload.depth() * workload.operand_bytes();
  const double keys =
      1.0 * std::min(design.block_kv, workload.longest_keys) * workload.depth() * workload.stored_bytes();
  const double from_hbm =
      (queries + roofline.kv_miss_rate * keys) * design.cores_used * chip.gigahertz / chip.hbm_gb_per_s;
  const double store = 1.0 * design.slice_rows * workload.v_head_dim * workload.out_bytes() / kGmBytesPerCycle;
  const bool memory_is_busy_anyway = roofline.memory_us() > std::max(roofline.cube_us, roofline.cross_core_us);
  return kTaskCycles + store + std::max(memory_is_busy_anyway ? 0 : from_hbm, (queries + keys) / kGmBytesPerCycle);
}

}  // namespace

uint64_t live_row_blocks(const Workload& workload, const Design& design) {
  uint64_t blocks = 0;
  for (const auto& [length, sequences] : workload.q_lens) blocks += sequences * blocks_of(length, design.block_q);
  return blocks * workload.kv_heads * blocks_of(workload.group, design.heads_per_task);
}

const char* Roofline::regime() const {
  if (memory_us() >= std::max(cube_us, cross_core_us)) return hbm_us >= l2_us ? "memory" : "L2";
  return cube_us >= cross_core_us ? "compute" : "cross-core";
}

/// A core's ceilings get in each other's way when they lie close together, so they count by their 16-norm. Loads of K
/// and V run ahead of all that. Traffic between the strokes does not, and with it they count by their 8-norm.
double Roofline::estimated_us() const {
  const int doublings = spills ? 3 : 4;
  double norm = 0;
  for (double us : {cube_us, cross_core_us, waits_us, spills ? l2_us : 0}) {
    for (int doubling = 0; doubling < doublings; ++doubling) us *= us;
    norm += us;
  }
  for (int doubling = 0; doubling < doublings; ++doubling) norm = std::sqrt(norm);
  return fixed_us + std::max(memory_us() - overlap_us, norm);
}

Roofline estimate(const Chip& chip, const Workload& workload, const Design& design, uint64_t workspace_bytes) {
  if (live_row_blocks(workload, design) == 0) return {};
  if (workload.longest_keys == 0) return {.fixed_us = kLaunchUs};
  const Load load = load_of(workload, design);
  const TileCosts tile = tile_costs(chip, workload, design, load.keys / std::max(load.tiles, 1e-9), load.tiles);
  Roofline roofline;
  count_traffic(roofline, chip, workload, design, load, tile.spilled_bytes, workspace_bytes);
  roofline.spills = 2 * tile.spilled_bytes > tile.l2_bytes / 2;
  roofline.core_use = load.tasks / chip.cores / load.busiest_core;

  const double us_per_cycle = load.busiest_core * load.tiles / chip.cycles_per_us();
  const double l2_cycles = load.tasks * load.tiles * tile.l2_bytes / (kL2BytesPerCycle * chip.cores);
  roofline.hbm_us = roofline.hbm_bytes / (chip.hbm_gb_per_s * 1e3);
  roofline.l2_us = std::max(l2_cycles / chip.cycles_per_us(), tile.load * us_per_cycle);
  roofline.cube_us =
      std::max({tile.c1.cube + tile.c2.cube, tile.c1.feed + tile.c2.feed, tile.cube_scalar}) * us_per_cycle;
  roofline.cross_core_us =
      std::max({tile.v0 + tile.v1 + tile.v2, tile.c1.out + tile.c2.out, tile.vector_copies, tile.vector_scalar}) *
      us_per_cycle;
  roofline.waits_us = round_trip(chip, workload, design, tile) * us_per_cycle;

  const double period = std::max({roofline.memory_us(), roofline.cube_us, roofline.cross_core_us, roofline.waits_us}) /
                        std::max(us_per_cycle, 1e-9);
  // The busiest core begins with one of the longest tasks.
  const double fuller = std::max(1.0, load.fullest_tile * load.tiles / load.keys);
  const TileCosts first = fuller < 1.05 ? tile : tile_costs(chip, workload, design, load.fullest_tile, load.tiles);
  const double first_tile = first.v0 + first.c1.way() + first.scores_in + first.v1 + first.weights_across +
                            first.c2.way() + first.products_in + first.v2 + 2 * kLatencyCycles;
  const double fill =
      ends_of_the_run(chip, workload, design, roofline) + std::max(first_tile - fuller * period, first_tile / 2);
  roofline.overlap_us = fill / 2 / chip.cycles_per_us();
  roofline.fixed_us =
      kLaunchUs + (prepare_cycles(workload, design, load.tasks) + fill + combine_cycles(workload, design, load.tasks)) /
                      chip.cycles_per_us();
  return roofline;
}

}  // namespace fourstroke::ascend
