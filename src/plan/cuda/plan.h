// Plans a problem for an NVIDIA GPU. No device header is needed, so it works on any machine.
#pragma once

#include <span>

#include "core/problem.h"
#include "plan/cuda/schedule.h"
#include "plan/cuda/shapes.h"

namespace fourstroke::cuda {

struct Chip {
  std::string name;
  int architecture = 0;  ///< 80 for sm_80.
  int sms = 0;
  int shared_bytes = 0;  ///< Of one SM. Each resident block costs 1 KiB more than it asks for.
  int64_t l2_bytes = 0;
  double flops = 0;      ///< The peak of dense 16-bit products, each second.
  double bandwidth = 0;  ///< Bytes a second.
};

/// The chips that can be planned for by name.
std::span<const Chip> chips();

/// How one kernel would run a problem.
struct Tiling {
  int width = 0, v_width = 0;  ///< That its tiles are built for; at least the problem's.
  int block_rows = 0, block_keys = 0;
  int heads_per_task = 1;
  int threads = 0, shared_bytes = 0;
  int blocks_per_sm = 1;  ///< As far as registers go.
  int stages = 0;
  double peak_share = 0;  ///< For estimates: the share of the chip's peak that its products are assumed to reach.
  bool can_split = false;
  int workspace_bytes = 0;  ///< Besides partial results.
};

/// An entry of the kernel table.
struct KernelEntry {
  Kernel kernel;
  const char* name;
  Features features;
  /// Why it does not take the sizes of a problem; empty if it does.
  std::string (*limits)(const Problem&, const Chip&);
  Tiling (*tiling)(const Problem&);
  bool on_request = false;  ///< Only an override chooses it.
};

std::span<const KernelEntry> kernels();

struct Estimate {
  double flops = 0, bytes = 0;  ///< That the problem needs.
  double compute_us = 0, memory_us = 0, total_us = 0;
};

struct Plan {
  Chip chip;
  const KernelEntry* entry = nullptr;
  Tiling tiling;
  Schedule schedule;
  int blocks_per_sm = 0;
  std::size_t workspace_bytes = 0;
  Estimate estimate;
};

inline constexpr int kWorkspaceAlignment = 256;

/// Why no CUDA kernel takes the types or sizes of a problem; empty if some does.
std::string limits(const Problem& problem);
/// Why one kernel does not take a problem within those limits; empty if it does.
std::string refusal(const Problem& problem, const KernelEntry& entry, const Chip& chip);
Plan make_plan(const Problem& problem, const Chip& chip, const Overrides& overrides);
std::string to_json(const Problem& problem, const Plan& plan);
std::string report(const Problem& problem, const Plan& plan);

}  // namespace fourstroke::cuda
