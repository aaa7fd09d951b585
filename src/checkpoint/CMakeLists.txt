include(${PROJECT_SOURCE_DIR}/cmake/json.cmake)

tailrace_library(checkpoint
  SOURCES
    config.cpp converted_source.cpp declared_quantization.cpp folder.cpp json_text.cpp matrices.cpp peft_config.cpp
    peft_targets.cpp pickle.cpp quantization_fields.cpp safetensors.cpp safetensors_writer.cpp strided_source.cpp
    tensor_set.cpp torch_file.cpp wrappers.cpp zip_archive.cpp
  NEEDS tailrace_base)
target_link_libraries(tailrace_checkpoint PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
