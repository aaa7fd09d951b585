tailrace_sources(portable *.cpp)
list(FILTER portable EXCLUDE REGEX "kernels.cpp|algebra")
tailrace_library(cpu SOURCES ${portable} NEEDS tailrace_base)
# A row's bits must not depend on which copy of a loop the compiler fused.
target_compile_options(tailrace_cpu PRIVATE -ffp-contract=off)

set_source_files_properties(delta_net.cpp PROPERTIES COMPILE_OPTIONS -O3)

# Kernels are optimised in every build type: a shared inline function left out of line there could be the copy that the
# linker keeps, and would then crash an older processor.
function(tailrace_kernels name)
  target_sources(tailrace_cpu PRIVATE ${name}/kernels.cpp)
  set_source_files_properties(${name}/kernels.cpp PROPERTIES COMPILE_OPTIONS "-O3;${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  tailrace_kernels(avx2 -mavx2 -mfma -mf16c)
  tailrace_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # Scheduling before registers are allocated makes GCC spill the tiles.
  tailrace_kernels(neon -march=armv8.2-a+dotprod $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()

# The quantiser's arithmetic. Its bits may depend on the instruction set, so its multiply-adds are fused.
target_sources(tailrace_cpu PRIVATE algebra.cpp)
set_source_files_properties(algebra.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(tailrace_cpu PRIVATE algebra_avx2.cpp algebra_avx512.cpp)
  set_source_files_properties(algebra_avx2.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast;-mavx2;-mfma")
  set_source_files_properties(algebra_avx512.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast;-mavx512f;-mfma")
endif()
