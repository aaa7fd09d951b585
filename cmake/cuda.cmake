# Reads TAILRACE_CUDA (auto, off, or a toolkit's folder) and sets TAILRACE_HAS_CUDA. With CUDA it also enables the
# language and sets TAILRACE_CUDA_INCLUDE and TAILRACE_CUDA_RUNTIME.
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

file(REAL_PATH ${nvcc} real_nvcc)
cmake_path(GET real_nvcc PARENT_PATH toolkit)
cmake_path(GET toolkit PARENT_PATH toolkit)
find_path(TAILRACE_CUDA_INCLUDE cuda_runtime_api.h HINTS ${toolkit}/include NO_CACHE REQUIRED)
find_library(TAILRACE_CUDA_RUNTIME cudart_static HINTS ${toolkit}/lib64 ${toolkit}/lib NO_CACHE REQUIRED)

# PyPI's toolkit keeps its libraries where nvcc does not look, which would fail CMake's test of the compiler.
cmake_path(GET TAILRACE_CUDA_RUNTIME PARENT_PATH toolkit_libraries)
string(APPEND CMAKE_CUDA_FLAGS_INIT " -L${toolkit_libraries}")
set(CMAKE_CUDA_COMPILER ${nvcc})
set(CMAKE_CUDA_ARCHITECTURES 80)
enable_language(CUDA)
# CMake learnt this in 3.25.2.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(TAILRACE_HAS_CUDA ON)
