// A kernel and its emulator could share one misreading of the PTX ISA. CuTe states the same layouts independently, and
// runs on real devices: so both the kernels' addresses and the twins' are held to it.
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>

// CuTe asks the device where a pointer lies in shared memory. Here that is its place in this array.
alignas(1024) static std::byte shared_memory[228 << 10];
static std::size_t shared_address(const void* pointer) {
  return static_cast<const std::byte*>(pointer) - shared_memory;
}
#define CUTE_CVTA_GENERIC_TO_SHARED_ACTIVATED 1
#define __cvta_generic_to_shared shared_address

#include <cute/tensor_impl.hpp>
// After the tensors:
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "cuda/hopper/operands.h"
#include "cuda/kernels/geometry.h"
#include "cuda/ptx/tma.h"
#include "cuda/ptx/wgmma.h"
#include "plan/cuda/hopper_tiles.h"

namespace fourstroke::cuda {
namespace {

namespace gmma = cute::SM90::GMMA;
using cute::Int;

/// CuTe maps (thread, element) to row + rows * column. Its B is N x K, the transpose of the ISA's.
template <class Layout>
void expect_fragments(Layout layout, int rows, ptx::Place (*place_of)(int, int), bool transposed = false) {
  for (int thread = 0; thread < cute::size<0>(layout); ++thread) {
    for (int i = 0; i < cute::size<1>(layout); ++i) {
      const auto [row, column] = place_of(thread, i);
      ASSERT_EQ(transposed ? column + rows * row : row + rows * column, layout(thread, i)) << thread << ", " << i;
    }
  }
}

template <class Instruction>
void expect_mma_fragments() {
  using Traits = cute::MMA_Traits<Instruction>;
  expect_fragments(typename Traits::ALayout{}, 16, ptx::place_in_a);
  expect_fragments(typename Traits::BLayout{}, 8, ptx::place_in_b, true);
  expect_fragments(typename Traits::CLayout{}, 16, ptx::place_in_c);
}

TEST(AsInCuTe, FragmentsOfMma) {
  expect_mma_fragments<cute::SM80_16x8x16_F32F16F16F32_TN>();
  expect_mma_fragments<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
}

TEST(AsInCuTe, FragmentsOfWgmma) {
  using Traits = cute::MMA_Traits<cute::SM90_64x256x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::MN>>;
  expect_fragments(Traits::ALayout{}, 64, ptx::place_in_wide_a);
  expect_fragments(Traits::CLayout{}, 64, ptx::place_in_wide_d);
  expect_fragments(gmma::CLayout_64xN<80>{}, 64, ptx::place_in_wide_d);
  expect_fragments(gmma::CLayout_64xN<96>{}, 64, ptx::place_in_wide_d);
  expect_fragments(gmma::CLayout_64xN<176>{}, 64, ptx::place_in_wide_d);
}

/// CuTe numbers the bits that are moved. Each lane stores those numbers where it points, and must receive its own.
template <class Instruction>
void expect_ldmatrix(void (*load)(std::uint32_t (&)[4], std::uint32_t)) {
  using Traits = cute::Copy_Traits<Instruction>;
  emulator::run_grid(1, 32, 512, [&] {
    const int lane = ptx::thread_index();
    const std::uint32_t row = ptx::shared_base() + 16 * (lane * 7 % 32);
    for (int i = 0; i < 8; ++i) ptx::st_shared<std::uint16_t>(row + 2 * i, typename Traits::SrcLayout{}(lane, 16 * i));
    std::uint32_t registers[4];
    load(registers, row);
    for (int i = 0; i < 8; ++i) {
      EXPECT_EQ(registers[i / 2] >> i % 2 * 16 & 0xFFFF, typename Traits::DstLayout{}(lane, 16 * i))
          << lane << ", " << i;
    }
  });
}

TEST(AsInCuTe, FragmentsOfLdmatrix) {
  expect_ldmatrix<cute::SM75_U32x4_LDSM_N>(ptx::ldmatrix_x4);
  expect_ldmatrix<cute::SM75_U16x8_LDSM_T>(ptx::ldmatrix_x4_trans);
}

template <int kShape, int kShift>
void expect_mma_swizzle() {
  using G = Geometry<DType::float16, kShape>;
  static_assert(G::kRowBytes == 16 << kShift);
  for (int offset = 0; offset < G::kSlotBytes; offset += 16) {
    ASSERT_EQ(G::vector_offset(offset / G::kRowBytes, offset % G::kRowBytes / 16),
              (cute::Swizzle<3, 4, kShift>{}(offset)));
  }
}

TEST(AsInCuTe, SwizzleOfTheMmaKernel) {
  expect_mma_swizzle<0, 3>();
  expect_mma_swizzle<1, 4>();
  expect_mma_swizzle<2, 5>();
}

/// One of the Hopper kernel's matrices, as CuTe would lay it out for each of the two products.
template <int kRows, int kWidth>
struct Matrix {
  using Ours = hopper::Matrix<kRows, kWidth>;
  template <template <class> class Atom128, template <class> class Atom64>
  using Atom = std::conditional_t<kWidth % 64 == 0, Atom128<cute::half_t>, Atom64<cute::half_t>>;
  static constexpr std::uint32_t kAt = 135 << 10;  // Past 2^17, so that every bit of a descriptor's address counts.

