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

std::string find_cublas(const std::vector<std::string>& folders) {
  const std::vector<std::string> names = cublas_names();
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

CUtensorMap BoxDescriber::describe_boxes(const void* matrix, std::size_t rows, int columns, int box_rows) {
  if (encode_ == nullptr) {
    encode_ = reinterpret_cast<decltype(encode_)>(find_symbol(open_library("libcuda.so.1"), "cuTensorMapEncodeTiled"));
  }
  const std::array<cuuint64_t, 2> extents{static_cast<cuuint64_t>(columns), rows};
  const cuuint64_t row_bytes = extents[0] * 2;
  const std::array<cuuint32_t, 2> box{kBoxColumns, static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map;
  const CUresult status =
      encode_(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(matrix), extents.data(), &row_bytes,
              box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw DeviceError(concat("The driver refused to describe a matrix of ", rows, " x ", columns, " (error ", status,
                             "). TAILRACE_KERNELS=sm80 avoids this call."));
  }
  return map;
}

}  // namespace tailrace::cuda
