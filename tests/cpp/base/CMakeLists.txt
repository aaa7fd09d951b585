tailrace_test(base NEEDS tailrace_base GTest::gmock)
