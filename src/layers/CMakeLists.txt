tailrace_library(layers SOURCES attention.cpp decoder.cpp mlp.cpp placement.cpp rope.cpp NEEDS tailrace_base)
