add_executable(time_ops time_ops.cpp)
tailrace_configure(time_ops)
target_link_libraries(time_ops PRIVATE tailrace_cuda tailrace_base)
set_target_properties(time_ops PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
