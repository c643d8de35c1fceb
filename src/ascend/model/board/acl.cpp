// ACL's calls, on the board.
#include <tiling/platform/platform_ascendc.h>

#include <bit>
#include <cstring>

#include "ascend/model/api/numbers.h"
#include "ascend/model/board/board.h"

namespace model = fourstroke::ascend::model;
using fourstroke::concat;
using model::Board;
using model::Site;

namespace {

/// Checks one end of a copy, and notes the access if it lies on the device.
bool touch(Board& board, const model::Visit& visit, model::Use use, const void* address, size_t bytes, bool on_device) {
  model::Storage* storage = board.device.storage_at(address);
  const char* role = use == model::Use::read ? "source" : "target";
  if ((storage != nullptr) != on_device) {
    board.refuse(visit.name, visit.site,
                 concat("has a ", role, " that is ", on_device ? "not " : "", "in the device's memory"));
    return false;
  }
  if (!on_device || bytes == 0) return true;
  const auto offset = static_cast<uint64_t>(static_cast<const uint8_t*>(address) - storage->bytes.data());
  if (bytes > storage->size - offset) {
    board.refuse(visit.name, visit.site,
                 concat("runs to byte ", offset + bytes, " of its ", role, ", which has ", storage->size));
    return false;
  }
  // Programs often fetch an output with its padding, so the host may read what nothing has written.
  if (use == model::Use::read)
    bytes = storage->shadow.first_unwritten(offset, offset + bytes).value_or(offset + bytes) - offset;
  board.device.note_copy({storage, offset, {std::max<size_t>(bytes, 1)}, use}, visit);
  board.record_hazards();
  return true;
}

/// Without a source it fills. Without a stream it is the host's thread that copies, which waits for no stream.
aclError transfer(const char* name, Site site, void* target, size_t room, std::optional<const void*> source,
                  int32_t value, size_t bytes, aclrtMemcpyKind kind, std::optional<aclrtStream> stream) {
  const auto access = Board::get();
  Board& board = access.board;
  const std::optional<uint32_t> number = stream ? board.number_of(*stream) : model::Device::kHostThread;
  if (!number) return board.refuse(name, site, "names a stream that does not exist");
  if (bytes > room) return board.refuse(name, site, concat("moves ", bytes, " bytes into room for ", room));
  const model::Visit visit{.name = name, .site = site, .stream = *number};
  const auto on_device = [&](const void* address, aclrtMemcpyKind one_way) {
    if (kind == ACL_MEMCPY_DEFAULT) return board.device.storage_at(address) != nullptr;
    return kind == one_way || kind == ACL_MEMCPY_DEVICE_TO_DEVICE;
  };
  const bool from_device = on_device(source.value_or(nullptr), ACL_MEMCPY_DEVICE_TO_HOST);
  const bool to_device = on_device(target, ACL_MEMCPY_HOST_TO_DEVICE);
  if (bytes == 0) return ACL_SUCCESS;
  if (source == nullptr || target == nullptr) return board.refuse(name, site, "has a null pointer");
  if (source && !touch(board, visit, model::Use::read, *source, bytes, from_device)) return board.last_error;
  if (!touch(board, visit, model::Use::by_product, target, bytes, to_device)) return board.last_error;
  source ? std::memmove(target, *source, bytes) : std::memset(target, value, bytes);
  return ACL_SUCCESS;
}

template <class T>
aclError give(T* target, std::type_identity_t<T> value) {
  if (target == nullptr) return ACL_ERROR_INVALID_PARAM;
  *target = value;
  return ACL_SUCCESS;
}

/// Calls use(board, the stream's number).
template <class Use>
aclError with_stream(aclrtStream stream, const Use& use) {
  const auto access = Board::get();
  const std::optional<uint32_t> number = access->number_of(stream);
  if (!number) return ACL_ERROR_INVALID_PARAM;
  use(access.board, *number);
  return access->device.hung() ? ACL_ERROR_FAILURE : ACL_SUCCESS;
}

Board::Event& event_at(aclrtEvent event) { return *static_cast<Board::Event*>(event); }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

aclError aclInit(const char* /*config*/) { return Board::get(), ACL_SUCCESS; }
aclError aclFinalize() { return ACL_SUCCESS; }
const char* aclGetRecentErrMsg() { return Board::get()->last_message.c_str(); }
aclError aclrtGetLastError(aclrtLastErrLevel /*level*/) { return std::exchange(Board::get()->last_error, ACL_SUCCESS); }

aclError aclrtGetDeviceCount(uint32_t* count) { return give(count, 1); }
aclError aclrtSetDevice(int32_t device) { return device == 0 ? ACL_SUCCESS : ACL_ERROR_INVALID_PARAM; }
aclError aclrtGetDevice(int32_t* device) { return give(device, 0); }
aclError aclrtResetDevice(int32_t device) { return aclrtSetDevice(device); }
const char* aclrtGetSocName() { return Board::get()->device.chip().soc.data(); }

aclError aclrtGetRunMode(aclrtRunMode* mode) { return give(mode, ACL_HOST); }

aclError aclrtGetDeviceInfo(uint32_t device, aclrtDevAttr attribute, int64_t* value) {
  if (device != 0) return ACL_ERROR_INVALID_PARAM;
  return give(value, int64_t{Board::get()->device.chip().cores} * (attribute == ACL_DEV_ATTR_VECTOR_CORE_NUM ? 2 : 1));
}

aclError aclrtGetCurrentContext(aclrtContext* context) { return give(context, &Board::get().board); }
aclError aclrtCreateContext(aclrtContext* context, int32_t device) {
  return device == 0 ? aclrtGetCurrentContext(context) : ACL_ERROR_INVALID_PARAM;
}
aclError aclrtSetCurrentContext(aclrtContext /*context*/) { return ACL_SUCCESS; }
aclError aclrtDestroyContext(aclrtContext /*context*/) { return ACL_SUCCESS; }

aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy /*policy*/, Site site) {
  constexpr size_t kMostBytes = size_t{1} << 33;
  if (bytes == 0) return Board::get()->refuse("aclrtMalloc", site, "asks for 0 bytes");
  if (bytes > kMostBytes) return ACL_ERROR_BAD_ALLOC;
  const auto access = Board::get();
  uint8_t* allocation = access->device.allocate("of " + name_of(site), bytes);
  access->device.storage_at(allocation)->lenient = true;
  return give(address, allocation);
}

