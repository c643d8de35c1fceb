// The twin of src/cuda/ptx/wgmma.h, after the PTX ISA's section on wgmma. Each warp runs its 16 rows by itself.
//
// A product reads shared memory twice: when it is issued, and at the wait that ends it. The two must agree. From the
// fence to that wait, its registers are on loan: it works on copies, and the thread's own hold NaN.
#pragma once

#include <algorithm>
#include <deque>
#include <vector>

#include "cuda/ptx/memory.h"
#include "cuda/ptx/mma.h"
#include "emulator/swizzle.h"

namespace fourstroke::cuda::ptx {

/// Where element i of a thread's fragment lies in the 64 rows of A (16 columns) and of D (N columns).
constexpr Place place_in_wide_a(int thread, int i) {
  return {thread / 32 * 16 + place_in_a(thread % 32, i).row, place_in_a(thread % 32, i).column};
}
constexpr Place place_in_wide_d(int thread, int i) {
  return {thread / 32 * 16 + place_in_c(thread % 32, i % 4).row, i / 4 * 8 + place_in_c(thread % 32, i % 4).column};
}

/// The products in flight of one thread.
class Products {
 public:
  static Products& own() { return emulator::state<Products>(thread_index()); }

  void lend(void* registers, std::size_t bytes) {
    if (find(registers) != nullptr) emulator::fault("wgmma.fence hands over registers that are still in use");
    auto* words = static_cast<std::byte*>(registers);
    loans_.push_back({words, {words, words + bytes}, commits_});
    std::memset(registers, 0xFF, bytes);
  }

  /// The copy of these registers that products work on.
  template <class T>
  T* borrowed(const T* registers) {
    Loan* loan = find(registers);
    if (loan == nullptr) emulator::fault("wgmma uses registers that no wgmma.fence has handed over");
    loan->group = commits_;
    return reinterpret_cast<T*>(&loan->copy[reinterpret_cast<const std::byte*>(registers) - loan->registers]);
  }

  /// Eight elements, which must stay as they are until the product ends.
  const std::uint16_t* read(std::uint32_t low_bits) {
    const std::uint32_t address = (emulator::kSharedBase & ~0x3FFFFU) + low_bits;
    Read& vector = reads_.emplace_back(Read{address, commits_, {}});
    std::memcpy(vector.elements, emulator::shared(address, 16, 16), 16);
    if (unfenced_->at(address)) emulator::fault("wgmma reads what cp.async wrote, with no proxy fence after the wait");
    return vector.elements;
  }

  void commit() { ++commits_; }

  void wait(int pending) {
    for (; !reads_.empty() && reads_.front().group < commits_ - pending; reads_.pop_front()) {
      if (std::memcmp(reads_.front().elements, emulator::shared(reads_.front().address, 16, 16), 16) != 0) {
        emulator::fault("an operand of wgmma changed in shared memory while it was in flight");
      }
    }
    std::erase_if(loans_, [&](const Loan& loan) {
      if (loan.group >= commits_ - pending) return false;
      if (loan.registers[0] != std::byte{0xFF} ||
          std::memcmp(loan.registers, loan.registers + 1, loan.copy.size() - 1) != 0) {
        emulator::fault("a register of wgmma was written while it was in flight");
      }
      std::memcpy(loan.registers, loan.copy.data(), loan.copy.size());
      return true;
    });
  }

 private:
  struct Loan {
    std::byte* registers;
    std::vector<std::byte> copy;
    int group;
  };
  struct Read {
    std::uint32_t address;
    int group;
    std::uint16_t elements[8];
  };

  Loan* find(const void* registers) {
    const auto holds = [&](const Loan& loan) {
      return registers >= loan.registers && registers < loan.registers + loan.copy.size();
    };
    const auto loan = std::find_if(loans_.begin(), loans_.end(), holds);
    return loan == loans_.end() ? nullptr : &*loan;
  }

