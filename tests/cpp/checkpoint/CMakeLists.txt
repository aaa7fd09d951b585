tailrace_test(checkpoint NEEDS tailrace_checkpoint GTest::gmock)

# The readers once more, under sanitizers. Unoptimised code builds far sooner.
include(${PROJECT_SOURCE_DIR}/cmake/json.cmake)
set(readers config json_text pickle safetensors strided_source tensor_set torch_file zip_archive)
list(TRANSFORM readers REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/checkpoint/\\0.cpp")
set(files file file_watch mapping_guard)
list(TRANSFORM files REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/base/\\0.cpp")
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
tailrace_test(fuzz
  SOURCES fuzz_main.cpp fuzz_target.cpp ${files} ${readers}
  NEEDS Threads::Threads nlohmann_json::nlohmann_json)
target_compile_options(fuzz_tests PRIVATE -O0 -D_GLIBCXX_ASSERTIONS ${sanitizers})
target_link_options(fuzz_tests PRIVATE ${sanitizers})
