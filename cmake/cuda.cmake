# Reads TAILRACE_CUDA (auto, off, or a toolkit's folder) and sets TAILRACE_HAS_CUDA. With CUDA it also enables the
# language and sets TAILRACE_CUDA_INCLUDE, TAILRACE_CUDA_RUNTIME and TAILRACE_ARCHS.
set(TAILRACE_HAS_CUDA OFF)
set(oldest_cuda 12.1)
string(TOLOWER "${TAILRACE_CUDA}" choice)
if(choice STREQUAL "off")
  return()
endif()

if(choice STREQUAL "" OR choice STREQUAL "auto")
  set(severity WARNING)
  find_program(nvcc nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
  if(NOT nvcc)
    message(STATUS "No nvcc was found, so Tailrace is built for the CPU alone")
    return()
  endif()
else()
  set(severity FATAL_ERROR)
  find_program(nvcc nvcc PATHS ${TAILRACE_CUDA}/bin NO_DEFAULT_PATH NO_CACHE)
  if(NOT nvcc)
    message(FATAL_ERROR "TAILRACE_CUDA is ${TAILRACE_CUDA}, which has no bin/nvcc. Use auto, off or a toolkit's folder.")
  endif()
endif()

execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner)
string(REGEX MATCH "release ([0-9.]+)" banner "${banner}")
if(NOT banner OR CMAKE_MATCH_1 VERSION_LESS oldest_cuda)
  message(${severity} "${nvcc} is CUDA ${CMAKE_MATCH_1}, and Tailrace's kernels need ${oldest_cuda} or later. "
                      "Set TAILRACE_CUDA to a newer toolkit's folder; without one, only the CPU can be used.")
  return()
endif()

# nvcc may be a link or a wrapper, so it is asked where its toolkit is. The same run shows whether the toolkit is whole
# and accepts the host's compiler.
if(DEFINED ENV{CUDAHOSTCXX})
  set(host_compiler -ccbin $ENV{CUDAHOSTCXX})
endif()
execute_process(COMMAND ${nvcc} ${host_compiler} --verbose -E -x cu -include cublasLt.h /dev/null
  OUTPUT_QUIET ERROR_VARIABLE steps RESULT_VARIABLE failed)
if(failed)
  string(REGEX REPLACE "#\\$ [^\n]*\n" "" complaint "${steps}")
  message(${severity} "${nvcc} cannot be used:\n${complaint}"
                      "It needs cuBLAS's headers, and a g++ that it supports, which CUDAHOSTCXX can name. "
                      "Without them, only the CPU can be used.")
  return()
endif()
string(REGEX MATCH " TOP=([^\n]*)" top "${steps}")
set(toolkit ${CMAKE_MATCH_1})
find_path(TAILRACE_CUDA_INCLUDE cuda_runtime_api.h HINTS ${toolkit}/include NO_CACHE REQUIRED)
find_library(TAILRACE_CUDA_RUNTIME cudart_static HINTS ${toolkit}/lib64 ${toolkit}/lib NO_CACHE REQUIRED)

# PyPI's toolkit keeps its libraries where nvcc does not look, which would fail CMake's test of the compiler.
cmake_path(GET TAILRACE_CUDA_RUNTIME PARENT_PATH toolkit_libraries)
string(APPEND CMAKE_CUDA_FLAGS_INIT " -L${toolkit_libraries}")
set(CMAKE_CUDA_COMPILER ${nvcc})
set(CMAKE_CUDA_ARCHITECTURES 80)
enable_language(CUDA)
# CMake keeps the compiler that a build folder began with.
file(REAL_PATH ${nvcc} wanted)
file(REAL_PATH ${CMAKE_CUDA_COMPILER} kept)
if(NOT kept STREQUAL wanted)
  message(FATAL_ERROR "${CMAKE_BINARY_DIR} was built with ${kept}. Delete that folder to build with ${nvcc}.")
endif()
# CMake learnt this in 3.25.2.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
include(${CMAKE_CURRENT_LIST_DIR}/cuda_archs.cmake)
set(TAILRACE_HAS_CUDA ON)
