set(plain_sources caller_context.cpp ranks/transports.cpp support.cpp)
if(NOT TAILRACE_HAS_CUDA)
  tailrace_library(cuda SOURCES absent.cpp ${plain_sources} NEEDS Threads::Threads ${CMAKE_DL_LIBS})
  return()
endif()

set(host_sources
  adapters/adapters.cpp experts/experts.cpp
  attention/attention.cpp card_queue.cpp cuda_device.cpp libraries.cpp linear/blas.cpp linear/linear.cpp
  linear/scratch.cpp linear/tiling.cpp
  ranks/choice.cpp ranks/copies.cpp ranks/nccl.cpp ranks/nccl_library.cpp ranks/nccl_link.cpp runtime.cpp survey.cpp
  vision/grid_ops.cpp weights/loader.cpp weights/transfer.cpp)
set(sm80_kernels
  adapters/kernels.cu
  algebra/algebra.cu
  experts/few_rows.cu experts/groups_sm80.cu experts/routing.cu
  attention/decode.cu attention/plan.cu attention/prefill_sm80.cu attention/write_cache.cu linear/few_rows.cu
  linear/finish.cu linear/tiles_sm80.cu linear/unpack.cu
  linear/reorder.cu linear/round_to_fp8.cu linear/shortlist.cu rows/shuttle.cu rows/copy.cu rows/norm.cu sampling/sampler.cu
  ranks/terms.cu vision/grid_attention.cu vision/grid_rows.cu vision/patches.cu weights/repack.cu)
set(sm90_kernels attention/prefill_sm90.cu experts/groups_sm90.cu linear/dense_sm90.cu linear/tiles_sm90.cu)

tailrace_library(cuda SOURCES ${plain_sources} ${host_sources} ${sm80_kernels} ${sm90_kernels}
  NEEDS tailrace_base ${TAILRACE_CUDA_RUNTIME} Threads::Threads ${CMAKE_DL_LIBS} rt)
target_include_directories(tailrace_cuda SYSTEM PRIVATE ${TAILRACE_CUDA_INCLUDE})
target_compile_options(tailrace_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda;--expt-relaxed-constexpr;-Xfatbin=-compress-all>")

# The PTX serves GPUs that have no machine code here. Hopper's copy of the sm80 kernels can overlap their launches.
set(hopper -gencode=arch=compute_90a,code=sm_90a)
set(sm80_codes -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80 ${hopper})
foreach(arch ${TAILRACE_LATER_ARCHS})
  list(APPEND sm80_codes -gencode=arch=compute_${arch},code=sm_${arch})
endforeach()
string(JOIN "," native_code 80 90 ${TAILRACE_LATER_ARCHS})
set_source_files_properties(survey.cpp PROPERTIES COMPILE_DEFINITIONS TAILRACE_NATIVE_CODE=${native_code})
set_source_files_properties(${sm80_kernels} PROPERTIES COMPILE_OPTIONS "${sm80_codes}")
set_source_files_properties(${sm90_kernels} PROPERTIES COMPILE_OPTIONS ${hopper})
set_target_properties(tailrace_cuda PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY None)
