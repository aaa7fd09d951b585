tailrace_library(models
  SOURCES decoder_reader.cpp families.cpp glm4.cpp internlm2.cpp internlm3.cpp internvl2.cpp llama.cpp
          lora_reader.cpp mistral.cpp model.cpp qwen2.cpp qwen3.cpp smolvlm.cpp standard_config.cpp vision_reader.cpp
          xcomposer2.cpp intern_vit.cpp internvl.cpp qwen2_vl.cpp
          experts_reader.cpp extras.cpp mixtral.cpp qwen2_moe.cpp qwen3_moe.cpp
  NEEDS tailrace_checkpoint tailrace_layers)
