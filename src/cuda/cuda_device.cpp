#include "cuda/cuda_device.h"

#include <algorithm>
#include <unordered_map>

#include "base/error.h"
#include "cuda/attention/attention.h"
#include "cuda/linear/linear.h"
#include "cuda/rows/rows.h"
#include "cuda/runtime.h"
#include "cuda/sampling/sampler.h"
#include "cuda/vision/patches.h"
#include "cuda/weights/loader.h"

namespace tailrace::cuda {
namespace {

/// The most that an L4 or an A10G gives a block.
constexpr int kSm80SharedBytes = 99 * 1024;
/// What the driver takes as work first runs: kernels' code, cuBLASLt's among it, and recorded steps.
constexpr std::size_t kDriverBytes = std::size_t{384} << 20U;

CardLimits read_limits(int card, bool hopper) {
  const auto attribute = [card](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, card), "reading the card's limits");
    return value;
  };
  const int block_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return {.multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
          .block_shared_bytes = hopper ? block_bytes : std::min(block_bytes, kSm80SharedBytes),
          .multiprocessor_shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          .hopper = hopper};
}

class StreamFence final : public Fence {
 public:
  explicit StreamFence(cudaStream_t stream) : stream_(stream) {}

  void record() override { check(cudaEventRecord(event_.get(), stream_), "marking a step's end"); }
  void wait() override { check(cudaEventSynchronize(event_.get()), "running a step"); }

 private:
  cudaStream_t stream_;
  OwnedEvent event_ = create_event();
};

using OwnedGraph = std::unique_ptr<CUgraphExec_st, cudaError_t (*)(cudaGraphExec_t)>;

OwnedGraph record_graph(cudaStream_t stream, const std::function<void()>& enqueue) {
  // Relaxed, since libraries may allocate on first use, and other threads may have engines of their own.
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "recording a step");
  std::exception_ptr failure;
  try {
    enqueue();
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &graph);
  const std::unique_ptr<CUgraph_st, cudaError_t (*)(cudaGraph_t)> recorded(graph, cudaGraphDestroy);
  if (failure) std::rethrow_exception(failure);
  check(status, "recording a step");
  cudaGraphExec_t runnable = nullptr;
  check(cudaGraphInstantiate(&runnable, graph, 0), "preparing a recorded step");
  return {runnable, cudaGraphExecDestroy};
}

class CudaDevice final : public Device {
 public:
  /// The card must be current.
  CudaDevice(const Card& card, const std::string& kernel_path, const std::string& cublas_path)
      : card_(card.index),
        description_(concat(card.name, " (cuda:", card.index, ", ", kernel_path, " kernels)")),
        launcher_(stream_.get(), read_limits(card_, kernel_path == "sm90")),
        linear_(launcher_, card_, cublas_path),
        attention_(launcher_) {}

  ~CudaDevice() override {
    // A failure has already been reported to whoever waited.
    cudaSetDevice(card_);
    cudaStreamSynchronize(stream_.get());
  }

  std::string description() const override { return description_; }
  bool is_asynchronous() const override { return true; }
  DType activation_type(DType compute_type) const override { return compute_type; }

  std::size_t free_bytes() const override {
    select();
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measuring free memory");
    return free;
  }

  Buffer allocate(std::size_t bytes) override {
    select();
    return allocate_on_card(bytes);
  }

  Buffer allocate_staging(std::size_t bytes) override {
    select();
    return allocate_pinned(bytes);
  }

  std::unique_ptr<Fence> create_fence() override {
    select();
    return std::make_unique<StreamFence>(stream_.get());
  }

  std::unique_ptr<WeightLoader> create_loader() override { return create_card_loader(card_); }
  std::size_t page_bytes(const AttentionShape& shape) const override { return cache_page_bytes(shape); }

  std::unique_ptr<KvCache> create_cache(const AttentionShape& shape, int pages) override {
    select();
    return std::make_unique<CardCache>(shape, pages);
  }

  std::size_t workspace_bytes(const StepLimits& limits) const override {
    return carve_scratch(nullptr, limits).bytes + kDriverBytes;
  }

  void reserve(const StepLimits& limits) override {
    select();
    check(cudaStreamSynchronize(stream_.get()), "finishing earlier work");
    graphs_.clear();
    workspace_.reset();
    workspace_ = allocate_on_card(carve_scratch(nullptr, limits).bytes);
    const Scratch scratch = carve_scratch(workspace_.get(), limits);
    check(cudaMemsetAsync(workspace_.get(), 0, scratch.bytes, stream_.get()), "clearing scratch memory");
    launcher_.separate();
    linear_.use_scratch(scratch.linear);
    attention_.use_scratch(scratch.attention);
    sampler_scratch_ = scratch.sampler;
  }

  void upload(void* device_memory, const void* host_memory, std::size_t bytes) override {
    copy(device_memory, host_memory, bytes, cudaMemcpyHostToDevice);
  }

  void download(void* host_memory, const void* device_memory, std::size_t bytes) override {
    copy(host_memory, device_memory, bytes, cudaMemcpyDeviceToHost);
  }

  int padded_decode_count(int sequences) const override {
    if (sequences <= kFewRows) return sequences;
    return round_up(sequences, sequences <= 64 ? 8 : sequences <= 256 ? 16 : 32);
  }

  void replay(std::uint64_t key, const std::function<void()>& enqueue) override {
    select();
    auto graph = graphs_.find(key);
    if (graph == graphs_.end()) {
      launcher_.separate();
      graph = graphs_.emplace(key, record_graph(stream_.get(), enqueue)).first;
    }
    check(cudaGraphLaunch(graph->second.get(), stream_.get()), "replaying a step");
    launcher_.separate();
  }

  void embed(const Matrix& table, const Batch& batch, const Rows& residual) override {
    if (select_for(batch.row_count)) cuda::embed(launcher_, packed_of(table), batch, residual);
  }

  void gather_rows(const Rows& input, const std::int32_t* indices, const Rows& output) override {
    if (select_for(output.count)) cuda::gather_rows(launcher_, input, indices, output);
  }

  void normalize(const Rows& input, const Norm& norm, const Rows& output) override {
    if (select_for(input.count)) cuda::normalize(launcher_, input, norm, output);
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
    Linear::Scratch linear;
    AttentionPlan attention;
    SamplerScratch sampler;
    std::size_t bytes;
  };

  Scratch carve_scratch(std::byte* memory, const StepLimits& limits) const {
    Carver carver(memory);
    return {Linear::carve_scratch(carver, launcher_.limits(), limits),
            Attention::carve_scratch(carver, launcher_.limits(), limits), carve_sampler_scratch(carver, limits),
            carver.bytes()};
  }

  /// The current card belongs to a thread, and any thread may call.
  void select() const { check(cudaSetDevice(card_), "selecting the card"); }

  /// Whether an op over so many rows has anything to do.
  bool select_for(int rows) const {
    select();
    return rows > 0;
  }

  void copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind direction) {
    select();
    if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, direction, stream_.get()), "copying to or from the card");
    launcher_.separate();
  }

  int card_;
  std::string description_;
  OwnedStream stream_ = create_stream();
  Launcher launcher_;
  Buffer workspace_;
  Linear linear_;
  Attention attention_;
  SamplerScratch sampler_scratch_;
  std::unordered_map<std::uint64_t, OwnedGraph> graphs_;
};

}  // namespace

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
  check(cudaSetDevice(index), "opening the card");
  return std::make_unique<CudaDevice>(card, path, machine.cublas_path);
}

}  // namespace tailrace::cuda
