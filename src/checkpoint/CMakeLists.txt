include(${PROJECT_SOURCE_DIR}/cmake/json.cmake)

tailrace_library(checkpoint NEEDS tailrace_base)
target_link_libraries(tailrace_checkpoint PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
