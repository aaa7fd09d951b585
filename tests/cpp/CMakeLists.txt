find_package(GTest REQUIRED)

# tailrace_test(NAME SOURCES ... NEEDS ...) makes the program NAME_tests.
function(tailrace_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;NEEDS")
  add_executable(${name}_tests ${arg_SOURCES})
  tailrace_configure(${name}_tests)
  target_include_directories(${name}_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests/cpp)
  # Tests build far faster so, and the code under test keeps its own level. The ops' tests have long loops themselves.
  target_compile_options(${name}_tests PRIVATE $<IF:$<STREQUAL:${name},ops>,-O1,-O0>)
  target_link_libraries(${name}_tests PRIVATE ${arg_NEEDS} GTest::gtest_main)
  set_target_properties(${name}_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  add_test(NAME ${name} COMMAND ${name}_tests)
endfunction()

foreach(folder base checkpoint cluster cpu ops models engine)
  add_subdirectory(${folder})
endforeach()
