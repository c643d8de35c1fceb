#include "cuda/kernels/merge_parts.h"
#include "cuda/kernels/write_kv.h"
#include "cuda/launchers.h"
#include "cuda/ptx/launch.h"

namespace fourstroke::cuda {
namespace {

ptx::Grid grid_of(int warps) { return {(warps + kRowsInBlock - 1) / kRowsInBlock, kRowsInBlock * 32, 0}; }

}  // namespace

void FOURSTROKE_CUDA_BUILD::launch_merge_parts(const MergeParams& params, void* stream) {
  ptx::launch(merge_parts, grid_of(params.rows), stream, params);
}

void FOURSTROKE_CUDA_BUILD::launch_write_tokens(const WriteParams& params, void* stream) {
  ptx::launch(write_tokens, grid_of(params.owners * (params.sides[0].heads + params.sides[1].heads)), stream, params);
}

}  // namespace fourstroke::cuda
