#include "ascend/model/storage.h"

namespace fourstroke::ascend::model {
namespace {

std::string describe(const Conflict& conflict, const Access& access, const Visit& visit) {
  const char* verb = access.use == Use::read ? " reads " : access.use == Use::atomic ? " adds to " : " overwrites ";
  if (!conflict.other) return concat(visit.name, verb, "byte ", conflict.offset, ", which nothing has written");
  const std::string other = conflict.other->place().text();
  if (conflict.kind == HazardKind::overwritten) return concat(visit.name, verb, "the unread result of ", other);
  return concat(visit.name, verb, "what ", other, " may still be ", conflict.other_wrote ? "writing" : "reading");
}

/// A kernel may write to GM through a plain pointer, which the model does not see. Nor does a sample, which holds
/// no values, see what the groups that it leaves out would write.
bool was_written_unseen(const Storage& storage, uint64_t offset) {
  return storage.memory == Memory::gm && (offset >= storage.bytes.size() || storage.bytes[offset] != Storage::kPoison);
}

/// The first unwritten byte that is more than the rest of a block, or in L1 of a fractal, whose start is written.
std::optional<uint64_t> first_unwritten_but_padding(const Access& access) {
  const uint64_t unit = access.storage->memory == Memory::l1 ? kFractal * kBlockBytes : kBlockBytes;
  for (uint64_t run = 0; run < access.extent.count; ++run) {
    const uint64_t begin = access.offset + run * access.extent.stride, end = begin + access.extent.bytes;
    for (uint64_t from = begin; const auto gap = access.storage->shadow.first_unwritten(from, end);) {
      if ((*gap - begin) % unit == 0) return gap;
      from = *gap + unit - (*gap - begin) % unit;
    }
  }
  return std::nullopt;
}

}  // namespace

std::string Storage::name_at(uint64_t offset) const {
  const Label* found = nullptr;
  for (const Label& label : labels) {
    const bool candidate = label.buffer.memory == memory && label.buffer.offset <= offset;
    if (candidate && (found == nullptr || label.buffer.offset > found->buffer.offset)) found = &label;
  }
  if (found == nullptr) return name;
  const uint64_t slot = (offset - found->buffer.offset) / found->buffer.slot_bytes % found->buffer.slots;
  return concat(name, " ", found->name, "[", slot, "]");
}

void judge(const Access& access, const Visit& visit, const Clock& clock, const Order& order, HazardLog& log) {
  Storage& storage = *access.storage;
  if (storage.input) return;
  const bool is_first_write =
      access.use != Use::read && storage.shadow.first_unwritten(access.offset, access.offset + 1).has_value();
  std::optional<Conflict> conflict = storage.shadow.touch(access, visit, clock, order);
  const bool is_arithmetic = visit.lane != Visit::kHostLane && pipe_of(visit.lane) == Pipe::vector;
  if (conflict && conflict->kind == HazardKind::overwritten && storage.lenient && is_arithmetic) return;
  if (conflict && conflict->kind == HazardKind::unwritten && storage.lenient) {
    const std::optional<uint64_t> gap = first_unwritten_but_padding(access);
    if (!gap) return;
    conflict->offset = *gap;
  }
  if (!conflict || (conflict->kind == HazardKind::unwritten && was_written_unseen(storage, conflict->offset))) return;
  Hazard hazard{visit.place(), conflict->kind, storage.name_at(conflict->offset), describe(*conflict, access, visit)};
  if (const std::optional<Visit>& other = conflict->other) {
    hazard.other = other->place();
    // The model plays cores one after the other, so a read can happen to come before the write that it is meant for.
    const bool read_too_early = is_first_write && !conflict->other_wrote;
    if (read_too_early) log.forget_unwritten(other->site);
    if (hazard.kind == HazardKind::race) hazard.remedy = read_too_early ? remedy(visit, *other) : remedy(*other, visit);
  }
  log.add(std::move(hazard));
}

}  // namespace fourstroke::ascend::model