  static auto start() { return cute::make_smem_ptr(reinterpret_cast<cute::half_t*>(shared_memory + kAt)); }
  /// (row, column), summed over columns.
  static auto k_major() {
    return make_tensor(start(), tile_to_shape(Atom<gmma::Layout_K_SW128_Atom, gmma::Layout_K_SW64_Atom>{},
                                              cute::Shape<Int<kRows>, Int<kWidth>>{}));
  }
  /// (column, row), summed over rows.
  static auto mn_major() {
    return make_tensor(start(),
                       tile_to_shape(Atom<gmma::Layout_MN_SW128_Atom, gmma::Layout_MN_SW64_Atom>{},
                                     cute::Shape<Int<kWidth>, Int<kRows>>{}, cute::Step<cute::_2, cute::_1>{}));
  }

  static void expect_boxes() {
    const auto memory = emulator::allocate(2 * kRows * kWidth);
    auto* source = reinterpret_cast<std::uint16_t*>(memory.get());
    for (int n = 0; n < kRows * kWidth; ++n) source[n] = n;
    const ptx::TensorMap map = ptx::tensor_map_encode_tiled(
        {source, {kWidth, 1, kRows, 1, 1}, {16, 2 * kWidth, 16, 16}, {Ours::kSlabColumns, 1, kRows, 1, 1}});
    for (int column = 0; column < kWidth; column += Ours::kSlabColumns) {
      const std::uint32_t slab = kAt + column / Ours::kSlabColumns * Ours::kSlabBytes;
      ptx::copy_box(shared_memory + slab, slab, map, {column, 0, 0, 0, 0});
    }
    const auto by_rows = k_major();
    const auto by_columns = mn_major();
    for (int n = 0; n < kRows * kWidth; ++n) {
      ASSERT_EQ(by_rows(n / kWidth, n % kWidth).raw(), n);
      ASSERT_EQ(by_columns(n % kWidth, n / kWidth).raw(), n);
      const int column = n % kWidth;
      ASSERT_EQ(kAt + column / Ours::kSlabColumns * Ours::kSlabBytes +
                    Ours::vector_offset(n / kWidth, column % Ours::kSlabColumns / 8) + column % 8 * 2,
                shared_address(&by_rows(n / kWidth, column)));
    }
  }

  template <gmma::Major kMajor, class Whole>
  static void expect_descriptors(const Whole& whole, std::uint64_t (*descriptor_of)(std::uint32_t, int)) {
    constexpr bool kByColumns = kMajor == gmma::Major::K;
    constexpr int kExtent = kByColumns ? kRows : kWidth;
    // With a single slab, nothing steps by the leading offset, and CuTe leaves it 0.
    constexpr std::uint64_t kUsed = kByColumns || kWidth > Ours::kSlabColumns ? ~0ULL : ~0x3FFF0000ULL;
    for (int step = 0; step < cute::size<1>(whole) / 16; ++step) {
      const auto operand = local_tile(whole, cute::Shape<Int<kExtent>, cute::_16>{}, cute::make_coord(0, step));
      const emulator::Descriptor ours{descriptor_of(1 << 24 | kAt, step)};  // As in the second block of a cluster.
      ASSERT_EQ(ours.bits & kUsed, gmma::make_gmma_desc<kMajor>(operand).desc_ & kUsed) << "step " << step;
      ASSERT_TRUE(ours.is_modelled());
      for (int n = 0; n < 16 * kExtent; ++n) {
        ASSERT_EQ(kByColumns ? ours.k_major(n / 16, n % 16) : ours.mn_major(n / 16, n % 16),
                  shared_address(&operand(n / 16, n % 16)));
      }
    }
  }

  static void expect_all() {
    SCOPED_TRACE(testing::Message() << kRows << " x " << kWidth);
    expect_boxes();
    expect_descriptors<gmma::Major::K>(k_major(), Ours::columns_from);
    expect_descriptors<gmma::Major::MN>(mn_major(), Ours::rows_from);
  }
};

template <int kShape = 0>
void expect_hopper_matrices() {
  constexpr hopper::Tiles kThis = hopper::kTiles[kShape];
  Matrix<hopper::kConsumerRows, kThis.width>::expect_all();
  Matrix<kThis.keys, kThis.width>::expect_all();
  Matrix<kThis.keys, kThis.v_width>::expect_all();
  if constexpr (kShape + 1 < std::size(hopper::kTiles)) expect_hopper_matrices<kShape + 1>();
}

TEST(AsInCuTe, BoxesAndDescriptorsOfTheHopperKernel) { expect_hopper_matrices(); }

}  // namespace
}  // namespace fourstroke::cuda
