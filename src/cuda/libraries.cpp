#include "cuda/libraries.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <link.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <sstream>

#include "base/error.h"

namespace tailrace::cuda {
namespace {

constexpr int kBuildMajor = CUDART_VERSION / 1000;

std::string path_of(void* library) {
  link_map* entry = nullptr;
  return dlinfo(library, RTLD_DI_LINKMAP, &entry) == 0 ? entry->l_name : "";
}

std::vector<std::string> cublas_names() {
  int driver_version = 0;
  cudaDriverGetVersion(&driver_version);
  std::vector<std::string> names{concat("libcublasLt.so.", kBuildMajor)};
  for (const int major : {13, 12}) {
    if (major != kBuildMajor && major <= driver_version / 1000) names.push_back(concat("libcublasLt.so.", major));
  }
  return names;
}

/// Where the dynamic loader is likeliest to find it. Looking there first spares mapping half a gigabyte.
std::vector<std::string> system_folders() {
  std::vector<std::string> folders;
  const char* search_path = std::getenv("LD_LIBRARY_PATH");
  std::istringstream entries(search_path == nullptr ? "" : search_path);
  for (std::string folder; std::getline(entries, folder, ':');) {
    if (!folder.empty()) folders.push_back(folder);
  }
  folders.emplace_back("/usr/local/cuda/lib64");
  return folders;
}

}  // namespace

std::string find_cublas(const std::vector<std::string>& folders) { return find_library(cublas_names(), folders); }

std::string find_library(const std::vector<std::string>& names, const std::vector<std::string>& folders) {
  for (const std::string& name : names) {
    if (void* loaded = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD)) return path_of(loaded);
  }
  for (const std::vector<std::string>& places : {folders, system_folders()}) {
    for (const std::string& name : names) {
      for (const std::string& folder : places) {
        const std::filesystem::path path = std::filesystem::path(folder) / name;
        if (std::error_code unreadable; std::filesystem::is_regular_file(path, unreadable)) return path;
      }
    }
  }
  for (const std::string& name : names) {
    if (void* found = dlopen(name.c_str(), RTLD_LAZY)) return path_of(found);
  }
  return "";
}

void* open_library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY);
  if (library == nullptr) throw DeviceError(concat("Cannot open ", path, ": ", dlerror(), ". Install it again."));
  return library;
}

void* find_symbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr) {
    throw DeviceError(concat(path_of(library), " lacks ", name, ". Install its release for CUDA 12.1 or later."));
  }
  return symbol;
}

CUtensorMap BoxDescriber::describe_matrices(const void* data, int matrices, int rows, int columns, int box_rows) {
  return describe(data, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, {columns, rows, matrices}, {kBoxColumns, box_rows, 1},
                  CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap BoxDescriber::describe_chunks(const PackedMatrix& matrix, int box_panels) {
  // A box's row has at most 256 elements, so a chunk is several rows of the widest type.
  const int rows = matrix.value_bytes() / 1024;
  const int columns = matrix.chunk_bytes() / rows / 8;
  return describe(matrix.weights, CU_TENSOR_MAP_DATA_TYPE_UINT64, 8, {columns, rows * matrix.chunks(), matrix.panels()},
                  {columns, rows, box_panels}, CU_TENSOR_MAP_SWIZZLE_NONE);
}

CUtensorMap BoxDescriber::describe(const void* data, CUtensorMapDataType type, int element_bytes,
                                   const BoxPlace& extents, const BoxPlace& box, CUtensorMapSwizzle swizzle) {
  if (encode_ == nullptr) {
    encode_ = reinterpret_cast<decltype(encode_)>(find_symbol(open_library("libcuda.so.1"), "cuTensorMapEncodeTiled"));
  }
  const std::array<cuuint64_t, 3> sizes{static_cast<cuuint64_t>(extents.column), static_cast<cuuint64_t>(extents.row),
                                        static_cast<cuuint64_t>(extents.matrix)};
  const std::array<cuuint64_t, 2> strides{sizes[0] * element_bytes, sizes[0] * sizes[1] * element_bytes};
  const std::array<cuuint32_t, 3> box_sizes{static_cast<cuuint32_t>(box.column), static_cast<cuuint32_t>(box.row),
                                            static_cast<cuuint32_t>(box.matrix)};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode_(&map, type, 3, const_cast<void*>(data), sizes.data(), strides.data(),
                                  box_sizes.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw DeviceError(concat("The driver refused to describe ", extents.matrix, " matrices of ", extents.row, " x ",
                             extents.column, " (error ", status, "). TAILRACE_KERNELS=sm80 avoids this call."));
  }
  return map;
}

}  // namespace tailrace::cuda
