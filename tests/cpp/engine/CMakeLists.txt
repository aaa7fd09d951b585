tailrace_test(engine BATCH_SIZE 7 NEEDS tailrace_engine GTest::gmock)
add_dependencies(engine_tests generate)
target_compile_definitions(engine_tests PRIVATE TAILRACE_EXAMPLE="$<TARGET_FILE:generate>")
