# The warnings and include path of all our own targets.
function(tailrace_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;$<$<BOOL:${TAILRACE_WERROR}>:-Werror>>")
endfunction()

# Sets `variable` to this folder's files that match a pattern, at any depth.
function(tailrace_sources variable)
  file(GLOB_RECURSE found RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS ${ARGN})
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

# Compiles a target's C++ files in batches of `size`, since reading the standard headers is most of a small file's time.
# A file with options of its own stays apart. So names in anonymous namespaces must differ within a target.
function(tailrace_unity target size)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${size})
  # Of types in anonymous namespaces, which GCC takes for a header's.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endfunction()

# tailrace_library(NAME [SOURCES ...] [NEEDS ...]) makes the static library tailrace_NAME from one folder of src/, and by
# default from all its .cpp files.
function(tailrace_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;NEEDS")
  if(NOT arg_SOURCES)
    tailrace_sources(arg_SOURCES *.cpp)
  endif()
  add_library(tailrace_${name} STATIC ${arg_SOURCES})
  tailrace_configure(tailrace_${name})
  tailrace_unity(tailrace_${name} 12)
  target_link_libraries(tailrace_${name} PUBLIC ${arg_NEEDS})
endfunction()
