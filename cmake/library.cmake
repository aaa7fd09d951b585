# The warnings and include path of all our own targets.
function(tailrace_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;$<$<BOOL:${TAILRACE_WERROR}>:-Werror>>")
endfunction()

# tailrace_library(NAME SOURCES ... [NEEDS ...]) makes the static library tailrace_NAME from one folder of src/.
function(tailrace_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;NEEDS")
  add_library(tailrace_${name} STATIC ${arg_SOURCES})
  tailrace_configure(tailrace_${name})
  target_link_libraries(tailrace_${name} PUBLIC ${arg_NEEDS})
endfunction()
