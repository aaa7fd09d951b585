tailrace_library(models
  SOURCES decoder_reader.cpp families.cpp glm4.cpp internlm2.cpp llama.cpp model.cpp qwen2.cpp standard_config.cpp
  NEEDS tailrace_checkpoint tailrace_layers)
