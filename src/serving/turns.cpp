#include "serving/turns.h"

#include <algorithm>
#include <memory>
#include <set>
#include <utility>

#include "core/fork.h"

namespace fourstroke::serving {
namespace {

struct Registry {
  std::mutex mutex;
  std::set<Turns*> all;
};

/// Never destroyed, as a cache may outlive main().
Registry& registry() {
  static Registry& instance = *new Registry;
  return instance;
}

}  // namespace

Turn::Turn(Turns& turns, std::optional<std::span<const std::int64_t>> sequences)
    : turns_(turns), sequences_(sequences), lock_(turns.lock()), earlier_(std::exchange(turns.latest_, this)) {
  turns.turn_ended_.wait(lock_, [this] {
    const Turn* other = earlier_;
    while (other != nullptr && !conflicts_with(*other)) other = other->earlier_;
    return other == nullptr;
  });
}

Turn::~Turn() {
  Turn** link = &turns_.latest_;
  while (*link != this) link = &(*link)->earlier_;
  *link = earlier_;
  turns_.turn_ended_.notify_all();
}

bool Turn::conflicts_with(const Turn& other) const {
  if (!sequences_ || !other.sequences_) return true;
  const std::span<const std::int64_t> others = *other.sequences_;
  return std::ranges::any_of(*sequences_, [&](std::int64_t id) { return std::ranges::binary_search(others, id); });
}

Turns::Turns(std::function<void()> in_child) : in_child_(std::move(in_child)) {
  [[maybe_unused]] static const int handlers = at_fork(
      before_fork, [] { after_fork(false); }, [] { after_fork(true); });
  const std::scoped_lock lock(registry().mutex);
  registry().all.insert(this);
}

Turns::~Turns() {
  const std::scoped_lock lock(registry().mutex);
  registry().all.erase(this);
}

void Turns::before_fork() {
  registry().mutex.lock();
  for (Turns* turns : registry().all) turns->forking_.emplace(*turns, std::nullopt);
}

void Turns::after_fork(bool in_child) {
  for (Turns* turns : registry().all) {
    if (in_child && turns->forking_) {
      // The threads that were waiting do not exist here, but the condition variable would still count them.
      turns->latest_ = &*turns->forking_;
      std::construct_at(&turns->turn_ended_);
      turns->in_child_();
    }
    turns->forking_.reset();
  }
  registry().mutex.unlock();
}

}  // namespace fourstroke::serving
