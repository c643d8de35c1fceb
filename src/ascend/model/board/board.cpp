#include "ascend/model/board/board.h"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "ascend/model/call.h"
#include "ascend/model/usage.h"

namespace fourstroke::ascend::model {
namespace {

constexpr uint32_t kDefaultStream = 1, kMostBlocks = 65535;

Board* the_board = nullptr;
std::atomic<const char*> running_kernel = nullptr;

const Chip& chosen_chip() {
  const char* target = std::getenv("FOURSTROKE_MODEL_TARGET");
  return chip_of_target(target != nullptr ? target : "ascend-910b2");
}

JsonObject timeline_by_lines(const Chip& chip, const LaunchTiming& launch) {
  std::vector<JsonObject> spans;
  for (const Span& span : launch.timing.spans)
    spans.push_back(json_of(span).add("call", span.call).add("source", name_of(span.site)));
  return timeline_json(chip, launch, spans);
}

}  // namespace

Board::Board() : device(chosen_chip()) {
  const char* path = std::getenv("FOURSTROKE_MODEL_RECORD");
  if (path == nullptr) return;
  record_file_ = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  with_timeline_ = std::getenv("FOURSTROKE_MODEL_TIMELINE") != nullptr;
  // The last is how `fourstroke check` ends a program that runs for too long.
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGTERM}) std::signal(number, on_signal);
}

/// Never destroyed, since a program's own static objects may still call ACL.
Board::Access Board::get() {
  static std::mutex mutex;
  std::unique_lock lock(mutex);
  if (the_board == nullptr) the_board = new Board;
  return {std::move(lock), *the_board};
}

void Board::record(const JsonObject& line) const {
  const std::string text = line.text() + "\n";
  if (record_file_ >= 0 && ::write(record_file_, text.data(), text.size()) < 0) std::perror("the model's record");
}

void Board::record_hazards() {
  if (std::exchange(recorded_hazards_, device.hazards().size()) == device.hazards().size()) return;
  std::vector<JsonObject> hazards;
  for (const Hazard& hazard : device.hazards()) hazards.push_back(hazard.to_json());
  record(JsonObject().add("hazards", hazards));
}

/// A handler should not allocate, but the program is lost anyway. If this hangs or crashes, only the details are too.
void Board::on_signal(int number) {
  std::signal(number, SIG_DFL);
  std::signal(SIGALRM, [](int) { std::raise(SIGABRT); });
  std::signal(SIGABRT, SIG_DFL);
  alarm(2);
  if (const char* kernel = running_kernel) {
    const Site site = Core::latest_call();
    the_board->record(JsonObject().add("stopped_in", JsonObject().add("kernel", kernel).add("file", site.file).add("line", site.line)));
  }
  the_board->record_hazards();
  std::fflush(nullptr);
  std::raise(number);
}

void Board::end_program(const JsonObject& why) {
  record(why);
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

aclError Board::refuse(const char* call, Site site, const std::string& message) {
  last_message = concat(call, " ", message);
  device.log().add({{call, site, "host", "its thread"}, HazardKind::bad_parameter, "no buffer", last_message});
  record_hazards();
  return last_error = ACL_ERROR_INVALID_PARAM;
}

std::optional<uint32_t> Board::number_of(aclrtStream stream) const {
  const auto number = stream == nullptr ? kDefaultStream : reinterpret_cast<uintptr_t>(stream);
  return number <= streams_made && streams.contains(number) ? std::optional<uint32_t>(number) : std::nullopt;
}

void Board::wait_for(uint32_t stream) {
  device.await(Device::kHostThread, device.end_of(stream));
  streams[stream].idle = true;
}

void Board::launch(const LaunchRequest& request, const std::function<void()>& kernel) {
  const Chip& chip = device.chip();
  const Cores cores{request.blocks, request.kind};
  const std::optional<uint32_t> number = number_of(request.stream);
  const uint32_t most = cores.mixed() ? chip.cores : kMostBlocks;
  if (!number || cores.blocks < 1 || cores.blocks > most) {
    refuse(request.name, request.site,
           !number ? "is launched on a stream that does not exist"
                   : concat("is launched with ", cores.blocks, " blocks; the ", chip.name, " takes 1 to ", most, " of this kind"));
    return;
  }
  if (device.hung()) return;
  const uint64_t before = device.statistics().instructions;
  Core::set_latest_call(request.site);
  running_kernel = request.name;
  LaunchTiming timing;
  try {
    timing = device.launch({cores, request.compiled, *number, {}, 0, true}, kernel);
  } catch (const NotModelled& error) {
    if (record_file_ < 0) std::fprintf(stderr, "%s\n", error.what());
    end_program(JsonObject().add("lacks", error.what()));
  }
  running_kernel = nullptr;
  record_hazards();
  if (device.hung()) {
    last_message = concat(request.name, " hangs: ", device.hazards().back().text());
    return record(JsonObject().add("hung", request.name));
  }
  Stream& stream = streams[*number];
  const double us = timing.cycles / chip.cycles_per_us() + (std::exchange(stream.idle, false) ? kLaunchUs : 0);
  stream.us += us;
  JsonObject json;
  json.add("kernel", request.name).add("file", request.site.file).add("line", request.site.line).add("blocks", cores.blocks);
  json.add("estimated_us", us).add("instructions", device.statistics().instructions - before);
  json.add("pipes", pipe_usage(timing.timing, [](int flag) { return concat("flag ", flag); }));
  if (with_timeline_) json.add("timeline", timeline_by_lines(chip, timing));
  record(JsonObject().add("launch", json));
}

void LaunchRequest::run(void (*kernel)(void*), void* closure) const {
  Board::get()->launch(*this, [=] { kernel(closure); });
}

}  // namespace fourstroke::ascend::model
