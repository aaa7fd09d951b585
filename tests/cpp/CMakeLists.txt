find_package(GTest REQUIRED)

# tailrace_test(NAME [SOURCES ...] [BATCH_SIZE N] [SHARDS N] NEEDS ...) makes the program NAME_tests, by default from
# all its folder's files in one unity batch. ctest runs it as that many shards.
function(tailrace_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "BATCH_SIZE;SHARDS" "SOURCES;NEEDS")
  if(NOT arg_SOURCES)
    tailrace_sources(arg_SOURCES *.cpp)
    list(FILTER arg_SOURCES EXCLUDE REGEX "^fuzz_")
  endif()
  if(NOT arg_BATCH_SIZE)
    set(arg_BATCH_SIZE 0)
  endif()
  add_executable(${name}_tests ${arg_SOURCES})
  tailrace_unity(${name}_tests ${arg_BATCH_SIZE})
  tailrace_configure(${name}_tests)
  target_include_directories(${name}_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
  # Tests build far faster so, and the code under test keeps its own level. The ops' tests have long loops themselves.
  target_compile_options(${name}_tests PRIVATE $<IF:$<STREQUAL:${name},ops>,-O1,-O0>)
  target_link_libraries(${name}_tests PRIVATE ${arg_NEEDS} GTest::gtest_main)
  set_target_properties(${name}_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  if(NOT arg_SHARDS)
    add_test(NAME ${name} COMMAND ${name}_tests)
    return()
  endif()
  math(EXPR last "${arg_SHARDS} - 1")
  foreach(shard RANGE ${last})
    add_test(NAME ${name}_${shard} COMMAND ${name}_tests)
    # The cost starts them first.
    set_tests_properties(${name}_${shard} PROPERTIES
      COST 100 ENVIRONMENT "GTEST_TOTAL_SHARDS=${arg_SHARDS};GTEST_SHARD_INDEX=${shard}")
  endforeach()
endfunction()

foreach(folder base checkpoint cluster cpu ops models engine)
  add_subdirectory(${folder})
endforeach()
