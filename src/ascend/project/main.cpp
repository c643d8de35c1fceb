// Runs the exported attention, checks it against the float64 results in data/, and times it.
//
//     attention [DATA FOLDER] [TIMED LAUNCHES]
#include <cmath>
#include <cstdio>
#include <cstring>
#include <fstream>

#include "ascend/driver/launch.h"
#include "npu.h"
#include "plan/ascend/layout.h"
#include "problem.h"

namespace fourstroke::ascend {
namespace {

#ifdef FOURSTROKE_MODEL
constexpr const char* kHowTimed = "simulated";
constexpr int kTimedLaunches = 0;
#else
constexpr const char* kHowTimed = "measured";
constexpr int kTimedLaunches = 50;
#endif

template <class T>
std::vector<T> read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  std::vector<T> values(file ? static_cast<size_t>(file.tellg()) / sizeof(T) : 0);
  file.seekg(0).read(reinterpret_cast<char*>(values.data()), static_cast<std::streamsize>(values.size() * sizeof(T)));
  if (!file) throw std::runtime_error("cannot read " + path);
  return values;
}

using Addresses = std::map<std::string, uint8_t*>;

KernelArguments place_tensors(Npu& npu, const std::string& folder, Addresses& addresses) {
  KernelArguments arguments;
  for (const DeviceTensor& tensor : kTensors) {
    uint8_t*& address = addresses[tensor.name];
    if (address == nullptr && tensor.is_input) {
      const std::string path = folder + "/" + tensor.name + ".bin";
      const auto bytes = read_file<uint8_t>(path);
      if (bytes.size() != tensor.bytes)
        throw std::runtime_error(path + " should have " + std::to_string(tensor.bytes) + " bytes");
      address = npu.upload(bytes);
    }
    if (address == nullptr) address = npu.allocate(tensor.bytes);
    arguments.*tensor.argument = tensor.form;
    (arguments.*tensor.argument).address = reinterpret_cast<uintptr_t>(address);
  }
  return arguments;
}

/// In microseconds.
double launch_once(const Npu& npu, const TilingData& tiling, const KernelArguments& arguments) {
  aclrtEvent start = nullptr, end = nullptr;
  check(aclrtCreateEvent(&start), "aclrtCreateEvent");
  check(aclrtCreateEvent(&end), "aclrtCreateEvent");
  check(aclrtRecordEvent(start, npu.stream), "aclrtRecordEvent");
  launch_kernels(tiling, arguments, npu.stream);
  check(aclrtRecordEvent(end, npu.stream), "aclrtRecordEvent");
  npu.finish_launch();
  float milliseconds = 0;
  check(aclrtEventElapsedTime(&milliseconds, start, end), "aclrtEventElapsedTime");
  aclrtDestroyEvent(start);
  aclrtDestroyEvent(end);
  return 1e3 * milliseconds;
}

/// A float of any format without infinities or NaN, which then come out too large and so fail the check.
double decode(uint32_t bits, int exponent_bits, int mantissa_bits) {
  const auto exponent = static_cast<int>(bits >> mantissa_bits & ((1U << exponent_bits) - 1));
  const uint32_t mantissa = (bits & ((1U << mantissa_bits) - 1)) | (exponent != 0 ? 1U << mantissa_bits : 0);
  const double magnitude = std::ldexp(mantissa, std::max(exponent, 1) - (1 << (exponent_bits - 1)) + 1 - mantissa_bits);
  return (bits >> (exponent_bits + mantissa_bits) & 1) != 0 ? -magnitude : magnitude;
}

/// A result of the kernel, back on the host.
struct Result {
  Result(const Addresses& addresses, const char* name) {
    for (const DeviceTensor& tensor : kTensors) {
      if (std::strcmp(tensor.name, name) != 0) continue;
      bytes = Npu::download<uint8_t>(addresses.at(name), tensor.bytes);
      form = tensor.form;
    }
  }

  [[nodiscard]] uint32_t bits(const std::array<int64_t, 3>& row, uint32_t column = 0) const {
    uint32_t value = 0;
    const uint32_t size = bytes_of(form.type);
    std::memcpy(&value, &bytes.at((offset_of(form, row[0], row[1], row[2]) + column) * size), size);
    return value;
  }

