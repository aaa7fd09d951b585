tailrace_test(ops BATCH_SIZE 7 SHARDS 2 NEEDS tailrace_quantize GTest::gmock)
