#include "cpu/hardware.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "cpu/os/os.h"

namespace fourstroke::cpu {
namespace {

#if defined(__x86_64__)
struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

/// All zero if the CPU has no such leaf.
Leaf read_leaf(unsigned number, unsigned subleaf = 0) {
  Leaf leaf;
  __get_cpuid_count(number, subleaf, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
  return leaf;
}

/// The low half of XCR0, which has a bit for each set of registers that the system saves when it switches threads.
unsigned saved_registers() {
  unsigned low = 0, high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

// __builtin_cpu_supports would need a runtime that not every toolchain has, and Clang 14's knows too few sets.
Hardware instruction_sets() {
  constexpr unsigned kYmm = 0x06, kZmm = 0xE0;
  constexpr unsigned kAmxBf16AndTile = 1U << 22 | 1U << 24;  // GCC and Clang name these differently.
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  const Leaf maker = read_leaf(0), basic = read_leaf(1), extended = read_leaf(7);
  const Leaf latest = extended.eax >= 1 ? read_leaf(7, 1) : Leaf{};
  const unsigned saved = has(basic.ecx, bit_OSXSAVE) ? saved_registers() : 0;

  Hardware cpu;
  if (maker.ebx == signature_AMD_ebx) cpu.vendor = Vendor::amd;
  if (maker.ebx == signature_INTEL_ebx) cpu.vendor = Vendor::intel;
  cpu.avx2 = has(saved, kYmm) && has(basic.ecx, bit_AVX | bit_FMA | bit_F16C) && has(extended.ebx, bit_AVX2);
  cpu.avx_vnni = cpu.avx2 && has(latest.eax, bit_AVXVNNI);
  cpu.avx512 =
      cpu.avx2 && has(saved, kZmm) && has(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  cpu.avx512_vnni = cpu.avx512 && has(extended.ecx, bit_AVX512VNNI);
  cpu.avx512_bf16 = cpu.avx512 && has(latest.eax, bit_AVX512BF16);
  cpu.amx = cpu.avx512 && has(extended.edx, kAmxBf16AndTile);
  return cpu;
}
#elif defined(__aarch64__)
Hardware instruction_sets() { return {.neon = true}; }
#else
Hardware instruction_sets() { return {}; }
#endif

}  // namespace

const Hardware& hardware() {
  static const Hardware at_hand = [] {
    Hardware cpu = instruction_sets();
    os::complete(cpu);
    return cpu;
  }();
  return at_hand;
}

}  // namespace fourstroke::cpu
