#include "cuda/linear/blas.h"

#include <cublasLt.h>

#include <cstdint>
#include <map>
#include <tuple>

#include "base/error.h"
#include "cuda/libraries.h"
#include "cuda/runtime.h"
#include "cuda/sizes/linear_scratch.h"

namespace tailrace::cuda {
namespace {

cudaDataType_t blas_type(DType type) {
  if (type == DType::f32) return CUDA_R_32F;
  if (type == DType::f8_e4m3) return CUDA_R_8F_E4M3;
  return type == DType::f16 ? CUDA_R_16F : CUDA_R_16BF;
}

void check_blas(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_ALLOC_FAILED) check(cudaErrorMemoryAllocation, action);
  throw DeviceError(concat("cuBLASLt failed with status ", status, " while ", action,
                           ". `tailrace check_env` shows which copy is in use and the driver that it needs."));
}

}  // namespace

class Blas::Library {
 public:
  explicit Library(const std::string& path) : library_(open_library(path)) {
    check_blas(create_(&handle_), "starting cuBLASLt");
  }
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library() { destroy_(handle_); }

  /// cuBLASLt is column-major, so it sees weights' * input.
  void multiply(const Rows& input, const std::byte* weights, const Rows& output, bool accumulate, std::byte* workspace,
                cudaStream_t stream) {
    const Problem problem{describe_matmul(), describe_matrix(input.type, input.width, output.width),
                          describe_matrix(input.type, input.width, input.count),
                          describe_matrix(output.type, output.width, output.count)};
    const auto key = std::tuple(input.type, output.type, input.count, input.width, output.width);
    auto known = algorithms_.find(key);
    if (known == algorithms_.end()) known = algorithms_.emplace(key, choose_algorithm(problem)).first;

    const float one = 1;
    const float kept = accumulate ? 1 : 0;
    check_blas(multiply_(handle_, problem.matmul.get(), &one, weights, problem.weights.get(), input.data,
                         problem.input.get(), &kept, output.data, problem.output.get(), output.data,
                         problem.output.get(), &known->second, workspace, kBlasWorkspaceBytes, stream),
               "multiplying");
  }

 private:
  template <typename Descriptor>
  using Owned = std::unique_ptr<Descriptor, cublasStatus_t (*)(Descriptor*)>;

  struct Problem {
    Owned<cublasLtMatmulDescOpaque_t> matmul;
    Owned<cublasLtMatrixLayoutOpaque_t> weights;
    Owned<cublasLtMatrixLayoutOpaque_t> input;
    Owned<cublasLtMatrixLayoutOpaque_t> output;
  };

  Owned<cublasLtMatmulDescOpaque_t> describe_matmul() const {
    cublasLtMatmulDesc_t matmul = nullptr;
    check_blas(create_matmul_(&matmul, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a GEMM");
    Owned<cublasLtMatmulDescOpaque_t> owned(matmul, destroy_matmul_);
    const cublasOperation_t transposed = CUBLAS_OP_T;
    check_blas(set_matmul_(matmul, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof(transposed)), "describing a GEMM");
    return owned;
  }

  Owned<cublasLtMatrixLayoutOpaque_t> describe_matrix(DType type, int width, int rows) const {
    cublasLtMatrixLayout_t layout = nullptr;
    check_blas(create_matrix_(&layout, blas_type(type), width, rows, width), "describing a matrix");
    return {layout, destroy_matrix_};
  }

  cublasLtMatmulAlgo_t choose_algorithm(const Problem& problem) const {
    const char* choosing = "choosing a GEMM's kernel";
    cublasLtMatmulPreference_t preference = nullptr;
    check_blas(create_preference_(&preference), choosing);
    const Owned<cublasLtMatmulPreferenceOpaque_t> owned(preference, destroy_preference_);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check_blas(set_preference_(preference, attribute, &value, sizeof(value)), choosing);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{kBlasWorkspaceBytes});
    // Split-K sums stay in f32 and are added in order, so that they neither overflow nor vary from run to run.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto operand : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                               CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(operand, std::uint32_t{16});
    }
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check_blas(rank_algorithms_(handle_, problem.matmul.get(), problem.weights.get(), problem.input.get(),
                                problem.output.get(), problem.output.get(), preference, 1, &best, &found),
               choosing);
    if (found == 0) check_blas(CUBLAS_STATUS_NOT_SUPPORTED, choosing);
    return best.algo;
  }

  template <typename Function>
  Function* bind(const char* name) const {
    return reinterpret_cast<Function*>(find_symbol(library_, name));
  }

// NOLINTBEGIN(bugprone-macro-parentheses): `member` is a declarator.
#define TAILRACE_BIND(member, function) \
  std::add_pointer_t<decltype(function)> member = bind<decltype(function)>(#function)
  // NOLINTEND(bugprone-macro-parentheses)

  void* library_;
  TAILRACE_BIND(create_, cublasLtCreate);
  TAILRACE_BIND(destroy_, cublasLtDestroy);
  TAILRACE_BIND(create_matmul_, cublasLtMatmulDescCreate);
  TAILRACE_BIND(set_matmul_, cublasLtMatmulDescSetAttribute);
  TAILRACE_BIND(destroy_matmul_, cublasLtMatmulDescDestroy);
  TAILRACE_BIND(create_matrix_, cublasLtMatrixLayoutCreate);
  TAILRACE_BIND(destroy_matrix_, cublasLtMatrixLayoutDestroy);
  TAILRACE_BIND(create_preference_, cublasLtMatmulPreferenceCreate);
  TAILRACE_BIND(set_preference_, cublasLtMatmulPreferenceSetAttribute);
  TAILRACE_BIND(destroy_preference_, cublasLtMatmulPreferenceDestroy);
  TAILRACE_BIND(rank_algorithms_, cublasLtMatmulAlgoGetHeuristic);
  TAILRACE_BIND(multiply_, cublasLtMatmul);
#undef TAILRACE_BIND
  cublasLtHandle_t handle_ = nullptr;
  std::map<std::tuple<DType, DType, int, int, int>, cublasLtMatmulAlgo_t> algorithms_;
};

Blas::Blas(int gpu, const std::string& library_path)
    : library_(std::async(std::launch::async, [gpu, library_path] {
        check(cudaSetDevice(gpu), "selecting the GPU");
        return std::make_shared<Library>(library_path);
      })) {}

Blas::~Blas() = default;

void Blas::multiply(const Rows& input, const std::byte* weights, const Rows& output, bool accumulate,
                    std::byte* workspace, cudaStream_t stream) {
  library_.get()->multiply(input, weights, output, accumulate, workspace, stream);
}

}  // namespace tailrace::cuda
