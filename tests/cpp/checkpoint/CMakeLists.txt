tailrace_test(checkpoint SOURCES config_test.cpp safetensors_test.cpp NEEDS tailrace_checkpoint GTest::gmock)
