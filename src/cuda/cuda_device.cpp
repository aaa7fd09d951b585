#include "cuda/cuda_device.h"

#include <algorithm>

#include "base/error.h"
#include "base/machine.h"
#include "cuda/adapters/adapters.h"
#include "cuda/algebra/algebra.h"
#include "cuda/attention/attention.h"
#include "cuda/card_queue.h"
#include "cuda/experts/experts.h"
#include "cuda/linear/linear.h"
#include "cuda/rows/rows.h"
#include "cuda/runtime.h"
#include "cuda/sampling/sampler.h"
#include "cuda/shapes.h"
#include "cuda/vision/grid_ops.h"
#include "cuda/vision/patches.h"
#include "cuda/weights/loader.h"

namespace tailrace::cuda {
namespace {

/// The shared memory that an L4, an A10G or an L20 gives a block, and has in a multiprocessor.
constexpr int kSm80SharedBytes = 99 * 1024;
constexpr int kSm80MultiprocessorBytes = 100 * 1024;
/// What the driver takes as work first runs: kernels' code, cuBLASLt's among it, and recorded steps.
constexpr std::size_t kDriverBytes = std::size_t{384} << 20U;

CardLimits read_limits(const Card& card, const std::string& kernel_path) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, card.index), "reading the card's limits");
    return value;
  };
  const bool hopper = kernel_path == "sm90";
  // A GPU that is forced onto the sm80 path stands in for the smallest of those that need it.
  const bool stands_in = kernel_path != card.kernel_paths.front();
  const int block_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return {.multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
          .block_shared_bytes = hopper ? block_bytes : std::min(block_bytes, kSm80SharedBytes),
          .multiprocessor_shared_bytes =
              stands_in ? kSm80MultiprocessorBytes : attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          .hopper = hopper,
          .cublas = may_use_cublas(card),
          .overlaps_in_graphs = may_overlap_in_graphs(card)};
}

class CudaDevice final : public Device {
 public:
  /// The card must be current.
  CudaDevice(const Card& card, const std::string& kernel_path, const std::string& cublas_path)
      : facts_(card),
        description_(concat(card.name, " (cuda:", card.index, ", ", kernel_path, " kernels)")),
        queue_(card.index, read_limits(card, kernel_path)),
        linear_(launcher_, card.index, cublas_path),
        attention_(launcher_) {}

  ~CudaDevice() override { queue_.drain(); }

  CardQueue& queue() { return queue_; }

  std::string description() const override { return description_; }
  bool is_asynchronous() const override { return true; }
  DType activation_type(DType compute_type) const override { return compute_type; }

  std::size_t free_bytes() const override {
    queue_.select();
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measuring free memory");
    return usable_bytes(facts_, free, [] { return available_memory(); });
  }

  Buffer allocate(std::size_t bytes) override {
    queue_.select();
    return allocate_on_card(bytes);
  }

  Buffer allocate_staging(std::size_t bytes) override {
    queue_.select();
    return allocate_pinned(bytes);
  }

  std::unique_ptr<Fence> create_fence() override { return queue_.create_fence(); }
  std::unique_ptr<WeightLoader> create_loader() override { return create_card_loader(queue_.card()); }
  std::unique_ptr<Algebra> create_algebra() override { return cuda::create_algebra(queue_); }
  std::shared_ptr<AdapterOps> create_adapter_ops() override { return cuda::create_adapter_ops(queue_); }
  std::shared_ptr<ExpertOps> create_expert_ops() override { return cuda::create_expert_ops(queue_); }
  std::shared_ptr<GridOps> create_grid_ops() override { return cuda::create_grid_ops(queue_); }
  std::size_t page_bytes(const AttentionShape& shape) const override { return cache_page_bytes(shape); }

  std::unique_ptr<KvCache> create_cache(const AttentionShape& shape, int pages) override {
    queue_.select();
    return std::make_unique<CardCache>(shape, pages);
  }

  std::size_t workspace_bytes(const StepLimits& limits) const override {
    return carve_scratch(nullptr, limits).bytes + kDriverBytes;
  }

  void reserve(const StepLimits& limits) override {
    queue_.drain();
    workspace_.reset();
    workspace_ = allocate_on_card(carve_scratch(nullptr, limits).bytes);
    const Scratch scratch = carve_scratch(workspace_.get(), limits);
    check(cudaMemsetAsync(workspace_.get(), 0, scratch.bytes, queue_.stream()), "clearing scratch memory");
    launcher_.separate();
    linear_.use_scratch(scratch.linear);
    attention_.use_scratch(scratch.attention);
    sampler_scratch_ = scratch.sampler;
  }

  void upload(void* device_memory, const void* host_memory, std::size_t bytes) override {
    queue_.copy(device_memory, host_memory, bytes);
  }

  void download(void* host_memory, const void* device_memory, std::size_t bytes) override {
    queue_.copy(host_memory, device_memory, bytes);
  }

  int padded_decode_count(int sequences) const override {
    if (sequences <= kFewRows) return sequences;
    return round_up(sequences, sequences <= 64 ? 8 : sequences <= 256 ? 16 : 32);
  }

  void replay(std::uint64_t key, const std::function<void()>& enqueue) override { queue_.replay(key, enqueue); }

