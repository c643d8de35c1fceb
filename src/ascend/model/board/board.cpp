#include "ascend/model/board/board.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "ascend/model/api/sync.h"
#include "ascend/model/call.h"
#include "ascend/model/usage.h"

namespace fourstroke::ascend::model {
namespace {

constexpr uint32_t kDefaultStream = 1, kMostBlocks = 65535;

constexpr const char* kRecordVariable = "FOURSTROKE_MODEL_RECORD";

Board* the_board = nullptr;

/// A program may crash before its first call of ACL.
[[gnu::constructor]] void start_recording() {
  if (std::getenv(kRecordVariable) != nullptr) Board::get();
}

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

JsonObject json_of_site(Site site) { return JsonObject().add("file", site.file).add("line", site.line); }

}  // namespace

namespace builtins {
thread_local int64_t block_idx = 0, block_num = 0;
}

Board::Board() : device(chosen_chip()) {
  const char* path = std::getenv(kRecordVariable);
  if (path == nullptr) return;
  record_file_ = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  spans_left_ = std::getenv("FOURSTROKE_MODEL_TIMELINE") != nullptr ? kMostSpans : 0;
  const rlimit none{};
  setrlimit(RLIMIT_CORE, &none);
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
  std::vector<JsonObject> hazards;
  for (const Hazard& hazard : device.hazards()) hazards.push_back(hazard.to_json());
  const JsonObject line = JsonObject().add("hazards", hazards);
  if (std::exchange(recorded_hazards_, line.text()) != line.text()) record(line);
}

/// A handler should not allocate, but the program is lost anyway. If this hangs or crashes, only the details are too.
void Board::on_signal(int number) {
  std::signal(number, SIG_DFL);
  std::signal(SIGALRM, [](int) { std::raise(SIGABRT); });
  std::signal(SIGABRT, SIG_DFL);
  alarm(2);
  the_board->record(JsonObject().add("latest_call", json_of_site(Core::latest_call())));
  the_board->record_hazards();
  std::fflush(nullptr);
  std::raise(number);
}

void Board::give_up(const std::string& why) const {
  if (record_file_ < 0) std::fprintf(stderr, "%s\n", why.c_str());
  record(JsonObject().add("refusal", why));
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

void Board::launch(const LaunchRequest& request, const KernelInfo& kernel, const std::function<void()>& body) {
  const Chip& chip = device.chip();
  const Cores cores{request.blocks, kernel.kind};
  const std::optional<uint32_t> number = number_of(request.stream);
  const uint32_t most = cores.mixed() ? chip.cores : kMostBlocks;
  if (!number || cores.blocks < 1 || cores.blocks > most) {
    refuse(kernel.name, request.site,
           !number ? "is launched on a stream that does not exist"
                   : concat("is launched with ", cores.blocks, " blocks; the ", chip.name, " takes 1 to ", most,
                            " of this kind"));
    return;
  }
  if (device.hung()) return;
  const uint64_t before = device.statistics().instructions;
  Core::set_latest_call(kernel.site);
  JsonObject json = json_of_site(request.site).add("kernel", kernel.name);
  json.add("kind", std::array{"vector", "cube", "mix(1, 1)", "mix(1, 2)"}.at(static_cast<size_t>(kernel.kind)));
  record(JsonObject().add("running", json.add("blocks", cores.blocks)));
  LaunchTiming timing;
  try {
    timing = device.launch(
        {.cores = cores, .compiled = kernel.compiled, .stream = *number, .spans_by_lines = true, .lenient = true},
        body);
  } catch (const NotModelled& error) {
    give_up(error.what());
  }
  record_hazards();
  if (device.hung()) {
    last_message = concat(kernel.name, " hangs");
    return record(JsonObject().add("hung", json));
  }
  Stream& stream = streams[*number];
  const double start_us = std::exchange(stream.idle, false) ? kLaunchUs : 0;
  const double us = start_us + timing.cycles / chip.cycles_per_us();
  stream.us += us;
  json.add("estimated_us", us).add("instructions", device.statistics().instructions - before);
  json.add("pipes", pipe_usage(timing.timing, [](int flag) { return concat("flag ", flag); }));
  if (spans_left_ > 0) json.add("timeline", timeline_by_lines(chip, timing).add("start_us", start_us));
  spans_left_ -= std::min(spans_left_, timing.timing.spans.size() + 1);
  record(JsonObject().add("launch", json));
}

const LaunchRequest*& LaunchRequest::latest() {
  thread_local const LaunchRequest* request = nullptr;
  return request;
}

void run_on_cores(const KernelInfo& kernel, void (*run)(const void*), const void* body) {
  const LaunchRequest* request = LaunchRequest::latest();
  // The caller may be a kernel, whose launch holds the board.
  if (request == nullptr) {
    (the_board != nullptr ? *the_board : Board::get().board)
        .give_up(concat(name_of(kernel.site), ": the kernel ", kernel.name, " is called without <<<...>>>"));
  }
  Board::get()->launch(*request, kernel, [=] {
    builtins::block_idx = identity().block;
    builtins::block_num = identity().blocks;
    run(body);
  });
}

void refuse_arguments(uint64_t given, uint64_t expected) {
  Board::get()->give_up(concat(name_of(LaunchRequest::latest()->site), ": the launch has ", given,
                               " arguments for the kernel, which takes ", expected));
}

}  // namespace fourstroke::ascend::model

/// For `fourstroke check`, before it compiles anything. JSON with the chip's `target` and `architecture`, or an
/// `error`.
extern "C" const char* fourstroke_model_chip(const char* target) {
  using namespace fourstroke;
  thread_local std::string answer;
  try {
    const ascend::Chip& chip = ascend::chip_of_target(target);
    answer = JsonObject().add("target", target_of(chip)).add("architecture", chip.architecture()).text();
  } catch (const Error& error) {
    answer = JsonObject().add("error", error.what()).text();
  }
  return answer.c_str();
}
