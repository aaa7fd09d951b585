#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <future>
#include <memory>
#include <string>

#include "device/batch.h"

namespace tailrace::cuda {

/// Large 16-bit GEMMs, by cuBLASLt.
class Blas {
 public:
  /// The library opens in the background, since that takes longer than loading a small model.
  Blas(int gpu, const std::string& library_path);
  ~Blas();

  /// output (+)= input * weights', where `weights` is row-major [output.width, input.width] in the input's type.
  /// Widths are multiples of 8.
  void multiply(const Rows& input, const std::byte* weights, const Rows& output, bool accumulate, std::byte* workspace,
                cudaStream_t stream);

 private:
  class Library;

  std::shared_future<std::shared_ptr<Library>> library_;
};

}  // namespace tailrace::cuda
