// Where the TMA and wgmma find elements in shared memory, after the PTX ISA's canonical layouts and its table of
// the matrix descriptor. Only the swizzles of 128 and 64 bytes are modelled, for 16-bit elements.
#pragma once

#include <cstdint>

namespace fourstroke::cuda::emulator {

/// It acts on the address itself: the bits from 7 on are folded into those from 4 on, three of them or two.
constexpr std::uint32_t swizzled(std::uint32_t address, std::uint32_t swizzle_bytes) {
  return address ^ (address >> 3 & (swizzle_bytes - 16));
}

struct Descriptor {
  std::uint64_t bits = 0;

  [[nodiscard]] constexpr std::uint32_t field(int first_bit) const { return (bits >> first_bit & 0x3FFF) << 4; }
  /// One of the two swizzles, a base offset of 0, and no stray bit.
  [[nodiscard]] constexpr bool is_modelled() const {
    const std::uint64_t rest = bits & ~0x3FFF3FFF3FFFULL;
    return rest == 1ULL << 62 || rest == 2ULL << 62;
  }
  [[nodiscard]] constexpr std::uint32_t swizzle_bytes() const { return bits >> 62 == 1 ? 128 : 64; }

  /// The low 18 bits of the address of element k of row or column `mn`, for imm-trans = 0 and for imm-trans = 1.
  [[nodiscard]] constexpr std::uint32_t k_major(int mn, int k) const {
    const std::uint32_t row = swizzle_bytes();
    return swizzled(field(0) + mn % 8 * row + mn / 8 * field(32) + 2 * k, row);
  }
  [[nodiscard]] constexpr std::uint32_t mn_major(int mn, int k) const {
    const std::uint32_t row = swizzle_bytes();
    return swizzled(field(0) + 2 * mn % row + 2 * mn / row * field(16) + k % 8 * row + k / 8 * field(32), row);
  }
};

}  // namespace fourstroke::cuda::emulator
