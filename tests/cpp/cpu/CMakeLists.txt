tailrace_test(cpu SOURCES cpu_device_test.cpp packed_weights_test.cpp NEEDS tailrace_cpu GTest::gmock)
