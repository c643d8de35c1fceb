// The modelled chip as a host sees it: GM to allocate, kernels to launch, and the hazards that they ran into.
#pragma once

#include "ascend/model/launch.h"

namespace fourstroke::ascend::model {

class Device {
 public:
  static constexpr uint32_t kHostThread = 0;  ///< In the place of a stream.

  explicit Device(const Chip& chip) : chip_(chip) {}

  /// An input, which no kernel may write.
  uint8_t* upload(const std::string& name, std::vector<uint8_t> bytes);
  /// Filled with poison.
  uint8_t* allocate(const std::string& name, uint64_t bytes);
  /// For a sample: an address and a size, with only the first `real_bytes` behind them.
  uint8_t* reserve(const std::string& name, uint64_t bytes, bool input, uint64_t real_bytes = 0);
  /// False if no allocation starts there.
  bool release(const void* allocation);
  /// Waits for the default stream. It is a hazard if kernels left any of the allocation unwritten.
  const std::vector<uint8_t>& download(const uint8_t* allocation);

  /// Notes a copy that the host makes or queues. `visit` has its name, its line and its stream.
  void note_copy(const Access& access, Visit visit);
  /// What is over once the stream's work so far is, and the reverse: its later work waits for that.
  StreamClock end_of(uint32_t stream) { return streams_[stream]; }
  void await(uint32_t stream, const StreamClock& clock) { streams_[stream].merge(clock); }

  /// Runs `kernel` once as each core. A group is played as far as it goes before the next one starts, so a kernel whose
  /// groups never wait for each other needs the memory of one. After a deadlock, nothing more runs.
  LaunchTiming launch(const Launch& launch, const std::function<void()>& kernel);

  void intercept(Interceptor interceptor) { interceptor_ = std::move(interceptor); }
  [[nodiscard]] const Interceptor& interceptor() const { return interceptor_; }

  [[nodiscard]] const Chip& chip() const { return chip_; }
  [[nodiscard]] bool hung() const { return hung_; }
  [[nodiscard]] const std::vector<Hazard>& hazards() const { return log_.hazards(); }
  HazardLog& log() { return log_; }
  Statistics& statistics() { return statistics_; }

  /// Null for an address that was not allocated.
  Storage* storage_at(const void* address);

 private:
  /// Numbers the next launch or copy. Returns what is over when it starts.
  StreamClock enqueue(uint32_t stream);

  Chip chip_;
  std::map<const void*, Storage> allocations_;
  std::map<uint32_t, StreamClock> streams_;
  HazardLog log_;
  Statistics statistics_;
  Interceptor interceptor_;
  uint32_t launches_ = 0;
  bool hung_ = false;
};

}  // namespace fourstroke::ascend::model
