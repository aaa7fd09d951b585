tailrace_test(cpu SOURCES packed_weights_test.cpp NEEDS tailrace_cpu GTest::gmock)
