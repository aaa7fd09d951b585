tailrace_test(cluster NEEDS tailrace_cluster GTest::gmock)
