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

int cublas_version(const std::string& path) {
  return static_cast<int>(reinterpret_cast<std::size_t (*)()>(find_symbol(open_library(path), "cublasLtGetVersion"))());
}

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

CUtensorMap TensorMaps::describe_matrices(const void* data, int matrices, int rows, int columns, int box_rows) {
  const std::size_t row = columns;
  return describe(data, 2, {{columns, kBoxColumns, 1}, {rows, box_rows, row}, {matrices, 1, rows * row}},
                  CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap TensorMaps::describe_chunks(const PackedMatrix& matrix, int box_panels) {
  // A box's row has at most 256 elements, so a chunk is several rows of the widest type.
  const int rows = matrix.value_bytes() / 1024;
  const int columns = matrix.chunk_bytes() / rows / 8;
  const int panel_rows = rows * matrix.chunks();
  const std::size_t row = columns;
  return describe(matrix.weights, 8,
                  {{columns, columns, 1}, {panel_rows, rows, row}, {matrix.panels(), box_panels, panel_rows * row}},
                  CU_TENSOR_MAP_SWIZZLE_NONE);
}

CUtensorMap TensorMaps::describe_quads(const void* weights, int panels, int columns, int box_panels) {
  const std::size_t row = columns;
  return describe(weights, 2,
                  {{columns, kBoxColumns, 1},
                   {kPanelQuads, kPanelQuads, 4 * row},
                   {4, 2, row},
                   {panels, box_panels, kPanelOutputs * row}},
                  CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap TensorMaps::describe_bank(const PackedMatrix& first, int count, std::size_t stride, int box_panels) {
  if (count == 1) stride = first.weight_bytes();
  if (!first.quantized()) {
    const std::size_t row = first.inputs;
    return describe(first.weights, 2,
                    {{first.inputs, kBoxColumns, 1},
                     {first.panels() * kPanelQuads, box_panels * kPanelQuads, 4 * row},
                     {4, 4, row},
                     {count, 1, stride / 2}},
                    CU_TENSOR_MAP_SWIZZLE_128B);
  }
  const int parts = first.value_bytes() / 1024;
  const int words = first.chunk_bytes() / parts / 8;
  const std::size_t part = words;
  return describe(first.weights, 8,
                  {{words, words, 1},
                   {parts * first.chunks(), parts, part},
                   {first.panels(), box_panels, part * parts * first.chunks()},
                   {count, 1, stride / 8}},
                  CU_TENSOR_MAP_SWIZZLE_NONE);
}

CUtensorMap TensorMaps::describe(const void* data, int element_bytes, std::initializer_list<Dimension> dimensions,
                                 CUtensorMapSwizzle swizzle) {
  if (encode_ == nullptr) {
    encode_ = reinterpret_cast<decltype(encode_)>(find_symbol(open_library("libcuda.so.1"), "cuTensorMapEncodeTiled"));
  }
  std::array<cuuint64_t, 4> sizes{};
  std::array<cuuint64_t, 4> strides{};
  std::array<cuuint32_t, 4> box_sizes{};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  cuuint32_t rank = 0;
  for (const Dimension& dimension : dimensions) {
    sizes[rank] = dimension.extent;
    strides[rank] = dimension.stride * element_bytes;
    box_sizes[rank++] = dimension.box;
  }
  CUtensorMap map;
  const CUresult status = encode_(
      &map, element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT64, rank,
      const_cast<void*>(data), sizes.data(), &strides[1], box_sizes.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw DeviceError(concat("The driver refused to describe a matrix of ", sizes[0], " x ", sizes[1], " x ", sizes[2],
                             " (error ", status, "). TAILRACE_KERNELS=sm80 avoids this call."));
  }
  return map;
}

}  // namespace tailrace::cuda
