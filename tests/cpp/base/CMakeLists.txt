tailrace_test(base SOURCES file_test.cpp half_test.cpp mapping_guard_test.cpp machine_test.cpp read_ahead_test.cpp thread_pool_test.cpp NEEDS tailrace_base GTest::gmock)
