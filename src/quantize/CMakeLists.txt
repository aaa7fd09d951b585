tailrace_library(quantize
  SOURCES
    cholesky.cpp chunks.cpp divergence.cpp job.cpp layer_tensors.cpp linears.cpp quantizer.cpp rounding.cpp streams.cpp
  NEEDS tailrace_engine)
