tailrace_test(models NEEDS tailrace_models GTest::gmock)
target_compile_definitions(models_tests PRIVATE
  TAILRACE_SHARED_CHECKPOINTS="${PROJECT_SOURCE_DIR}/../shared/checkpoints")
