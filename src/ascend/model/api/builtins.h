// Ascend C's built-in variables, assertions and scalar helpers. Many are macros or lie in the global
// namespace, so only the programs of `fourstroke check` get them.
#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): kernels call sqrt(float) without std::.

#include <cassert>
#include <cstdlib>

#include "ascend/model/api/sync.h"
#include "ascend/model/api/tensor.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

/// In a namespace of their own, so that a program may define the same names.
namespace fourstroke::ascend::model::builtins {

/// Each core runs on a thread of its own.
extern thread_local int64_t block_idx, block_num;

inline int64_t get_block_idx() { return block_idx; }
inline int64_t get_block_num() { return block_num; }
inline int64_t get_subblockid() { return identity().vector_core; }

inline void set_flag(pipe_t from, pipe_t to, int32_t id, Site site = Site()) {
  event(Action::set, pipe_pair(from, to), id, site);
}
inline void wait_flag(pipe_t from, pipe_t to, int32_t id, Site site = Site()) {
  event(Action::wait, pipe_pair(from, to), id, site);
}
inline void pipe_barrier(pipe_t pipe, Site site = Site()) { barrier(pipe, site); }

// The parentheses keep a program's own macros of these names away.

template <class T, class U>
constexpr std::common_type_t<T, U>(min)(const T& a, const U& b) {
  return a < b ? a : b;
}

template <class T, class U>
constexpr std::common_type_t<T, U>(max)(const T& a, const U& b) {
  return a > b ? a : b;
}

/// The C library's cannot take a half.
template <class... Values, class = std::enable_if_t<(kIsShortFloat<Values> || ...)>>
void printf(const char* format, Values... values) {
  AscendC::printf(format, values...);
}

template <class... Message>
[[noreturn]] void fail_assertion(const char* condition, Site site, const Message&... message) {
  std::printf("%s:%u: the assertion `%s` failed. ", site.file, site.line, condition);
  if constexpr (sizeof...(Message) != 0) AscendC::printf(message...);
  std::printf("\n");
  std::abort();
}

}  // namespace fourstroke::ascend::model::builtins

using namespace fourstroke::ascend::model::builtins;

#define ascendc_assert(condition, ...) \
  ((condition) ? void() : ::fail_assertion(#condition, ::AscendC::Site(), ##__VA_ARGS__))
#undef assert
#ifdef NDEBUG
#define assert(...) static_cast<void>(0)
#else
#define assert(...) ascendc_assert(__VA_ARGS__)
#endif

#define likely(condition) (condition)
#define unlikely(condition) (condition)

// A build for the chip leaves these out.
#ifndef ASSERT
#define ASSERT(...)
#endif
#define ASCENDC_ASSERT(...)

namespace AscendC {

// As templates, these give way to a program's own functions of the same names.

template <class = void>
constexpr uint32_t DivCeil(uint32_t a, uint32_t b) {
  return (a + b - 1) / b;
}

template <class = void>
constexpr uint32_t Ceil(uint32_t a, uint32_t b) {
  return DivCeil(a, b);
}

template <class = void>
constexpr uint32_t AlignUp(uint32_t a, uint32_t b) {
  return DivCeil(a, b) * b;
}

inline float ToFloat(bfloat16_t value) { return value; }
inline bfloat16_t ToBfloat16(float value) { return value; }
[[noreturn]] inline void Trap() { std::abort(); }

/// The model keeps no workspace for itself.
inline uint8_t* GetUserWorkspace(uint8_t* workspace) { return workspace; }

template <class T, class U>
using IsSameType = std::is_same<T, U>;

namespace Std {
using model::builtins::max, model::builtins::min;
using std::conditional, std::conditional_t, std::enable_if, std::enable_if_t, std::is_same, std::is_same_v;
}  // namespace Std

}  // namespace AscendC

// NOLINTEND(readability-identifier-naming)
