tailrace_test(engine
  SOURCES
    deferred_device.cpp engine_rig.cpp tiny_model.cpp
    device_choice_test.cpp engine_test.cpp generator_test.cpp image_test.cpp
    mask_test.cpp memory_plan_test.cpp page_pool_test.cpp ranks_test.cpp scheduler_test.cpp step_message_test.cpp
  NEEDS tailrace_engine GTest::gmock)
add_dependencies(engine_tests generate)
target_compile_definitions(engine_tests PRIVATE TAILRACE_EXAMPLE="$<TARGET_FILE:generate>")
