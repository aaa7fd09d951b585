tailrace_library(engine NEEDS tailrace_backends tailrace_cluster tailrace_models)
target_compile_definitions(tailrace_engine PRIVATE TAILRACE_VERSION="${PROJECT_VERSION}")

# What other projects link: the public headers, and none of the private ones.
add_library(tailrace INTERFACE)
add_library(tailrace::tailrace ALIAS tailrace)
target_include_directories(tailrace INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_features(tailrace INTERFACE cxx_std_20)
target_link_libraries(tailrace INTERFACE tailrace_engine)
