// Puts tokens into a caller's pool of K or V, in whatever format that has.
#pragma once

#include "plan/backend.h"

namespace fourstroke::serving {

class PoolWriter {
 public:
  explicit PoolWriter(const PoolWrite& write);

  [[nodiscard]] const Output& pool() const { return pool_; }

  /// Refuses a slot whose given scales could encode nothing, as those of a pool that was made from zeros.
  void check_scales(Slot slot) const;
  /// Stores `tokens` from `first` on. They stay within one page, and within one of its runs of 32.
  void write(Range tokens, Slot first) const;

 private:
  enum class Scales : std::uint8_t {
    none,
    given,       ///< Shared by several rows, so they are used as they are.
    per_row,     ///< Fitted to each row as it is written.
    along_keys,  ///< MX scales of V: fitted to a run of 32 keys, whose other keys are encoded again.
  };

  void write_row(const float* row, Slot slot, int64_t head) const;
  void write_along_keys(Range tokens, Slot first, int64_t head) const;

  const char* name_;
  Input tokens_;
  Output pool_;
  Scales scales_ = Scales::none;
  mutable const std::byte* checked_ = nullptr;  ///< The scales that check_scales() saw last.
};

}  // namespace fourstroke::serving
