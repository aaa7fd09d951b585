// NVIDIA's libraries, opened at run time so that one build imports on a machine without them.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <string>
#include <vector>

namespace tailrace::cuda {

/// The first cuBLASLt among those that the process has loaded, those in `folders` and the system's, or empty.
/// It is of our own CUDA major version where there is a choice, and never newer than the driver can run.
std::string find_cublas(const std::vector<std::string>& folders);

/// Opens a library for the rest of the process's life, or throws DeviceError.
void* open_library(const std::string& path);
/// Throws DeviceError if the library lacks the symbol.
void* find_symbol(void* library, const char* name);

/// The 16-bit values in a box's row: 128 bytes, the span of the copy engine's swizzle.
inline constexpr int kBoxColumns = 64;

/// Describes row-major 16-bit matrices to Hopper's copy engine.
class BoxDescriber {
 public:
  /// A box is `box_rows` by kBoxColumns, lands in shared memory as `swizzled_offset<128>` has it, and is zero where it
  /// passes the matrix's edge.
  CUtensorMap describe_boxes(const void* matrix, std::size_t rows, int columns, int box_rows);

 private:
  decltype(&cuTensorMapEncodeTiled) encode_ = nullptr;
};

}  // namespace tailrace::cuda
