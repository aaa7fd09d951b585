tailrace_test(ops
  SOURCES
    linear_check.cpp rig.cpp sampling_rules.cpp stored.cpp table.cpp
    adapter_test.cpp experts_test.cpp
    algebra_test.cpp attention_test.cpp cpu_shortcuts_test.cpp linear_modes_test.cpp linear_test.cpp ranks_test.cpp graph_test.cpp
    grid_test.cpp row_ops_test.cpp sample_test.cpp shortlist_test.cpp support_test.cpp vision_test.cpp
  NEEDS tailrace_quantize GTest::gmock)
