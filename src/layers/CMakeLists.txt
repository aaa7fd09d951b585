tailrace_library(layers
  SOURCES activations.cpp adapter.cpp attention.cpp cut.cpp decoder.cpp image_layout.cpp lora.cpp mlp.cpp
          grid_tower.cpp placement.cpp projector.cpp rope.cpp vision_tower.cpp
          experts.cpp
  NEEDS tailrace_base)
