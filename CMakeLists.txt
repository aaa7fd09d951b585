cmake_minimum_required(VERSION 3.24)
project(tailrace VERSION 0.1.0 LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
  message(FATAL_ERROR "Tailrace needs GCC 11 or later, and ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. "
                      "Name a newer one in CXX, and use a new build folder.")
endif()

set(TAILRACE_CUDA "$ENV{TAILRACE_CUDA}" CACHE STRING "auto, off, or the path of a CUDA toolkit")
option(TAILRACE_PYTHON "Build the Python extension" OFF)
option(TAILRACE_TESTS "Build the C++ tests, benchmarks and examples" OFF)
option(TAILRACE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)
include(cmake/library.cmake)
include(cmake/cuda.cmake)

foreach(folder base checkpoint cluster cpu cuda backends layers models engine quantize)
  add_subdirectory(src/${folder})
endforeach()

if(TAILRACE_PYTHON)
  add_subdirectory(src/bindings)
endif()
if(TAILRACE_TESTS)
  enable_testing()
  add_subdirectory(bench)
  add_subdirectory(examples)
  add_subdirectory(tests/cpp)
endif()
