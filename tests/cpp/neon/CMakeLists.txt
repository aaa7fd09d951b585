# The op tests and the CPU's code alone, for scripts/test-neon to cross-compile.
cmake_minimum_required(VERSION 3.24)
project(tailrace_neon LANGUAGES CXX)

get_filename_component(PROJECT_SOURCE_DIR ../../.. ABSOLUTE)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(TAILRACE_WERROR ON)

find_package(Threads REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/library.cmake)
foreach(folder base cpu cuda)
  add_subdirectory(${PROJECT_SOURCE_DIR}/src/${folder} ${folder})
endforeach()

set(gtest /usr/src/googletest/googletest)
add_library(gtest STATIC ${gtest}/src/gtest-all.cc ${gtest}/src/gtest_main.cc)
target_include_directories(gtest SYSTEM PUBLIC ${gtest}/include PRIVATE ${gtest})
target_compile_options(gtest PRIVATE -O0)

set(tests
  linear_check.cpp rig.cpp sampling_rules.cpp stored.cpp table.cpp
  attention_test.cpp cpu_shortcuts_test.cpp linear_test.cpp row_ops_test.cpp sample_test.cpp shortlist_test.cpp
  vision_test.cpp)
list(TRANSFORM tests PREPEND ../ops/)
add_executable(neon_tests ${tests})
tailrace_configure(neon_tests)
tailrace_unity(neon_tests 0)
target_include_directories(neon_tests PRIVATE ..)
target_compile_definitions(neon_tests PRIVATE TAILRACE_EMULATED)
target_link_libraries(neon_tests PRIVATE tailrace_cpu tailrace_cuda gtest -static)
