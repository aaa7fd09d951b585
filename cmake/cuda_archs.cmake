# Sets TAILRACE_LATER_ARCHS: the compute capabilities after Hopper's that get machine code from ${nvcc}. They are those
# in the environment's TAILRACE_CUDA_ARCHS, or else those of this machine's GPUs that the toolkit knows.
set(named "$ENV{TAILRACE_CUDA_ARCHS}")
set(wanted "${named}")
if(NOT named)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE wanted ERROR_QUIET)
endif()
string(REPLACE "." "" wanted "${wanted}")
string(REGEX MATCHALL "[^ ,;\n]+" wanted "${wanted}")
list(REMOVE_DUPLICATES wanted)
execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "[0-9]+" known "${known}")

set(TAILRACE_LATER_ARCHS)
foreach(arch ${wanted})
  if(named AND NOT arch IN_LIST known)
    string(JOIN ", " choices ${known})
    message(FATAL_ERROR "TAILRACE_CUDA_ARCHS names ${arch}, but ${nvcc} knows only ${choices}. "
                        "List some of those, or set TAILRACE_CUDA to a newer toolkit's folder.")
  elseif(arch IN_LIST known AND arch GREATER 90)
    list(APPEND TAILRACE_LATER_ARCHS ${arch})
  endif()
endforeach()
