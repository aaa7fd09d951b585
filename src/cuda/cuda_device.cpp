#include "cuda/cuda_device.h"

#include <algorithm>

#include "base/error.h"
#include "base/machine.h"
#include "cuda/adapters/adapters.h"
#include "cuda/algebra/algebra.h"
#include "cuda/attention/attention.h"
#include "cuda/attention/shared_keys_upload.h"
#include "cuda/delta_net/delta_net.h"
#include "cuda/encoder/encoder_ops.h"
#include "cuda/experts/experts.h"
#include "cuda/gpu_queue.h"
#include "cuda/linear/linear.h"
#include "cuda/offload/page_copier.h"
#include "cuda/rows/residual.h"
#include "cuda/rows/rows.h"
#include "cuda/runtime.h"
#include "cuda/sampling/sampler.h"
#include "cuda/sizes/gpu_sizes.h"
#include "cuda/speculation/drafting.h"
#include "cuda/speculation/slots.h"
#include "cuda/vision/grid_ops.h"
#include "cuda/vision/patches.h"
#include "cuda/weights/loader.h"
#include "cuda/wide/wide_ops.h"

namespace tailrace::cuda {
namespace {

/// The shared memory that an L4, an A10G or an L20 gives a block, and has in a multiprocessor.
constexpr int kSm80SharedBytes = 99 * 1024;
constexpr int kSm80MultiprocessorBytes = 100 * 1024;

GpuLimits read_limits(const Gpu& gpu, const std::string& kernel_path) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, gpu.index), "reading the GPU's limits");
    return value;
  };
  const bool hopper = kernel_path == "sm90";
  // A GPU that is forced onto the sm80 path stands in for the smallest of those that need it.
  const bool stands_in = kernel_path != gpu.kernel_paths.front();
  const int block_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return {.multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
          .block_shared_bytes = hopper ? block_bytes : std::min(block_bytes, kSm80SharedBytes),
          .multiprocessor_shared_bytes =
              stands_in ? kSm80MultiprocessorBytes : attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          .hopper = hopper,
          .cublas = may_use_cublas(gpu),
          .overlaps_in_graphs = may_overlap_in_graphs(gpu)};
}

class CudaDevice final : public Device, public GpuSizes {
 public:
  /// The GPU must be current.
  CudaDevice(const Gpu& gpu, const std::string& kernel_path, const std::string& cublas_path)
      : GpuSizes(read_limits(gpu, kernel_path)),
        facts_(gpu),
        description_(concat(gpu.name, " (cuda:", gpu.index, ", ", kernel_path, " kernels)")),
        queue_(gpu.index, read_limits(gpu, kernel_path)),
        linear_(launcher_, gpu.index, cublas_path),
        attention_(launcher_) {}

  ~CudaDevice() override { queue_.drain(); }

  GpuQueue& queue() { return queue_; }

  std::string description() const override { return description_; }

  std::size_t free_bytes() const override {
    queue_.select();
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measuring free memory");
    return usable_bytes(facts_, free, [] { return available_memory(); });
  }

  Buffer allocate(std::size_t bytes) override {
    queue_.select();
    return allocate_on_gpu(bytes);
  }

  Buffer allocate_staging(std::size_t bytes) override {
    queue_.select();
    return allocate_pinned(bytes);
  }

  std::unique_ptr<Fence> create_fence() override { return queue_.create_fence(); }
  std::unique_ptr<WeightLoader> create_loader() override { return create_gpu_loader(queue_.gpu()); }
  std::unique_ptr<Algebra> create_algebra() override { return cuda::create_algebra(queue_); }

  std::unique_ptr<KvCache> create_cache(const AttentionShape& shape, int pages) override {
    queue_.select();
    return std::make_unique<GpuCache>(shape, pages);
  }

  std::unique_ptr<PageCopier> create_page_copier(std::size_t host_bytes) override {
    return cuda::create_page_copier(queue_, host_bytes);
  }

  std::size_t workspace_bytes(const Needs& needs) const override {
    check_numerics(needs.attention.numerics);
    return GpuSizes::workspace_bytes(needs);
  }

