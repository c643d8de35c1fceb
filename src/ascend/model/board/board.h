// The model as the one device of a program: what the stand-in for ACL works on, and the record that it leaves.
#pragma once

#include <acl/acl.h>

#include <mutex>

#include "ascend/model/device.h"

namespace fourstroke::ascend::model {

/// FOURSTROKE_MODEL_TARGET names its chip. If FOURSTROKE_MODEL_RECORD names a file, that gets a line of JSON when a
/// launch starts, when it ends, and when there are new hazards. With FOURSTROKE_MODEL_TIMELINE, launches have
/// timelines.
class Board {
 public:
  struct Stream {
    double us = 0;     ///< When its work so far ends, by the estimate.
    bool idle = true;  ///< A launch on a busy stream is prepared while the one before runs.
  };
  struct Event {
    StreamClock clock;
    double us = 0;
  };

  /// Holds the board for one call of ACL.
  struct Access {
    std::unique_lock<std::mutex> lock;
    Board& board;

    Board* operator->() const { return &board; }
  };
  static Access get();

  /// Returns the status, after noting it for aclrtGetLastError and as a hazard.
  aclError refuse(const char* call, Site site, const std::string& message);
  void launch(const LaunchRequest& request, const KernelInfo& kernel, const std::function<void()>& body);
  /// Ends a program that cannot be checked.
  [[noreturn]] void give_up(const std::string& why) const;
  void record_hazards();
  /// The default stream is the first. Nothing for a handle that no aclrtCreateStream gave.
  [[nodiscard]] std::optional<uint32_t> number_of(aclrtStream stream) const;
  void wait_for(uint32_t stream);

  Device device;
  std::map<uint32_t, Stream> streams{{1, {}}};
  uint32_t streams_made = 1;
  aclError last_error = ACL_SUCCESS;
  std::string last_message;

 private:
  Board();

  void record(const JsonObject& line) const;
  static void on_signal(int number);

  int record_file_ = -1;
  size_t spans_left_ = 0;  ///< Once timelines have had so many, later launches get none.
  std::string recorded_hazards_;
};

}  // namespace fourstroke::ascend::model
