// Code between FOURSTROKE_ISA_BEGIN and FOURSTROKE_ISA_END is compiled once for each instruction set, into a
// namespace of that name. The instructions are enabled by pragma and not by compiler flag: with a flag, any inline
// function from a shared header would get an AVX-512 copy, and the linker might keep that one for everybody.
// So never include a header between the two.
#pragma once

#define FOURSTROKE_PRAGMA(...) _Pragma(#__VA_ARGS__)

#if defined(__clang__)
#define FOURSTROKE_ENABLE(features) \
  FOURSTROKE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FOURSTROKE_DISABLE FOURSTROKE_PRAGMA(clang attribute pop)
#define FOURSTROKE_UNROLL FOURSTROKE_PRAGMA(unroll)
#else
#define FOURSTROKE_ENABLE(features) FOURSTROKE_PRAGMA(GCC push_options) FOURSTROKE_PRAGMA(GCC target(features))
#define FOURSTROKE_DISABLE FOURSTROKE_PRAGMA(GCC pop_options)
#define FOURSTROKE_UNROLL FOURSTROKE_PRAGMA(GCC unroll 32)
#endif

#ifdef FOURSTROKE_ISA_FEATURES
// The pragma comes last, because GCC 16 drops whatever follows it within one macro.
#define FOURSTROKE_ISA_BEGIN                  \
  namespace fourstroke::cpu::FOURSTROKE_ISA { \
  FOURSTROKE_ENABLE(FOURSTROKE_ISA_FEATURES)
#define FOURSTROKE_ISA_END \
  }                        \
  FOURSTROKE_DISABLE
#else
#define FOURSTROKE_ISA_BEGIN namespace fourstroke::cpu::FOURSTROKE_ISA {
#define FOURSTROKE_ISA_END }
#endif

// Without optimization, as under the sanitizers, forced inlining would only treble the time to compile.
#ifdef __OPTIMIZE__
#define FOURSTROKE_INLINE [[gnu::always_inline]] inline
#else
#define FOURSTROKE_INLINE inline
#endif
