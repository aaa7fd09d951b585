tailrace_library(quantize
  SOURCES cholesky.cpp chunks.cpp layer_tensors.cpp linears.cpp quantizer.cpp rounding.cpp streams.cpp
  NEEDS tailrace_engine)
