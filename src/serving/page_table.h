// Which pages each sequence of a cache holds. Counts references, and touches no K or V.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "core/range.h"

namespace fourstroke::serving {

struct PagedSequence {
  int64_t length = 0;
  std::vector<int32_t> pages;
  /// MXFP8's scales for V span 32 tokens, so the values of the group still open are kept to quantize it anew.
  std::vector<float> open_group;
};

struct PageCopy {
  int32_t from, to;
};

class PageTable {
 public:
  PageTable(int64_t pages, int64_t page_size);

  int64_t add(PagedSequence sequence);
  [[nodiscard]] PagedSequence& at(int64_t id);
  void truncate(PagedSequence& sequence, int64_t length);
  void erase(int64_t id);
  [[nodiscard]] int64_t free_pages() const { return std::ssize(free_); }

  /// Gives each sequence pages of its own for its new tokens, or throws and changes nothing. Lengths stay as they are.
  std::vector<PageCopy> make_room(std::span<PagedSequence* const> sequences, std::span<const Range> tokens);

 private:
  [[nodiscard]] bool ends_within_page(const PagedSequence& sequence) const { return sequence.length % page_size_ != 0; }
  int32_t take();
  void release(int32_t page);

  int64_t page_size_;
  std::vector<int32_t> references_, free_;
  std::unordered_map<int64_t, PagedSequence> sequences_;
  int64_t next_id_ = 0;
};

}  // namespace fourstroke::serving