  void embed(const Matrix& table, int first_token, const Batch& batch, const Rows& residual) override {
    if (select_for(batch.row_count)) cuda::embed(launcher_, packed_of(table), first_token, batch, residual);
  }

  void gather_rows(const Rows& input, const std::int32_t* indices, const Rows& output) override {
    if (select_for(output.count)) cuda::gather_rows(launcher_, input, indices, output);
  }

  void normalize(const Rows& input, const Norm& norm, const Rows& output) override {
    if (select_for(input.count)) linear_.normalize(input, norm, output);
  }

  void normalize_columns(const Rows& rows, int first_column, int columns, const Norm& norm) override {
    if (select_for(rows.count)) cuda::normalize_columns(launcher_, rows, first_column, columns, norm);
  }

  void fill_rows(const Vector& vector, const Rows& rows) override {
    if (select_for(rows.count)) cuda::fill_rows(launcher_, vector, rows);
  }

  void select_adapter_rows(const Rows& rows, const BatchRow* batch_rows, int adapter, float scale) override {
    if (select_for(rows.count)) cuda::select_adapter_rows(launcher_, rows, batch_rows, adapter, scale);
  }

  void embed_patches(const PatchEmbedding& embedding, const ImageTile* tiles, const Rows& residual) override {
    if (!select_for(residual.count)) return;
    const PackedMatrix& projection = packed_of(*embedding.projection);
    const Rows patches = linear_.spare_input(projection, residual.count);
    cut_patches(launcher_, embedding, tiles, patches);
    linear_.run(patches, projection, residual, {});
    add_positions(launcher_, embedding, residual);
  }

  void attend_tiles(const Rows& qkv, int tokens, int heads, const Rows& output) override {
    if (select_for(qkv.count)) attention_.attend_tiles(qkv, tokens, heads, output);
  }

  void linear(const Rows& input, const Matrix& matrix, const Rows& output, const LinearOptions& options) override {
    if (select_for(input.count)) linear_.run(input, packed_of(matrix), output, options);
  }

  void plan_attention(const Batch& batch, const KvCache& cache, const Rope& rope) override {
    if (select_for(batch.row_count)) attention_.plan(batch, cache, rope);
  }

  void attend(const Rows& qkv, const Batch& batch, KvCache& cache, int layer, const Rope& rope,
              const Rows& output) override {
    if (select_for(batch.row_count)) attention_.attend(qkv, batch, static_cast<CardCache&>(cache), layer, rope, output);
  }

  void sample(const Rows& logits, const Batch& batch, const Sampling& sampling) override {
    if (select_for(logits.count)) cuda::sample(launcher_, sampler_scratch_, logits, batch, sampling);
  }

 private:
  struct Scratch {
    LinearScratch linear;
    AttentionPlan attention;
    SamplerScratch sampler;
    std::size_t bytes;
  };

  Scratch carve_scratch(std::byte* memory, const StepLimits& limits) const {
    if (const std::string problem = limits.attention.numerics.fp8_activations ? fp8_problem(facts_) : "";
        !problem.empty()) {
      throw InvalidArgumentError(concat("activations is 'fp8', but ", problem));
    }
    Carver carver(memory);
    return {carve_linear_scratch(carver, launcher_.limits(), limits),
            Attention::carve_scratch(carver, launcher_.limits(), limits), carve_sampler_scratch(carver, limits),
            carver.bytes()};
  }

  /// Whether an op over so many rows has anything to do.
  bool select_for(int rows) const {
    queue_.select();
    return rows > 0;
  }

  GpuFacts facts_;
  std::string description_;
  CardQueue queue_;
  Launcher& launcher_ = queue_.launcher();
  Buffer workspace_;
  Linear linear_;
  Attention attention_;
  SamplerScratch sampler_scratch_;
};

}  // namespace

CardQueue& queue_of(Device& device) { return static_cast<CudaDevice&>(device).queue(); }

std::unique_ptr<Device> create_device(int index, const std::string& kernel_path,
                                      const std::vector<std::string>& library_folders) {
  const Survey machine = survey(library_folders);
  const auto refusal = [index](const auto&... cause) {
    return DeviceError(concat("Cannot use card ", index, ". ", cause...));
  };
  if (!machine.problem.empty()) throw refusal(machine.problem);
  if (index < 0 || index >= std::ssize(machine.cards)) {
    throw refusal("This process sees ", machine.cards.size(), " cards. Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
  }
  const Card& card = machine.cards[index];
  if (!card.problem.empty()) throw refusal(card.problem);
  const std::string path = kernel_path.empty() ? card.kernel_paths.front() : kernel_path;
  if (std::ranges::find(card.kernel_paths, path) == card.kernel_paths.end()) {
    throw refusal(card.name, " cannot run the ", path, " kernels. Unset TAILRACE_KERNELS, or set it to ",
                  card.kernel_paths.front(), ".");
  }
  return open_card(card, path, machine.cublas_path);
}

std::unique_ptr<Device> open_card(const Card& card, const std::string& kernel_path, const std::string& cublas_path) {
  check(cudaSetDevice(card.index), "opening the card");
  return std::make_unique<CudaDevice>(card, kernel_path, cublas_path);
}

}  // namespace tailrace::cuda
