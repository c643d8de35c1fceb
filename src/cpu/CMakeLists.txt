target_sources(fourstroke PRIVATE backend.cpp ceilings.cpp coverage.cpp cpu_quota.cpp isa.cpp key_walk.cpp threads.cpp)

# Lets a target include the kernels as one instruction set sees them. See simd/target.h.
function(fourstroke_use_isa target isa)
  set(features_avx2 "avx2,fma,f16c")
  set(features_avx512 "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
  fourstroke_internal(${target})
  target_compile_definitions(${target} PRIVATE FOURSTROKE_ISA=${isa} FOURSTROKE_ISA_HEADER="cpu/simd/${isa}.h")
  # GCC would otherwise move dependent FMAs next to each other, and spill the sums that the source keeps apart.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  if(DEFINED features_${isa})
    target_compile_definitions(${target} PRIVATE FOURSTROKE_ISA_FEATURES="${features_${isa}}")
  endif()
endfunction()

set(isas portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  list(APPEND isas avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND isas neon)
endif()
set(FOURSTROKE_ISAS ${isas} PARENT_SCOPE)

foreach(isa IN LISTS isas)
  add_library(fourstroke_${isa} OBJECT kernels/kernels.cpp)
  fourstroke_use_isa(fourstroke_${isa} ${isa})
  target_sources(fourstroke PRIVATE $<TARGET_OBJECTS:fourstroke_${isa}>)
endforeach()
