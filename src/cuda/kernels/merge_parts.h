// The kernel of merge(). A warp takes a row, and each of its lanes first takes the lse of one part.
//
// The result may be one of the parts. A lane writes only columns that it has read from every part, and the lse is
// written after all lanes have read theirs.
#pragma once

#include "cuda/kernels/fours.h"
#include "cuda/kernels/softmax.h"

namespace fourstroke::cuda {

static FOURSTROKE_KERNEL(kRowsInBlock * 32, 1) merge_parts(FOURSTROKE_GRID_CONSTANT MergeParams params) {
  static_assert(kMostParts == 32);
  const int row = ptx::block_index() * kRowsInBlock + ptx::thread_index() / 32;
  if (row >= params.rows) return;
  const int lane = ptx::thread_index() % 32;
  const int head = row % params.heads, token = row / params.heads % params.tokens;
  const int batch = row / params.heads / params.tokens;

  const float lse = lane < params.parts ? ptx::ld_global<float>(at(params.lses[lane], batch, head, token)) : kHidden;
  const float largest = warp_max(lse);
  const float weight = lse == kHidden ? 0 : lse == largest ? 1 : expf(lse - largest);
  const float total = warp_sum(weight);
  const float share = weight / total;
  // The values of a part without keys are never read.
  const uint32_t with_keys = ptx::vote_ballot(lse != kHidden);
  ptx::syncwarp();
  if (lane == 0 && params.lse.data != nullptr)
    ptx::st_global(at(params.lse, batch, head, token), largest + logf(total));

  // Lanes beyond the width stay in the loop, since the shuffle needs them all.
  for (int column = first_four(); column - first_four() < params.out.width; column += kFourStep) {
    const bool inside = column < params.out.width;
    Four sum{};
    for (int part = 0; part < params.parts; ++part) {
      const float factor = ptx::shfl_idx<32>(share, part);
      if (!inside || (with_keys >> part & 1) == 0) continue;
      const Four values = load_four(params.outs[part], at(params.outs[part], batch, token, head), column);
      FOURSTROKE_UNROLL
      for (int n = 0; n < 4; ++n) sum.at[n] += factor * values.at[n];
    }
    if (inside) store_four(params.out, at(params.out, batch, token, head), column, sum);
  }
}

}  // namespace fourstroke::cuda
