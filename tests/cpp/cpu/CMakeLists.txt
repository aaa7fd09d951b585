tailrace_test(cpu SOURCES machine_test.cpp packed_weights_test.cpp NEEDS tailrace_cpu GTest::gmock)
