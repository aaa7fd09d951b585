tailrace_library(cpu
  SOURCES
    communicator.cpp cpu_device.cpp host_device.cpp machine.cpp memory.cpp patches.cpp sampler.cpp weights.cpp
    plain/plain_device.cpp
    vector/attention.cpp vector/blocked_matrix.cpp vector/linear.cpp vector/tile_attention.cpp
    vector/vector_device.cpp
  NEEDS tailrace_base)
# A row's bits must not depend on which copy of a loop the compiler fused.
target_compile_options(tailrace_cpu PRIVATE -ffp-contract=off)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(tailrace_cpu PRIVATE avx2/kernels.cpp)
  target_compile_definitions(tailrace_cpu PRIVATE TAILRACE_AVX2)
  # Optimised in every build type: a shared inline function left out of line here could be the copy that the linker
  # keeps, and would then crash an older processor.
  set_source_files_properties(avx2/kernels.cpp PROPERTIES COMPILE_OPTIONS "-O3;-mavx2;-mfma;-mf16c")
endif()

# The quantiser's arithmetic. Its bits may depend on the instruction set, so its products are fused.
target_sources(tailrace_cpu PRIVATE algebra.cpp)
set_source_files_properties(algebra.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(tailrace_cpu PRIVATE algebra_avx2.cpp algebra_avx512.cpp)
  set_source_files_properties(algebra_avx2.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast;-mavx2;-mfma")
  set_source_files_properties(algebra_avx512.cpp PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=fast;-mavx512f;-mfma")
endif()