  void reserve(const Needs& needs) override {
    check_numerics(needs.attention.numerics);
    queue_.drain();
    workspace_.reset();
    Arena sized;
    carve_workspace(sized, needs);
    workspace_ = allocate_on_gpu(sized.bytes());
    Arena arena(workspace_.get());
    Workspace workspace = carve_workspace(arena, needs);
    bool& declared = workspace.linear.numerics.declared_fp8_activations;
    declared = declared && fp8_problem(facts_).empty();
    check(cudaMemsetAsync(workspace_.get(), 0, arena.bytes(), queue_.stream()), "clearing scratch memory");
    launcher_.separate();
    linear_.use_scratch(workspace.linear, needs);
    attention_.use_scratch(workspace.attention);
    shared_keys_.use_scratch(workspace.attention);
    adapters_.use_scratch(workspace.lora, needs);
    experts_.use_scratch(workspace.experts, needs.attention.compute_type);
    wide_ops_.use_scratch(workspace.wide);
    sampler_scratch_ = workspace.sampler;
    delta_net_scratch_ = workspace.delta_net;
  }

  void upload(void* device_memory, const void* host_memory, std::size_t bytes) override {
    queue_.copy(device_memory, host_memory, bytes);
  }

  void download(void* host_memory, const void* device_memory, std::size_t bytes) override {
    queue_.copy(host_memory, device_memory, bytes);
  }

  void run_graph(std::uint64_t key, const std::function<void()>& enqueue) override { queue_.run_graph(key, enqueue); }

  AdapterOps& adapter_ops() override { return adapters_; }
  EncoderOps& encoder_ops() override { return encoder_ops_; }
  DraftOps& draft_ops() override { return draft_ops_; }
  ExpertOps& expert_ops() override { return experts_; }
  GridOps& grid_ops() override { return grid_ops_; }
  ResidualOps& residual_ops() override { return residual_ops_; }

  WideOps& wide_ops() override { return wide_ops_; }

  void begin_step(const Batch& batch, const SlotStep& step) override {
    if (select_for(batch.row_count)) cuda::begin_step(launcher_, batch, step);
  }

  void embed(const Matrix& table, int first_token, const Batch& batch, const Rows& residual) override {
    if (select_for(batch.row_count)) cuda::embed(launcher_, packed_of(table), first_token, batch, residual);
  }

  void gather_rows(const Rows& input, const std::int32_t* indices, const Rows& output) override {
    if (select_for(output.count)) cuda::gather_rows(launcher_, input, indices, output);
  }

