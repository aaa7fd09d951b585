tailrace_test(base SOURCES file_test.cpp NEEDS tailrace_base GTest::gmock)
