// The host's way into the kernels. Each source is built twice: by nvcc, and for the emulator in the tests.
#pragma once

#include "cuda/params.h"

namespace fourstroke::cuda {

struct Launch {
  Params params;
  int width = 0;  ///< Tiling::width
  int sms = 0;
  void* stream = nullptr;
};

/// Queues its kernel on the current device, or throws before it has queued anything. There is at least one task.
using Launcher = void(const Launch&);

/// The same for merge() and write_kv(). There is at least one row.
using MergeLauncher = void(const MergeParams&, void* stream);
using WriteLauncher = void(const WriteParams&, void* stream);

namespace compiled {
Launcher launch_prefill, launch_decode, launch_latent, launch_hopper, launch_merge;
MergeLauncher launch_merge_parts;
WriteLauncher launch_write_tokens;
}  // namespace compiled

namespace emulated {
Launcher launch_prefill, launch_decode, launch_latent, launch_hopper, launch_merge;
MergeLauncher launch_merge_parts;
WriteLauncher launch_write_tokens;
}  // namespace emulated

}  // namespace fourstroke::cuda