  std::vector<Loan> loans_;
  std::deque<Read> reads_;  ///< A warp's reads are kept by whichever of its threads came last.
  int commits_ = 0;
  Unfenced* unfenced_ = &emulator::state<Unfenced>();
};

template <class Registers>
void pin_registers(Registers& /*registers*/) {}

template <class... Registers>
void wgmma_fence(Registers&... registers) {
  if (!emulator::planted("dropped wgmma fence")) (Products::own().lend(&registers, sizeof registers), ...);
}

inline void wgmma_commit_group() {
  if (!emulator::planted("dropped commit")) Products::own().commit();
}

template <int kPending, class... Registers>
void wgmma_wait_group(Registers&... /*registers*/) {
  emulator::meet("wgmma.wait_group", 32, nullptr, [](void* const*) {});
  Products::own().wait(kPending + (emulator::planted("wrong wait count") ? 1 : 0));
}

/// One lane's operands. With `a_registers`, B is transposed, as in the only such form that the kernel uses.
struct WideProduct {
  float* d;
  const std::uint32_t* a_registers;
  emulator::Descriptor a, b;
  int columns;
  bool add;

  template <DType kType>
  static void execute(WideProduct* const* lanes) {
    const WideProduct& first = *lanes[0];
    for (int lane = 0; lane < 32; ++lane) {
      if (lanes[lane]->a.bits != first.a.bits || lanes[lane]->b.bits != first.b.bits) {
        emulator::fault("the threads of a warp give wgmma different descriptors");
      }
    }
    if (!first.b.is_modelled() || (first.a_registers == nullptr && !first.a.is_modelled())) {
      emulator::fault("a descriptor names a layout that is not modelled");
    }
    float left[16][16], right[16][256], product[16][256];
    read_left<kType>(lanes, left);
    first.read_right<kType>(right);
    for (int row = 0; row < 16; ++row) {
      std::fill_n(product[row], first.columns, 0);
      for (int k = 0; k < 16; ++k) {
        for (int column = 0; column < first.columns; ++column) product[row][column] += left[row][k] * right[k][column];
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < first.columns / 2; ++i) {
        const Place place = place_in_wide_d(lane, i);
        lanes[lane]->d[i] = product[place.row][place.column] + (first.add ? lanes[lane]->d[i] : 0);
      }
    }
  }

  template <DType kType>
  static void read_left(WideProduct* const* lanes, float (&left)[16][16]) {
    Products& products = Products::own();
    for (int lane = 0; lane < 32; ++lane) {
      if (const std::uint32_t* pairs = lanes[lane]->a_registers) {
        for (int i = 0; i < 8; ++i) {
          const Place place = place_in_wide_a(lane, i);
          left[place.row][place.column] = cvt_f32<kType>(static_cast<std::uint16_t>(pairs[i / 2] >> i % 2 * 16));
        }
      } else {
        const int row = lane / 2, k = lane % 2 * 8;
        const std::uint16_t* vector = products.read(lanes[0]->a.k_major(thread_index() / 32 % 4 * 16 + row, k));
        for (int i = 0; i < 8; ++i) left[row][k + i] = cvt_f32<kType>(vector[i]);
      }
    }
  }

  template <DType kType>
  void read_right(float (&right)[16][256]) const {
    Products& products = Products::own();
    for (int n = 0; n < 2 * columns; ++n) {
      if (a_registers != nullptr) {
        const int column = n / 16 * 8, k = n % 16;
        const std::uint16_t* vector = products.read(b.mn_major(column, k));
        for (int i = 0; i < 8; ++i) right[k][column + i] = cvt_f32<kType>(vector[i]);
      } else {
        const int column = n / 2, k = n % 2 * 8;
        const std::uint16_t* vector = products.read(b.k_major(column, k));
        for (int i = 0; i < 8; ++i) right[k + i][column] = cvt_f32<kType>(vector[i]);
      }
    }
  }
};

template <DType kType, bool kAdd, int kBlocks>
void wgmma_ss(float (&d)[kBlocks][4], std::uint64_t a, std::uint64_t b) {
  WideProduct mine{Products::own().borrowed(d[0]), nullptr, {a}, {b}, 8 * kBlocks, kAdd};
  emulator::collective<WideProduct::execute<kType>>("wgmma", 32, mine);
}

template <DType kType, int kBlocks>
void wgmma_rs(float (&d)[kBlocks][4], const std::uint32_t (&a)[4], std::uint64_t b) {
  Products& products = Products::own();
  WideProduct mine{products.borrowed(d[0]), products.borrowed(a), {}, {b}, 8 * kBlocks, true};
  emulator::collective<WideProduct::execute<kType>>("wgmma", 32, mine);
}

}  // namespace fourstroke::cuda::ptx
