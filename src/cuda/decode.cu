#include "cuda/kernels/attention.h"
#include "cuda/kernels/merge.h"

namespace fourstroke::cuda {

void FOURSTROKE_CUDA_BUILD::launch_decode(const Launch& launch) { launch_shape<Kernel::decode>(launch); }
void FOURSTROKE_CUDA_BUILD::launch_latent(const Launch& launch) { launch_shape<Kernel::latent>(launch); }

void FOURSTROKE_CUDA_BUILD::launch_merge(const Launch& launch) {
  const Schedule& schedule = launch.params.schedule;
  const int blocks = schedule.tasks / schedule.kv_splits * (schedule.block_rows / kRowsInBlock);
  ptx::launch(merge_splits, {blocks, kRowsInBlock * 32, 0}, launch.stream, launch.params);
}

}  // namespace fourstroke::cuda
