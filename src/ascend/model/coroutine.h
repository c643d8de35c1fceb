// A function that can stop in the middle and go on later. A kernel needs that when it waits for another core's value.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace fourstroke::ascend::model {

/// It has a thread for the sake of the stack alone: only one of it and its owner ever runs.
class Coroutine {
 public:
  explicit Coroutine(std::function<void()> body);
  Coroutine(const Coroutine&) = delete;
  Coroutine& operator=(const Coroutine&) = delete;
  /// Unwinds a body that has not ended.
  ~Coroutine();

  /// Runs the body until it yields or ends, and passes on what it throws.
  void resume();
  /// For the body.
  void yield();
  [[nodiscard]] bool ended() const { return ended_; }
  [[nodiscard]] bool unwinding() const { return abandoned_; }

 private:
  struct Abandoned {};

  void run(const std::function<void()>& body);
  void hand_over(bool to_body);

  std::mutex mutex_;
  std::condition_variable turned_;
  bool body_runs_ = false, ended_ = false, abandoned_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace fourstroke::ascend::model
