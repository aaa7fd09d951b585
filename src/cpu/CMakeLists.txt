tailrace_library(cpu
  SOURCES cpu_device.cpp host_device.cpp machine.cpp memory.cpp sampler.cpp weights.cpp plain/plain_device.cpp
  NEEDS tailrace_base)
# A row's bits must not depend on which copy of a loop the compiler fused.
target_compile_options(tailrace_cpu PRIVATE -ffp-contract=off)