aclError aclrtFree(void* address, Site site) {
  if (address == nullptr) return ACL_ERROR_INVALID_PARAM;
  const auto access = Board::get();
  const model::Storage* storage = access->device.storage_at(address);
  if (storage == nullptr || storage->bytes.data() != address)
    return access->refuse("aclrtFree", site, "has an address that no aclrtMalloc holds");
  // It waits for no stream, and the memory may be given out again at once.
  touch(access.board, {.name = "aclrtFree", .site = site}, model::Use::by_product, address, storage->size, true);
  access->device.release(address);
  return ACL_SUCCESS;
}

aclError aclrtMallocHost(void** address, size_t bytes) {
  if (address == nullptr) return ACL_ERROR_INVALID_PARAM;
  *address = std::malloc(bytes);
  return *address != nullptr ? ACL_SUCCESS : ACL_ERROR_BAD_ALLOC;
}

aclError aclrtFreeHost(void* address) { return std::free(address), ACL_SUCCESS; }

aclError aclrtMemcpy(void* target, size_t room, const void* source, size_t bytes, aclrtMemcpyKind kind, Site site) {
  return transfer("aclrtMemcpy", site, target, room, source, 0, bytes, kind, std::nullopt);
}

aclError aclrtMemcpyAsync(void* target, size_t room, const void* source, size_t bytes, aclrtMemcpyKind kind,
                          aclrtStream stream, Site site) {
  return transfer("aclrtMemcpyAsync", site, target, room, source, 0, bytes, kind, stream);
}

aclError aclrtMemset(void* target, size_t room, int32_t value, size_t bytes, Site site) {
  return transfer("aclrtMemset", site, target, room, std::nullopt, value, bytes, ACL_MEMCPY_DEFAULT, std::nullopt);
}

aclError aclrtMemsetAsync(void* target, size_t room, int32_t value, size_t bytes, aclrtStream stream, Site site) {
  return transfer("aclrtMemsetAsync", site, target, room, std::nullopt, value, bytes, ACL_MEMCPY_DEFAULT, stream);
}

aclError aclrtCreateStream(aclrtStream* stream) {
  const auto access = Board::get();
  access->streams[++access->streams_made];
  return give(stream, reinterpret_cast<void*>(uintptr_t{access->streams_made}));  // NOLINT(performance-no-int-to-ptr)
}

aclError aclrtDestroyStream(aclrtStream stream) {
  return with_stream(stream, [&](Board& board, uint32_t number) {
    board.wait_for(number);
    if (stream != nullptr) board.streams.erase(number);
  });
}

aclError aclrtSynchronizeStream(aclrtStream stream) {
  return with_stream(stream, [](Board& board, uint32_t number) { board.wait_for(number); });
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t /*milliseconds*/) {
  return aclrtSynchronizeStream(stream);
}

aclError aclrtSynchronizeDevice() {
  return with_stream(nullptr, [](Board& board, uint32_t /*number*/) {
    for (const auto& entry : board.streams) board.wait_for(entry.first);
  });
}

aclError aclrtCreateEvent(aclrtEvent* event) {
  return event != nullptr ? give(event, new Board::Event) : ACL_ERROR_INVALID_PARAM;
}

aclError aclrtDestroyEvent(aclrtEvent event) { return delete static_cast<Board::Event*>(event), ACL_SUCCESS; }

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  return with_stream(stream, [&](Board& board, uint32_t number) {
    event_at(event) = {board.device.end_of(number), board.streams[number].us};
  });
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
  return with_stream(nullptr, [&](Board& board, uint32_t /*number*/) {
    board.device.await(model::Device::kHostThread, event_at(event).clock);
  });
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
  return with_stream(stream, [&](Board& board, uint32_t number) {
    board.device.await(number, event_at(event).clock);
    board.streams[number].us = std::max(board.streams[number].us, event_at(event).us);
  });
}

aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end) {
  return give(milliseconds, static_cast<float>((event_at(end).us - event_at(start).us) / 1000));
}

float aclFloat16ToFloat(aclFloat16 bits) { return std::bit_cast<half>(bits); }
aclFloat16 aclFloatToFloat16(float value) { return half(value).bits; }

uint32_t platform_ascendc::PlatformAscendC::GetCoreNumAic() const { return Board::get()->device.chip().cores; }

void platform_ascendc::PlatformAscendC::GetCoreMemSize(CoreMemType memory, uint64_t& bytes) const {
  using enum fourstroke::ascend::Memory;
  const fourstroke::ascend::Chip& chip = Board::get()->device.chip();
  const auto place = std::array{l0a, l0b, l0c, l1, gm, ub}.at(static_cast<size_t>(memory));
  bytes = place == gm ? static_cast<uint64_t>(chip.l2_megabytes) << 20 : chip.capacity(place);
}

// NOLINTEND(readability-identifier-naming)
