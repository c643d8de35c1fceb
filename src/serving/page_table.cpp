#include "serving/page_table.h"

#include <numeric>

#include "core/checks.h"

namespace fourstroke::serving {

PageTable::PageTable(int64_t pages, int64_t page_size) : page_size_(page_size), references_(pages), free_(pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

int64_t PageTable::add(PagedSequence sequence) {
  for (const int32_t page : sequences_.emplace(next_id_, std::move(sequence)).first->second.pages) ++references_[page];
  return next_id_++;
}

PagedSequence& PageTable::at(int64_t id) {
  const auto entry = sequences_.find(id);
  if (entry == sequences_.end())
    fail("sequence ", id, " is not in the cache; expected one that was added and not freed");
  return entry->second;
}

void PageTable::truncate(PagedSequence& sequence, int64_t length) {
  for (; std::ssize(sequence.pages) > ceil_div(length, page_size_); sequence.pages.pop_back())
    release(sequence.pages.back());
  sequence.length = length;
}

void PageTable::erase(int64_t id) {
  truncate(at(id), 0);
  sequences_.erase(id);
}

std::vector<PageCopy> PageTable::make_room(std::span<PagedSequence* const> sequences, std::span<const Range> tokens) {
  const auto pages_after = [&](std::size_t n) { return ceil_div(sequences[n]->length + tokens[n].size(), page_size_); };
  const auto writes_last_page = [&](std::size_t n) { return !tokens[n].empty() && ends_within_page(*sequences[n]); };

  int64_t needed = 0;
  std::unordered_map<int32_t, int32_t> leavers;  // The last sequence left on a shared page needs no copy.
  for (std::size_t n = 0; n < sequences.size(); ++n) {
    const std::vector<int32_t>& pages = sequences[n]->pages;
    needed += pages_after(n) - std::ssize(pages);
    if (writes_last_page(n) && ++leavers[pages.back()] < references_[pages.back()]) ++needed;
  }
  if (needed > free_pages()) {
    fail("the cache is full: the append needs ", needed, " more pages of ", page_size_, " tokens, and ", free_pages(),
         " of ", references_.size(), " are free");
  }
  std::vector<PageCopy> copies;
  copies.reserve(sequences.size());
  for (std::size_t n = 0; n < sequences.size(); ++n)
    sequences[n]->pages.reserve(std::bit_ceil<std::size_t>(pages_after(n)));

  // Nothing below can throw.
  for (std::size_t n = 0; n < sequences.size(); ++n) {
    std::vector<int32_t>& pages = sequences[n]->pages;
    if (writes_last_page(n) && references_[pages.back()] > 1) {
      copies.push_back({pages.back(), take()});
      release(pages.back());
      pages.back() = copies.back().to;
    }
    while (std::ssize(pages) < pages_after(n)) pages.push_back(take());
  }
  return copies;
}

int32_t PageTable::take() {
  const int32_t page = free_.back();
  free_.pop_back();
  references_[page] = 1;
  return page;
}

void PageTable::release(int32_t page) {
  if (--references_[page] == 0) free_.push_back(page);
}

}  // namespace fourstroke::serving
