// The modelled chip as a host sees it: GM to allocate, kernels to launch, and the hazards that they ran into.
#pragma once

#include <deque>

#include "ascend/model/storage.h"
#include "ascend/model/timeline.h"

namespace fourstroke::ascend::model {

struct Launch {
  uint32_t groups = 1;
  bool with_cube = true;  ///< __mix__(1, 2); otherwise __vector__, with two blocks to a group.
  std::vector<Label> labels{};
  double sharers = groups;  ///< How many groups as busy as the busiest would draw on L2 and HBM as all of them do.
};

/// A run without values. It plays one group, and of that only as much as its limits allow.
struct Sample {
  static constexpr size_t kLeastTiles = 24, kMostInstructions = 1'000'000;

  uint32_t group = 0;
  uint64_t instructions = 0;          ///< For each core.
  uint64_t checked_instructions = 0;  ///< For the group.
};

/// Of a launch's slowest group.
struct LaunchTiming {
  uint32_t group = 0;
  Timing timing;
  std::optional<size_t> whole_tiles;  ///< If a sample ended before the kernel did.
};

struct Statistics {
  uint64_t instructions = 0;
  uint64_t cut_programs = 0;   ///< By the end of a sample.
  uint64_t full_barriers = 0;  ///< PipeBarrier<PIPE_ALL>
};

/// Sees each group's programs before they are played, and may change them.
using Interceptor = std::function<void(GroupProgram&)>;

class Device {
 public:
  explicit Device(const Chip& chip, std::optional<Sample> sample = {});

  uint8_t* upload(const std::string& name, std::vector<uint8_t> bytes);
  /// Filled with poison.
  uint8_t* allocate(const std::string& name, uint64_t bytes);
  /// For a sample: an address and a size, with no bytes behind them.
  uint8_t* reserve(const std::string& name, uint64_t bytes, bool input);
  /// It is a hazard if kernels left any of it unwritten.
  const std::vector<uint8_t>& download(const uint8_t* allocation);

  /// Runs `kernel` once as each core. Groups never wait for each other, so they are played one at a time, and the
  /// model's memory does not grow with their number.
  LaunchTiming launch(const Launch& launch, const std::function<void()>& kernel);

  void intercept(Interceptor interceptor) { interceptor_ = std::move(interceptor); }

  [[nodiscard]] const Chip& chip() const { return chip_; }
  [[nodiscard]] const std::vector<Hazard>& hazards() const { return log_.hazards(); }
  [[nodiscard]] const std::optional<Sample>& sample() const { return sample_; }
  [[nodiscard]] const Statistics& statistics() const { return statistics_; }

  /// Null for an address that was not allocated.
  Storage* storage_at(const uint8_t* address);
  /// The cube core's addresses in UB mean the first vector core's.
  Storage& local(Memory memory, int core);
  /// L0A_MX or L0B_MX. They are addressed in blocks, as L1 is.
  Storage& mx_scales(Memory operands) { return locals_.at(locals_.size() - (operands == Memory::l0a ? 2 : 1)); }
  HazardLog& log() { return log_; }

 private:
  /// The whole tiles, if a sample cut it short.
  std::optional<size_t> record(const Launch& launch, uint32_t group, const std::function<void()>& kernel,
                               GroupProgram& programs);

  const Chip& chip_;
  std::optional<Sample> sample_;
  std::deque<Storage> allocations_;
  std::vector<Storage> locals_;
  HazardLog log_;
  Statistics statistics_;
  Interceptor interceptor_;
  uint32_t launches_ = 0;
  bool hung_ = false;
};

}  // namespace fourstroke::ascend::model
