tailrace_test(cluster SOURCES cluster_test.cpp NEEDS tailrace_cluster GTest::gmock)
