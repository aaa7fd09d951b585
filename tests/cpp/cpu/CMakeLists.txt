tailrace_test(cpu NEEDS tailrace_cpu GTest::gmock)
