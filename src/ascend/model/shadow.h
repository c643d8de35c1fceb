// Who last wrote and read each byte of a memory, and whether synchronization orders a new access after them.
#pragma once

#include "ascend/model/order.h"

namespace fourstroke::ascend::model {

struct Conflict {
  HazardKind kind;
  uint64_t offset;
  std::optional<Visit> other;
  bool other_wrote = true;
};

class Shadow {
 public:
  /// Notes the access. `clock` is what has finished when `visit` starts.
  std::optional<Conflict> touch(const Access& access, const Visit& visit, const Clock& clock, const Order& order);
  /// The earlier accesses that a scalar one of a few bytes depends on.
  [[nodiscard]] std::vector<Visit> dependences(const Access& access) const;
  [[nodiscard]] std::optional<uint64_t> first_unwritten(uint64_t begin, uint64_t end) const;

 private:
  struct Write {
    Visit visit;
    uint64_t serial;
    uint64_t bytes_to_read;  ///< All that it wrote; 0 for a by-product.
    bool patches;
  };
  struct Reader {
    Visit visit;
    bool adds;  ///< Atomically.
  };
  /// Bytes with one history. Those never touched have no span.
  struct Span {
    uint64_t end;
    std::optional<Write> write;
    std::vector<Reader> readers;  ///< The latest of each lane since the write.
  };
  using Spans = std::map<uint64_t, Span>;
  class Inspection;

  Spans::iterator split_at(uint64_t offset);
  void read(uint64_t begin, uint64_t end, bool adds, Inspection& inspection);
  void write(uint64_t begin, uint64_t end, const Write& write, Inspection& inspection);

  Spans spans_;
  uint64_t writes_ = 0;
  bool has_adders_ = false;
};

}  // namespace fourstroke::ascend::model