  void scatter_rows(const Rows& input, const std::int32_t* indices, const Rows& output) override {
    if (select_for(input.count)) cuda::scatter_rows(launcher_, input, indices, output);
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

  void embed_patches(const PatchEmbedding& embedding, const ImageTile* tiles, const Rows& residual) override {
    if (!select_for(residual.count)) return;
    const PackedMatrix& projection = packed_of(*embedding.projection);
    const Rows patches = linear_.spare_input(projection, residual.count);
    cut_patches(launcher_, embedding, tiles, patches);
    linear_.run(patches, projection, residual, {});
    add_positions(launcher_, embedding, residual);
  }

  void attend_spans(const Rows& qkv, const Spans& spans, int heads, const Rows& output) override {
    if (select_for(qkv.count)) attention_.attend_spans(qkv, spans, heads, output);
  }

  void linear(const Rows& input, const Matrix& matrix, const Rows& output, const LinearOptions& options) override {
    if (select_for(input.count)) linear_.run(input, packed_of(matrix), output, options);
  }

  void linear_pair(const Rows& residual, const Norm& norm, const Matrix& wide, const Rows& wide_output,
                   const Matrix& narrow, const Rows& narrow_output) override {
    if (!select_for(residual.count)) return;
    if (linear_.run_pair(residual, norm, packed_of(wide), wide_output, packed_of(narrow), narrow_output)) return;
    Device::linear_pair(residual, norm, wide, wide_output, narrow, narrow_output);
  }

  int plan_shared_keys(const Batch& batch, const KvCache& cache, std::span<const PagedLayer> layers) override {
    return shared_keys_.plan(batch, cache.shape(), layers);
  }

  void plan_attention(const Batch& batch, const KvCache& cache, const Rope& rope,
                      std::span<const int> windows) override {
    if (select_for(batch.row_count)) attention_.plan(batch, cache, rope, windows);
  }

  void attend_paged(const Rows& qkv, const Batch& batch, KvCache& cache, const PagedLayer& layer, const Rope& rope,
                    const Rows& output) override {
    if (!select_for(batch.row_count)) return;
    const SplitRows split = takes_split_rows(qkv, batch, cache.shape()) ? linear_.take_split(qkv) : SplitRows{};
    attention_.attend_paged(qkv, split, batch, static_cast<GpuCache&>(cache), layer, rope, output);
  }

  void plan_second_rope(const Batch& batch, const KvCache& cache, const Rope& rope) override {
    if (select_for(batch.row_count)) attention_.plan_second_rope(batch, cache, rope);
  }

  void gate_rows(const Rows& gates, const Rows& rows) override {
    if (select_for(rows.count)) cuda::gate_rows(launcher_, gates, rows);
  }

  void delta_net(const Rows& qkvz, const Rows& gates, const Batch& batch, const StatePool& states,
                 const DeltaNetLayer& layer, const Rows& output) override {
    if (!select_for(batch.row_count)) return;
    cuda::delta_net(launcher_, delta_net_scratch_, qkvz, gates, batch, states, layer, output);
  }

  void sample(const Rows& logits, const Batch& batch, const Sampling& sampling) override {
    if (select_for(logits.count)) cuda::sample(launcher_, sampler_scratch_, logits, batch, sampling);
  }

  void accept(const Batch& batch, const SlotStep& step) override {
    if (select_for(batch.row_count)) cuda::accept(launcher_, batch, step);
  }

 private:
  void check_numerics(const Numerics& numerics) const {
    const std::string problem = numerics.fp8_activations ? fp8_problem(facts_) : "";
    if (!problem.empty()) throw InvalidArgumentError(concat("activations is 'fp8', but ", problem));
  }

  /// Whether an op over so many rows has anything to do.
  bool select_for(int rows) const {
    queue_.select();
    return rows > 0;
  }

  GpuFacts facts_;
  std::string description_;
  GpuQueue queue_;
  Launcher& launcher_ = queue_.launcher();
  Buffer workspace_;
  Linear linear_;
  Attention attention_;
  SharedKeysUpload shared_keys_{queue_};
  GpuAdapters adapters_{queue_, linear_};
  GpuDraftOps draft_ops_{queue_, attention_};
  GpuEncoderOps encoder_ops_{queue_};
  GpuExperts experts_{queue_};
  GpuResidualOps residual_ops_{queue_};
  GpuGridOps grid_ops_{queue_};
  GpuWideOps wide_ops_{queue_};
  SamplerScratch sampler_scratch_;
  DeltaNetScratch delta_net_scratch_;
};

}  // namespace

GpuQueue& queue_of(Device& device) { return static_cast<CudaDevice&>(device).queue(); }

std::unique_ptr<Device> create_device(int index, const std::string& kernel_path,
                                      const std::vector<std::string>& library_folders) {
  const Survey machine = survey(library_folders);
  const auto refusal = [index](const auto&... cause) {
    return DeviceError(concat("Cannot use GPU ", index, ". ", cause...));
  };
  if (!machine.problem.empty()) throw refusal(machine.problem);
  if (index < 0 || index >= std::ssize(machine.gpus)) {
    throw refusal("This process sees ", machine.gpus.size(), " GPUs. Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
  }
  const Gpu& gpu = machine.gpus[index];
  if (!gpu.problem.empty()) throw refusal(gpu.problem);
  const std::string path = kernel_path.empty() ? gpu.kernel_paths.front() : kernel_path;
  if (std::ranges::find(gpu.kernel_paths, path) == gpu.kernel_paths.end()) {
    throw refusal(gpu.name, " cannot run the ", path, " kernels. Unset TAILRACE_KERNELS, or set it to ",
                  gpu.kernel_paths.front(), ".");
  }
  return open_gpu(gpu, path, machine.cublas_path);
}

std::unique_ptr<Device> open_gpu(const Gpu& gpu, const std::string& kernel_path, const std::string& cublas_path) {
  check(cudaSetDevice(gpu.index), "opening the GPU");
  return std::make_unique<CudaDevice>(gpu, kernel_path, cublas_path);
}

}  // namespace tailrace::cuda