  std::vector<uint8_t> bytes;
  Array form;
};

double value_at(OutputType type, const Result& out, const Result& scales, const std::array<int64_t, 3>& row,
                uint32_t column) {
  const uint32_t bits = out.bits(row, column);
  if (type == OutputType::int8) return static_cast<int8_t>(bits) * decode(scales.bits(row), 8, 23);
  if (type == OutputType::mxfp8)
    return std::ldexp(decode(bits, 4, 3), static_cast<int>(scales.bits(row, column / kMxBlock)) - 127);
  return type == OutputType::float16 ? decode(bits, 5, 10) : decode(bits, 8, type == OutputType::float32 ? 23 : 7);
}

bool check_values(const TilingData& tiling, const Addresses& addresses, const std::string& folder) {
  const auto rows = read_file<std::array<int64_t, 3>>(folder + "/expected_rows.bin");
  const auto exact = read_file<double>(folder + "/expected_out.bin");
  const auto exact_lse = read_file<float>(folder + "/expected_lse.bin");
  const Result out(addresses, "out"), scales(addresses, "out_scales"), lse(addresses, "lse");
  double error = 0, norm = 1e-300, lse_error = 0;
  for (size_t row = 0; row < rows.size(); ++row) {
    for (uint32_t column = 0; column < tiling.v_head_dim; ++column) {
      const double wanted = exact.at(row * tiling.v_head_dim + column);
      error += std::pow(value_at(tiling.output, out, scales, rows[row], column) - wanted, 2);
      norm += wanted * wanted;
    }
    float got = 0;
    const uint32_t bits = lse.bits(rows[row]);
    std::memcpy(&got, &bits, sizeof got);
    const double off = got == exact_lse.at(row) ? 0 : std::abs(got - exact_lse[row]) / (1 + std::abs(got));
    if (off > lse_error || std::isnan(off)) lse_error = off;
  }
  error = std::sqrt(error / norm);
  const bool right = !rows.empty() && error <= kTolerance && lse_error <= kLseTolerance;
  std::printf("values:    %s on %zu rows: error %.2e (at most %.2e), lse %.2e (at most %.2e)\n",
              right ? "right" : "WRONG", rows.size(), error, kTolerance, lse_error, kLseTolerance);
  return right;
}

bool run(const std::string& folder, int timed_launches) {
  Npu npu;
  int64_t cores = 0;
  check(aclrtGetDeviceInfo(0, ACL_DEV_ATTR_CUBE_CORE_NUM, &cores), "aclrtGetDeviceInfo");
  std::printf("device:    %s with %d cube cores; planned for the %s with %u\n", aclrtGetSocName(),
              static_cast<int>(cores), kChip.name.data(), kChip.cores);

  // The host tiling. A mixed kernel may not launch more blocks than the part has cores.
  const Workload workload = exported_workload();
  Design design = exported_design();
  design.cores_used = std::min(design.cores_used, static_cast<uint32_t>(cores));
  const Footprint footprint = lay_out(kChip, workload, design);
  if (const auto memory = footprint.overflow(kChip))
    throw std::runtime_error(std::string("the design does not fit ") + name_of(*memory));
  const TilingData tiling = tiling_of(workload, design, footprint);
  std::printf("problem:   batch %u, %u heads on %u, %u queries, %u keys, widths %u and %u, %s\n", workload.batch,
              workload.kv_heads * workload.group, workload.kv_heads, workload.most_queries, workload.most_keys,
              workload.depth(), workload.v_head_dim, name_of(workload.numbers));
  std::printf("tiling:    %u rows x %u keys, %u splits, %u cores\n", design.m_eff(), design.block_kv, design.kv_splits,
              design.cores_used);

  Addresses addresses;
  KernelArguments arguments = place_tensors(npu, folder, addresses);
  arguments.workspace = reinterpret_cast<uintptr_t>(npu.allocate(footprint.used(Memory::gm)));
  std::fflush(stdout);  // A launch that hangs should not take these lines with it.
  std::vector<double> times{launch_once(npu, tiling, arguments)};
  const bool right = check_values(tiling, addresses, folder);

  // The first launch also loads the kernel.
  if (timed_launches > 0) times.clear();
  for (int launch = 0; launch < timed_launches; ++launch) times.push_back(launch_once(npu, tiling, arguments));
  std::sort(times.begin(), times.end());
  const double median = times[times.size() / 2];
  std::printf("time:      %s %.1f us (median of %zu, least %.1f), estimated %.1f us, ratio %.2f\n", kHowTimed, median,
              times.size(), times.front(), kEstimatedUs, median / kEstimatedUs);
  return right;
}

}  // namespace
}  // namespace fourstroke::ascend

int main(int argc, char** argv) try {
  return fourstroke::ascend::run(argc > 1 ? argv[1] : "data",
                                 argc > 2 ? std::stoi(argv[2]) : fourstroke::ascend::kTimedLaunches)
             ? 0
             : 1;
} catch (const std::exception& error) {
  std::printf("error:     %s\n", error.what());
  return 2;
}
