add_executable(time_ops time_ops.cpp)
tailrace_configure(time_ops)
target_link_libraries(time_ops PRIVATE tailrace_cuda tailrace_base)
set_target_properties(time_ops PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_executable(cpu_limits cpu_limits.cpp)
tailrace_configure(cpu_limits)
target_link_libraries(cpu_limits PRIVATE tailrace_cpu)
set_target_properties(cpu_limits PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
