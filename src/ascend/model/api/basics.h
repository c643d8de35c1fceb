// What the API's headers share with the model behind them. All of these headers are C++17, and light to compile.
#pragma once

#include <cstdint>
#include <type_traits>

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

namespace AscendC {

enum class TPosition : uint8_t { GM, A1, A2, B1, B2, C1, C2, CO1, CO2, VECIN, VECOUT, VECCALC, LCM = VECCALC };
using QuePosition = TPosition;

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)

namespace fourstroke::ascend::model {

// clang-format off
enum class Pipe : uint8_t {
  scalar, vector, matrix, mte1, mte2, mte3, fix, all,
  // The same once more, for kernels that write pipe_t::PIPE_V.
  // NOLINTNEXTLINE(readability-identifier-naming)
  PIPE_S = 0, PIPE_V, PIPE_M, PIPE_MTE1, PIPE_MTE2, PIPE_MTE3, PIPE_FIX, PIPE_ALL,
};
// clang-format on
inline constexpr int kPipes = 7;

enum class Action : uint8_t { work, set, wait, barrier };

/// Which cores a block of a kernel has. A mixed one has a cube core, and one or two vector cores.
enum class KernelKind : uint8_t { vector, cube, mixed_1_1, mixed_1_2 };

/// How the vendor's compiler would have built a kernel.
struct CompilerOptions {
  bool auto_sync = false;     ///< --cce-auto-sync
  bool repeats_apart = true;  ///< NO_OVERLAP_IN_MULTI_REPEAT
};

/// As a default argument, it is the line of the call.
struct Site {
  explicit Site(const char* caller_file = __builtin_FILE(), uint32_t caller_line = __builtin_LINE())
      : file(caller_file), line(caller_line) {}

  const char* file;
  uint32_t line;
};

struct Storage;

/// Where a tensor starts, and where it ends.
struct Address {
  Storage* storage = nullptr;
  uint64_t offset = 0, limit = 0;
  uint32_t slot = 0;        ///< Of a queue's tensor: its buffer, from 1.
  uint32_t generation = 0;  ///< How often that buffer had been freed.

  [[nodiscard]] Address plus(uint64_t bytes) const { return {storage, offset + bytes, limit, slot, generation}; }
};

enum class Type : uint8_t { int8, uint8, e4m3, int16, uint16, float16, bfloat16, int32, uint32, float32, other };

constexpr uint64_t bytes_of(Type type) { return type <= Type::e4m3 ? 1 : type <= Type::bfloat16 ? 2 : 4; }

template <class T>
inline constexpr Type kTypeOf = std::is_same_v<T, int8_t>     ? Type::int8
                                : std::is_same_v<T, uint8_t>  ? Type::uint8
                                : std::is_same_v<T, int16_t>  ? Type::int16
                                : std::is_same_v<T, uint16_t> ? Type::uint16
                                : std::is_same_v<T, int32_t>  ? Type::int32
                                : std::is_same_v<T, uint32_t> ? Type::uint32
                                : std::is_same_v<T, float>    ? Type::float32
                                                              : Type::other;

/// Keeps a scalar argument from deciding a call's element type.
template <class T>
using Scalar = std::common_type_t<T>;

}  // namespace fourstroke::ascend::model

namespace AscendC {  // NOLINT(readability-identifier-naming)

namespace model = fourstroke::ascend::model;
using model::Site;

}  // namespace AscendC
