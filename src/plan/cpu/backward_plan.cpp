#include "plan/cpu/backward_plan.h"

#include "core/visibility.h"
#include "plan/cpu/workspace.h"

namespace fourstroke::cpu {
namespace {

constexpr int kBlockKv = 64;
constexpr int64_t kTileStateBytes = 320 << 10;  // Q, dO and dQ of a tile, the first two in both orders, stay in L2.
constexpr int64_t kItemKeys = 8 * int64_t{kBlockKv};  // Packing a tile of rows anew then costs about 3%.
constexpr double kWakePairs = 4096;
constexpr Range kAll{0, kOpen};

double pairs_of(const Problem& problem, const BackwardItem& item) {
  double pairs = 0;
  for (int64_t index = item.sequences.begin; index < item.sequences.end; ++index) {
    const Sequence& sequence = problem.sequences[index];
    const Range rows = intersect(item.rows, {0, sequence.q_len * problem.group});
    // A few queries stand for all.
    constexpr int kSamples = 8;
    for (int sample = 0; sample < kSamples && !rows.empty(); ++sample) {
      const VisibleKeys seen =
          seen_by(problem, sequence, (rows.begin + rows.size() / kSamples * sample) / problem.group);
      const VisibleKeys within{intersect(seen.kept, item.keys), intersect(seen.near, item.keys)};
      pairs += static_cast<double>(rows.size()) * static_cast<double>(within.count()) / kSamples;
    }
  }
  return pairs * static_cast<double>(item.kv_heads.size());
}

/// One item for each KV head of each sequence: five products, but no more workers than that.
/// Sequences or heads that add to the same elements of the mask's gradient stay together.
std::vector<BackwardItem> whole_heads(const Problem& problem, const MutableTable& d_mask) {
  const int64_t sequences = d_mask && d_mask.strides[0] == 0 ? problem.batch() : 1;
  const int64_t heads = d_mask && d_mask.strides[1] == 0 ? problem.kv_heads : 1;
  std::vector<BackwardItem> items;
  for (int64_t index = 0; index < problem.batch(); index += sequences) {
    for (int64_t head = 0; head < problem.kv_heads; head += heads) {
      items.push_back({{index, index + sequences}, {head, head + heads}, kAll, kAll});
    }
  }
  return items;
}

/// dQ by tiles of rows, and dK and dV by runs of keys: any number of workers, but S and dP are computed twice.
void add_pieces(const Problem& problem, BackwardItem head, int64_t tile_rows, std::vector<BackwardItem>& items) {
  const Sequence& sequence = problem.sequences[head.sequences.begin];
  for (int64_t row = 0; row < sequence.q_len * problem.group; row += tile_rows) {
    items.push_back({head.sequences, head.kv_heads, {row, row + tile_rows}, kAll, true, false});
  }
  for (int64_t key = round_down(sequence.valid_keys.begin, kBlockKv); key < sequence.valid_keys.end; key += kItemKeys) {
    items.push_back({head.sequences, head.kv_heads, kAll, {key, key + kItemKeys}, false, true});
  }
}

void lay_out_scratch(const Problem& problem, BackwardPlan& plan) {
  int64_t keys = 0;
  for (const BackwardItem& item : plan.items) {
    for (int64_t index = item.sequences.begin; item.dkv && index < item.sequences.end; ++index) {
      keys = std::max(keys, intersect(item.keys, problem.sequences[index].valid_keys).size());
    }
  }
  const int64_t rows = plan.tile_rows;
  const int64_t panel = plan.tiles.chip.panel_rows();
  const int64_t q_width = round_up(problem.head_dim, panel);
  const int64_t v_width = round_up(problem.v_head_dim, panel);
  ScratchCutter cutter;
  plan.tiles.scratch = {.queries = cutter.take(rows * q_width),
                        .accumulators = cutter.take(rows * q_width),
                        .keys = cutter.take(kBlockKv * row_pitch(problem.head_dim)),
                        .values = cutter.take(kBlockKv * row_pitch(problem.v_head_dim)),
                        .scores = cutter.take(panel * kBlockKv),
                        .weights = cutter.take(panel * kBlockKv),
                        .bias = cutter.take(panel * row_pitch(kMaxBlockKv)),
                        .rows = cutter.take(panel * row_pitch(std::max(q_width, v_width)))};
  plan.scratch = {.d_out = cutter.take(rows * v_width),
                  .q_columns = cutter.take(rows * q_width),
                  .d_out_columns = cutter.take(rows * v_width),
                  .row_facts = cutter.take(3 * rows),
                  .slopes = cutter.take(panel * kBlockKv),
                  .kept = cutter.take(panel * kBlockKv),
                  .weights = cutter.take(kBlockKv * row_pitch(rows)),
                  .d_scores = cutter.take(kBlockKv * row_pitch(rows)),
                  .dk = cutter.take(keys * q_width),
                  .dv = cutter.take(keys * v_width)};
  plan.tiles.scratch.bytes = cutter.used();
}

}  // namespace

BackwardPlan make_backward_plan(const Problem& problem, const MutableTable& d_mask, const Chip& chip) {
  BackwardPlan plan;
  plan.tiles.chip = chip;
  plan.tiles.many_rows_block_kv = kBlockKv;
  const int64_t row_bytes = 4 * (3 * problem.head_dim + 2 * problem.v_head_dim);
  plan.tile_rows = std::clamp<int64_t>(round_down(kTileStateBytes / row_bytes, 32), 32, kMaxItemRows);

  std::vector<BackwardItem> heads = whole_heads(problem, d_mask);
  double total = 0;
  for (BackwardItem& head : heads) total += head.pairs = static_cast<float>(pairs_of(problem, head));
  const double workers = std::clamp(std::floor(total / kWakePairs), 1.0, 1.0 * chip.workers);
  for (const BackwardItem& head : heads) {
    // Seven products in pieces beat five on one worker while the others have nothing left to do.
    const bool too_long = head.pairs > total / workers * 7 / 5;
    too_long && !d_mask ? add_pieces(problem, head, plan.tile_rows, plan.items) : plan.items.push_back(head);
  }
  for (BackwardItem& item : plan.items) item.pairs = static_cast<float>(pairs_of(problem, item));
  std::stable_sort(plan.items.begin(), plan.items.end(),
                   [](const BackwardItem& a, const BackwardItem& b) { return a.pairs > b.pairs; });
  plan.tiles.workers = static_cast<int>(std::min(workers, static_cast<double>(plan.items.size())));
  lay_out_scratch(problem, plan);
  return plan;
}

}  // namespace fourstroke::cpu
