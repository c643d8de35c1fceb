// The kernel of write_kv(). It gives the same codes and scales as the CPU, whose rules are in core/formats.h.
//
// Of several tokens for one slot, the last must stay. So a hash gives each slot an owner, and an owner has one warp for
// each head of K and of V. That warp reads all the slots, 32 at a time, and writes its own in the order of the tokens.
// The number of owners is bounded by the size of the chip, so the work grows only as the tokens do.
#pragma once

#include <cfloat>

#include "cuda/kernels/fours.h"

namespace fourstroke::cuda {

FOURSTROKE_DEVICE bool is_ordinary(float value) { return fabsf(value) <= FLT_MAX; }

FOURSTROKE_DEVICE std::uint8_t int8_code(float value, float scale) {
  const float steps = is_ordinary(value) && fabsf(scale) > 0 ? ptx::div_rn(value, scale) : 0;
  return static_cast<std::uint8_t>(static_cast<int>(rintf(fminf(fmaxf(steps, -127), 127))));
}

/// sm_80 has no instruction for this. Adding 2^20 times a number's binade rounds it to three bits of fraction, and
/// E4M3's subnormals count as of the binade 2^-6. Times 2^-120, a float32 then has the code's own bits.
FOURSTROKE_DEVICE std::uint8_t e4m3_code(float value, float scale) {
  if (!is_ordinary(value)) return 0x7F;
  const float scaled = ptx::div_rn(value, scale == 0 ? 1 : scale);
  // Under a scale of 2^120, a code of 256 would decode to infinity.
  const float magnitude = fminf(fabsf(scaled), scale == 0x1p120F ? 240 : 448);
  const float rounder = ptx::float_of(ptx::bits_of(fmaxf(magnitude, 0x1p-6F)) & 0x7F800000) * 0x1p20F;
  const float rounded = magnitude + rounder - rounder;
  return static_cast<std::uint8_t>(ptx::bits_of(scaled) >> 31 << 7 | ptx::bits_of(rounded * 0x1p-120F) >> 20);
}

/// For a whole warp. Returns the scale as its type can hold it.
FOURSTROKE_DEVICE float fit_scale(const PoolSide& side, const std::byte* from) {
  float largest = 0;
  bool ordinary = true;
  for (int column = first_four(); column < side.tokens.width; column += kFourStep) {
    const Four values = load_four(side.tokens, from, column);
    FOURSTROKE_UNROLL
    for (const float value : values.at) {
      if (is_ordinary(value)) largest = fmaxf(largest, fabsf(value));
      ordinary = ordinary && is_ordinary(value);
    }
  }
  const bool is_int8 = side.pool.dtype == DType::int8;
  const float scale = ptx::div_rn(fminf(ptx::redux_max(largest), 0.99F * FLT_MAX), is_int8 ? 127 : 448);
  if (ptx::vote_any(!ordinary) && is_int8) return NAN;  // int8 has no code for NaN, so the scale carries it.
  const DType stored = side.pool.scales.dtype;
  if (stored == DType::float32) return scale;
  const uint32_t bits = narrow_pair(stored == DType::float16 ? fminf(scale, 65504) : scale, 0, stored);
  return widen_16_bits(static_cast<std::uint16_t>(bits), stored);
}

FOURSTROKE_DEVICE void store_codes(const Rows& pool, std::byte* row, int column, const Four& values, float scale) {
  Several<std::uint8_t, 4> codes;
  FOURSTROKE_UNROLL
  for (int n = 0; n < 4; ++n) {
    codes.at[n] = pool.dtype == DType::int8 ? int8_code(values.at[n], scale) : e4m3_code(values.at[n], scale);
  }
  if (pool.vectorized) return ptx::st_global(row + column, codes);
  FOURSTROKE_UNROLL
  for (int n = 0; n < 4; ++n) {
    if (column + n < pool.width) ptx::st_global(row + (column + n) * pool.strides[3], codes.at[n]);
  }
}

/// For a whole warp. Each address is always written by the same lane, which keeps two writes to a slot in order.
FOURSTROKE_DEVICE void write_row(const PoolSide& side, int token, int head, int page, int offset) {
  const Rows& pool = side.pool;
  const std::byte* from = at(side.tokens, 0, token, head);
  std::byte* to = at(pool, page, offset, head);
  const bool coded = pool.scales.data != nullptr;
  float scale = 0;
  if (side.fits_scales) {
    scale = fit_scale(side, from);
    if (first_four() == 0) store_float(at(pool.scales, page, offset, head), pool.scales.dtype, scale);
  } else if (coded) {
    scale = read_float(pool.scales, page, offset, head);
  }
  for (int column = first_four(); column < pool.width; column += kFourStep) {
    const Four values = load_four(side.tokens, from, column);
    coded ? store_codes(pool, to, column, values, scale) : store_four(pool, to, column, values);
  }
}

/// Fibonacci hashing spreads a run of slots evenly, and also one offset in many pages.
FOURSTROKE_DEVICE int owner_of(int slot, int owners) {
  return static_cast<int>(uint64_t{static_cast<uint32_t>(slot) * 0x9E3779B9U} * owners >> 32);
}

static FOURSTROKE_KERNEL(kRowsInBlock * 32, 1) write_tokens(FOURSTROKE_GRID_CONSTANT WriteParams params) {
  const int heads = params.sides[0].heads + params.sides[1].heads;
  const int warp = ptx::block_index() * kRowsInBlock + ptx::thread_index() / 32;
  const int owner = warp / heads;
  if (owner >= params.owners) return;
  const bool is_v = warp % heads >= params.sides[0].heads;
  const int head = warp % heads - (is_v ? params.sides[0].heads : 0);
  for (int first = 0; first < params.tokens; first += 32) {
    const int token = first + ptx::thread_index() % 32;
    const int64_t given = token < params.tokens ? read_index(params.slots, token) : -1;
    const int slot = static_cast<int>(given);
    const bool own = given >= 0 && given < params.capacity && owner_of(slot, params.owners) == owner;
    for (uint32_t lanes = ptx::vote_ballot(own); lanes != 0; lanes &= lanes - 1) {
      const int lane = ptx::lowest_bit(lanes);
      const int next = ptx::shfl_idx<32>(slot, lane);
      const int page = quotient(next, params.page_size);
      write_row(params.sides[is_v], first + lane, head, page, next - page * params.page_size.value);
    }
  }
}

}  // namespace fourstroke::cuda
