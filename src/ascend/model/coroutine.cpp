#include "ascend/model/coroutine.h"

#include <utility>

namespace fourstroke::ascend::model {

Coroutine::Coroutine(std::function<void()> body) : thread_(&Coroutine::run, this, std::move(body)) {}

Coroutine::~Coroutine() {
  abandoned_ = true;
  if (!ended_) hand_over(true);
  thread_.join();
}

void Coroutine::run(const std::function<void()>& body) {
  std::unique_lock lock(mutex_);
  turned_.wait(lock, [&] { return body_runs_; });
  lock.unlock();
  try {
    if (!abandoned_) body();
  } catch (...) {
    failure_ = std::current_exception();
  }
  lock.lock();
  ended_ = true;
  body_runs_ = false;
  turned_.notify_one();
}

void Coroutine::resume() {
  hand_over(true);
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Coroutine::yield() {
  if (abandoned_) return;  // A destructor is at work, which must not throw.
  hand_over(false);
  if (abandoned_) throw Abandoned{};
}

void Coroutine::hand_over(bool to_body) {
  std::unique_lock lock(mutex_);
  body_runs_ = to_body;
  turned_.notify_one();
  turned_.wait(lock, [&] { return body_runs_ != to_body; });
}

}  // namespace fourstroke::ascend::model
