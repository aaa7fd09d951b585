// NVIDIA's libraries, opened at run time so that one build imports on a machine without them.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <initializer_list>
#include <string>
#include <vector>

#include "cuda/sizes/packed.h"

namespace tailrace::cuda {

inline constexpr int kBuildMajor = CUDART_VERSION / 1000;

/// The path of the first of `names` among the libraries that the process has loaded, then those in `folders`, then the
/// system's. Empty if there is none.
std::string find_library(const std::vector<std::string>& names, const std::vector<std::string>& folders);

/// It is of our own CUDA major version where there is a choice, and never newer than the driver can run.
std::string find_cublas(const std::vector<std::string>& folders);
/// As GpuFacts has it. Throws DeviceError.
int cublas_version(const std::string& path);

/// Opens a library for the rest of the process's life, or throws DeviceError.
void* open_library(const std::string& path);
/// Throws DeviceError if the library lacks the symbol.
void* find_symbol(void* library, const char* name);

/// The 16-bit values in a box's row: 128 bytes, the span of TMA's swizzle.
inline constexpr int kBoxColumns = 64;
inline constexpr int kBoxRowBytes = kBoxColumns * 2;

/// The first element of a box.
struct BoxPlace {
  int column;
  int row;
  int matrix;
};

/// Describes lists of row-major matrices to Hopper's TMA. A box is zero where it passes an edge, and rows past
/// an edge are slower to fill than real ones.
class TensorMaps {
 public:
  /// For 16-bit values. A box is `box_rows` by kBoxColumns, and lands in shared memory as `swizzled_offset<128>` has
  /// it.
  CUtensorMap describe_matrices(const void* data, int matrices, int rows, int columns, int box_rows);

  /// For a 4-bit matrix. A box is one chunk of each of `box_panels` panels, and starts at {0, 2 * chunk, panel}.
  CUtensorMap describe_chunks(const PackedMatrix& matrix, int box_panels);

  /// For dense weights with `columns` 16-bit values an output. A box is kBoxColumns of two outputs from every quad of
  /// `box_panels` panels. Each panel's lie as wgmma wants a warp's 16 rows: the first of its 8 quads', then the second.
  CUtensorMap describe_quads(const void* weights, int panels, int columns, int box_panels);

  /// For `count` matrices like `first` that lie `stride` bytes apart. A box is part of `box_panels` panels of one: a
  /// chunk, which starts at {0, chunk * value_bytes() / 1024, panel, matrix}, or kBoxColumns of dense weights, which
  /// start at {input, 8 * panel, 0, matrix}. Those lie in four bands: the first output of every quad, then the second,
  /// and so on.
  CUtensorMap describe_bank(const PackedMatrix& first, int count, std::size_t stride, int box_panels);

 private:
  struct Dimension {
    int extent;
    int box;
    /// In elements.
    std::size_t stride;
  };

  CUtensorMap describe(const void* data, int element_bytes, std::initializer_list<Dimension> dimensions,
                       CUtensorMapSwizzle swizzle);

  decltype(&cuTensorMapEncodeTiled) encode_ = nullptr;
};

}  // namespace tailrace::cuda
