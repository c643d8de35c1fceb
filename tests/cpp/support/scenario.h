// A problem in two halves: a Scenario says what is computed, a Storage how that lies in memory.
// To cover a new feature, add a field to one of them, draw it in scenario.cpp and apply it in inputs.cpp.
#pragma once

#include <optional>
#include <vector>

#include "fourstroke/attention.h"
#include "support/codes.h"

namespace fourstroke::test {

struct SequenceSpec {
  int64_t q_len = 1;
  int64_t kv_len = 1;
  int64_t kv_start = 0;
  int64_t shift = 0;       ///< Moves the queries from their default positions.
  std::uint64_t seed = 0;  ///< Of all its values, so that they stay the same in any batch.
};

struct MaskSpec {
  enum class Pattern : std::uint8_t { speckled, patches, stripes };

  DType dtype = DType::boolean;
  Pattern pattern = Pattern::speckled;
  std::array<bool, kMaxRank> broadcast{};
};

struct Scenario {
  DType dtype = DType::float32;
  int64_t kv_heads = 1, group = 1;
  int64_t head_dim = 32, v_head_dim = 32;
  bool v_is_view_of_k = false;
  std::vector<SequenceSpec> sequences{};
  Options rules{};  ///< Only the options that are not tensors.
  std::optional<MaskSpec> mask{}, block_mask{};
  std::optional<DType> alibi{}, sinks{};
  bool alibi_per_sequence = false;
  std::optional<int64_t> indices{};                ///< How many each query has.
  std::optional<int64_t> nan_key{};                ///< Holds a NaN in each sequence, whether or not rows see it.
  std::array<std::optional<CodeSpec>, 3> codes{};  ///< For q, k and v; none: plain floats.
  bool indices_per_head = false;

  [[nodiscard]] int64_t heads() const { return kv_heads * group; }
};

/// None of this may change a result's bits.
struct Storage {
  Layout layout = Layout::bshd;
  int64_t page_size = 0;   ///< 0: not paged.
  int64_t spare_keys = 0;  ///< Unused slots after each sequence's keys, and unused entries in its lists of indices.
  int64_t spare_rows = 0;  ///< Packed rows before the first sequence and after the last.
  DType index_type = DType::int32;
  std::uint64_t scramble = 0;  ///< Seeds the strides of all tensors; 0 leaves them contiguous.
  bool poison = true;          ///< NaN in each slot that no row sees. Otherwise zeros, or the hidden key itself.
  bool poison_hidden = true;   ///< Otherwise only the slots outside the valid range are poisoned.
  bool values = true;          ///< Otherwise q, k and v stay unwritten, which serves for planning.
};

Scenario random_scenario(std::uint64_t seed);
/// Also quantizes some of q, k and v. With `follows_storage`, its values depend on how it is stored.
Scenario random_quantized_scenario(std::uint64_t seed, bool follows_storage = false);
/// With enough outputs that the planner takes bfloat16 instructions for the first sequence. Half of them are
/// quantized, and a third have any type and Precision::fast.
Scenario random_bfloat16_scenario(std::uint64_t seed, bool follows_storage = false);
Storage random_storage(const Scenario& scenario, std::uint64_t seed);
Overrides random_overrides(std::uint64_t seed);

/// `usual` seeds, scaled by the percentage in FOURSTROKE_TEST_SEEDS; or the one seed in FOURSTROKE_TEST_SEED.
std::vector<std::uint64_t> seeds(int usual);

}  // namespace fourstroke::test
