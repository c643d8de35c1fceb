#include "ascend/model/device.h"

#include <algorithm>
#include <list>

#include "ascend/model/group.h"

namespace fourstroke::ascend::model {
namespace {

/// Starts the groups of one launch, and gives them turns until all have ended or none can go on.
class Dispatcher {
 public:
  Dispatcher(RunningLaunch& launch, const std::function<void()>& kernel)
      : launch_(launch),
        kernel_(kernel),
        sample_(launch.asked.sample),
        next_(sample_ ? sample_->group : 0),
        end_(sample_ ? next_ + 1 : launch.asked.cores.groups()),
        busy_until_(launch.device.chip().cores) {}

  /// Nothing if the kernel hangs.
  std::optional<LaunchTiming> run() {
    while (!launch_.halted && (next_ < end_ || !live_.empty())) {
      if (run_each(false) || start_next() || grant_turn() || run_each(true)) continue;
      for (Group& group : live_) group.scheduler.report_deadlock();
      return std::nullopt;
    }
    return launch_.halted ? std::nullopt : std::optional(std::move(slowest_));
  }

 private:
  bool start_next() {
    if (next_ == end_ || live_.size() == busy_until_.size()) return false;
    live_.emplace_back(launch_, next_++, kernel_);
    return true;
  }

  bool run_each(bool even_if_ahead) {
    bool moved = false;
    for (auto group = live_.begin(); group != live_.end();) {
      moved |= group->run(even_if_ahead);
      const bool cut = !group->ended() && is_long_enough(*group);
      if (!cut && !group->ended()) {
        ++group;
        continue;
      }
      finish(*group, cut);
      group = live_.erase(group);
    }
    // A kernel may poll GM for what another group writes, which then has to start too.
    if (constexpr uint64_t kLongRun = 1024; ++rounds_ % kLongRun == 0) start_next();
    return moved;
  }

  /// Atomic instructions run in the order of the model's time.
  bool grant_turn() {
    Scheduler* first = nullptr;
    for (Group& group : live_) {
      const std::optional<double> since = group.scheduler.awaits_turn();
      if (since && (first == nullptr || since < first->awaits_turn())) first = &group.scheduler;
    }
    if (first != nullptr) first->grant_turn();
    return first != nullptr;
  }

  [[nodiscard]] bool is_long_enough(const Group& group) const {
    if (!sample_) return false;
    const Scheduler& scheduler = group.scheduler;
    const uint64_t most = std::max({scheduler.executed(0), scheduler.executed(1), scheduler.executed(2)});
    if (most >= sample_->instructions && scheduler.tiles() >= Sample::kLeastTiles) return true;
    if (most > Sample::kMostInstructions && scheduler.tiles() < Sample::kLeastTiles) {
      fail("the problem is too large to simulate: a core takes over ", Sample::kMostInstructions,
           " instructions for its first ", Sample::kLeastTiles, " tiles");
    }
    return false;
  }

  void finish(Group& group, bool cut) {
    for (int core = 0; core < kCores; ++core) launch_.device.statistics().cut_programs += group.ended(core) ? 0 : 1;
    if (!cut) launch_.flags.report_leftovers(group.number);
    Timing timing = group.scheduler.finish();
    double& first_free = *std::min_element(busy_until_.begin(), busy_until_.end());
    const double cycles = std::max(slowest_.cycles, first_free += timing.cycles);
    if (timing.cycles >= slowest_.timing.cycles) slowest_ = {group.number, std::move(timing), 0, cut};
    slowest_.cycles = cycles;
  }

  RunningLaunch& launch_;
  const std::function<void()>& kernel_;
  const std::optional<Sample>& sample_;
  uint32_t next_, end_;
  uint64_t rounds_ = 0;
  std::vector<double> busy_until_;  ///< For each AI core of the chip.
  std::list<Group> live_;
  LaunchTiming slowest_;
};

}  // namespace

uint8_t* Device::upload(const std::string& name, std::vector<uint8_t> bytes) {
  bytes.reserve(bytes.size() + 1);  // So that even an empty allocation has an address of its own.
  uint8_t* address = bytes.data();
  allocations_.emplace(address, Storage{"GM " + name, Memory::gm, std::move(bytes), true});
  return address;
}

uint8_t* Device::allocate(const std::string& name, uint64_t bytes) { return reserve(name, bytes, false, bytes); }

uint8_t* Device::reserve(const std::string& name, uint64_t bytes, bool input, uint64_t real_bytes) {
  std::vector<uint8_t> poison(real_bytes + 1, Storage::kPoison);
  poison.pop_back();
  uint8_t* address = upload(name, std::move(poison));
  storage_at(address)->size = bytes;
  storage_at(address)->input = input;
  return address;
}

bool Device::release(const void* allocation) { return allocations_.erase(allocation) != 0; }

const std::vector<uint8_t>& Device::download(const uint8_t* allocation) {
  const Storage& storage = *storage_at(allocation);
  if (const auto gap = storage.shadow.first_unwritten(0, storage.bytes.size()); gap && !hung_) {
    log_.add({{"download", Site("the end of the launch", 0), "host", "download"},
              HazardKind::unwritten,
              storage.name,
              concat("no core has written byte ", *gap)});
  }
  return storage.bytes;
}

StreamClock Device::enqueue(uint32_t stream) {
  await(stream, end_of(kHostThread));
  StreamClock before = end_of(stream);
  streams_[stream].launches[stream] = ++launches_;
  return before;
}

void Device::note_copy(const Access& access, Visit visit) {
  const Order order(enqueue(visit.stream));
  visit.launch = launches_;
  visit.lane = Visit::kHostLane;
  if (!hung_) judge(access, visit, {}, order, log_);
}

LaunchTiming Device::launch(const Launch& launch, const std::function<void()>& kernel) {
  const uint32_t groups = launch.cores.groups();
  if (launch.cores.mixed() && groups > chip_.cores)
    fail("the launch has ", groups, " core groups; the ", chip_.name, " has ", chip_.cores);
  if (hung_) return {};
  const double sharers = launch.sharers != 0 ? launch.sharers : std::min(groups, chip_.cores);
  const Bandwidth bandwidth{kL2BytesPerCycle * chip_.cores / sharers, chip_.hbm_gb_per_s / chip_.gigahertz / sharers};
  StreamClock before = enqueue(launch.stream);
  RunningLaunch running{
      *this, launch, launches_, bandwidth, Order(std::move(before)), {launch.cores, running.order, log_}};
  std::optional<LaunchTiming> timing = Dispatcher(running, kernel).run();
  hung_ = !timing;
  return timing ? std::move(*timing) : LaunchTiming{};
}

Storage* Device::storage_at(const void* address) {
  const auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) return nullptr;
  Storage& storage = std::prev(after)->second;
  return std::less_equal<const void*>()(address, storage.bytes.data() + storage.bytes.size()) ? &storage : nullptr;
}

}  // namespace fourstroke::ascend::model
