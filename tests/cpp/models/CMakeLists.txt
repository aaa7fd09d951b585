tailrace_test(models SOURCES published_test.cpp NEEDS tailrace_models GTest::gmock)
target_compile_definitions(models_tests PRIVATE
  TAILRACE_SHARED_CHECKPOINTS="${PROJECT_SOURCE_DIR}/../shared/checkpoints")
