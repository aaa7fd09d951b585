#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "device/attention.h"
#include "device/batch.h"
#include "device/sampling.h"
#include "device/weights.h"

namespace tailrace {

/// Owns memory aligned to 64 bytes or more, with undefined contents. It must not outlive its device.
using Buffer = std::shared_ptr<std::byte>;

/// A point in a device's queue of work.
class Fence {
 public:
  virtual ~Fence() = default;
  /// Moves the fence behind all that has been enqueued so far.
  virtual void record() = 0;
  /// Returns once the work ahead of the fence is done. Throws DeviceError if it failed.
  virtual void wait() = 0;
};

struct Norm {
  std::shared_ptr<const Vector> weight;
  float epsilon = 0;
};

struct LinearOptions {
  /// Applied to the input first. The input is then f32; without a norm it has the activation type.
  const Norm* norm = nullptr;
  /// Adds to the output, which is then f32, instead of overwriting it. Not for a gated matrix.
  bool accumulate = false;
};

/// A matrix that `linear` will be given, and the most rows that it will multiply at once.
struct MatrixUse {
  const Matrix* matrix = nullptr;
  int rows = 0;
};

/// The worst step, from which a device sizes its own scratch memory.
struct StepLimits {
  int rows = 0;
  int sequences = 0;
  /// The most rows of logits in one call of `sample`.
  int sample_rows = 0;
  int vocabulary = 0;
  AttentionShape attention;
  /// These need not be loaded yet.
  std::vector<MatrixUse> matrices;
};

/// The seam between models and hardware. One thread at a time uses a device, though not always the same one.
/// Copies and ops run in the order of their calls, and may finish after the call returns. None allocates device memory.
/// An op given no rows does nothing.
class Device {
 public:
  virtual ~Device() = default;

  /// For people: "NVIDIA L4 (cuda:0, sm80 kernels)".
  virtual std::string description() const = 0;
  /// Whether calls return before their work is done, which is when planning a step ahead pays.
  virtual bool is_asynchronous() const = 0;
  virtual std::size_t free_bytes() const = 0;
  /// The type of the rows between ops, for a model of the 16-bit `compute_type`. The residual and logits are f32.
  virtual DType activation_type(DType compute_type) const = 0;

  // Set-up. Whatever allocates throws OutOfMemoryError.

  virtual Buffer allocate(std::size_t bytes) = 0;
  /// Host memory for `upload` and `download`.
  virtual Buffer allocate_staging(std::size_t bytes) = 0;
  virtual std::unique_ptr<Fence> create_fence() = 0;
  virtual std::unique_ptr<WeightLoader> create_loader() = 0;
  /// One page's size over all layers. Throws CheckpointError for a shape that this device cannot run.
  virtual std::size_t page_bytes(const AttentionShape& shape) const = 0;
  virtual std::unique_ptr<KvCache> create_cache(const AttentionShape& shape, int pages) = 0;
  /// What `reserve` takes, with what recorded steps and libraries will.
  virtual std::size_t workspace_bytes(const StepLimits& limits) const = 0;
  /// Comes before any op. Calling it again replaces the scratch memory and forgets recorded steps.
  virtual void reserve(const StepLimits& limits) = 0;

  // Copies. The host's side must stay untouched until a later fence has passed. Any host memory will do, but only
  // staging memory lets the call return at once.

  virtual void upload(void* device_memory, const void* host_memory, std::size_t bytes) = 0;
  virtual void download(void* host_memory, const void* device_memory, std::size_t bytes) = 0;

  // Replay.

  /// The count, `sequences` or more, to which a batch of one-row sequences is padded so that few recordings serve all.
  virtual int padded_decode_count(int sequences) const = 0;
  /// Does what `enqueue` does. A device may record the ops on a key's first use and replay them thereafter, so under
  /// one key `enqueue` must always call the same ops with the same arguments, and nothing but ops.
  virtual void replay(std::uint64_t key, const std::function<void()>& enqueue) = 0;

  // Ops.

  /// Writes each row's embedding to the f32 `residual`, and its token id to `batch.page_tokens`.
  /// `table` is dense, with one output a token, and may serve as the head too.
  virtual void embed(const Matrix& table, const Batch& batch, const Rows& residual) = 0;

  /// Row i of the f32 `output` becomes row `indices[i]` of the f32 `input`. `indices` is device memory.
  virtual void gather_rows(const Rows& input, const std::int32_t* indices, const Rows& output) = 0;

  /// `input` is f32; `output` is f32 or has the activation type.
  virtual void normalize(const Rows& input, const Norm& norm, const Rows& output) = 0;

  /// output = matrix * input + bias, gated if the matrix is. `output` is f32 or has the activation type.
  virtual void linear(const Rows& input, const Matrix& matrix, const Rows& output, const LinearOptions& options) = 0;

  /// Once a step, before `attend`: the work that all layers share, such as angles and how keys are split.
  virtual void plan_attention(const Batch& batch, const KvCache& cache, const Rope& rope) = 0;

  /// Turns the queries and keys, writes keys and values to the cache, and attends causally over each sequence's pages.
  /// A row of `qkv` holds the query heads, then the key heads, then the value heads; it may be overwritten.
  /// No sequence reads a page that another writes in the same step.
  virtual void attend(const Rows& qkv, const Batch& batch, KvCache& cache, int layer, const Rope& rope,
                      const Rows& output) = 0;

  /// Chooses a token from each row of the f32 `logits`, which stay as they are.
  virtual void sample(const Rows& logits, const Batch& batch, const Sampling& sampling) = 0;
};

}  // namespace tailrace
