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
#include "device/vision.h"
#include "device/weights.h"

namespace tailrace {

class AdapterOps;
class Algebra;
class ExpertOps;
class GridOps;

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

/// RMSNorm, or LayerNorm if it has a bias.
struct Norm {
  std::shared_ptr<const Vector> weight;
  float epsilon = 0;
  std::shared_ptr<const Vector> bias = nullptr;
};

enum class Activation : std::uint8_t {
  none,
  /// With the error function.
  gelu,
  gelu_tanh,
  /// x * sigmoid(1.702 x).
  quick_gelu,
};

struct LinearOptions {
  /// Applied to the input first. The input is then f32; without a norm it has the activation type.
  const Norm* norm = nullptr;
  /// Adds to the output, which is then f32, instead of overwriting it. Not for a gated matrix.
  bool accumulate = false;
  /// Applied after the bias. Only for a dense matrix that is not gated, without `accumulate`.
  Activation activation = Activation::none;
  /// One factor an output, applied after the bias. Only for a dense matrix, with `accumulate`.
  const Vector* output_scale = nullptr;
  /// Empty, or rows of the activation type and the output's size, added beside the bias: an adapter's term. For a gated
  /// matrix this goes to the gate and `up_addend` to the up projection. Not with `accumulate` or an activation.
  Rows addend = {};
  Rows up_addend = {};
  /// For a head: null, or device memory that says how each row will be sampled. Where one has `reads_best`, a device
  /// may give the lowest float in place of logits that cannot be among that many best: see device/shortlist.h.
  const SampleRow* samples = nullptr;
  /// Goes with `samples`.
  HeadPart head_part = {};
  /// Marks a product of a decoder's layer, to which `Numerics::fp8_activations` applies.
  bool may_round_input = false;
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
  /// Its numerics rule every op.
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
  virtual std::unique_ptr<Algebra> create_algebra() = 0;
  // The ops that only some models need. They run in order with the device's own, and must not outlive it.
  virtual std::shared_ptr<AdapterOps> create_adapter_ops() = 0;
  virtual std::shared_ptr<ExpertOps> create_expert_ops() = 0;
  virtual std::shared_ptr<GridOps> create_grid_ops() = 0;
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
  /// `table` is dense, with one output for each token from `first_token` on, and may serve as the head too. A token
  /// outside it gives zeros, and so does a row that names an embedding row when `batch.embeddings` has no rows.
  virtual void embed(const Matrix& table, int first_token, const Batch& batch, const Rows& residual) = 0;

  /// Row i of `output`, which is f32 or has the activation type, becomes row `indices[i]` of the f32 `input`.
  /// `indices` is device memory.
  virtual void gather_rows(const Rows& input, const std::int32_t* indices, const Rows& output) = 0;

  /// `input` is f32; `output` is f32, and may then be `input`, or has the activation type.
  virtual void normalize(const Rows& input, const Norm& norm, const Rows& output) = 0;

  /// Applies an RMSNorm in place to `columns` columns, from `first_column` on, of rows of the activation type.
  /// Both figures are multiples of 8.
  virtual void normalize_columns(const Rows& rows, int first_column, int columns, const Norm& norm) = 0;

  /// Fills each of the f32 `rows` with `vector`, which is as wide.
  virtual void fill_rows(const Vector& vector, const Rows& rows) = 0;

  /// Multiplies by `scale` those of `rows` whose entry in `batch_rows` names `adapter`, and sets the others to zero.
  /// `rows` have the activation type, and `batch_rows` is device memory.
  virtual void select_adapter_rows(const Rows& rows, const BatchRow* batch_rows, int adapter, float scale) = 0;

  /// Writes the first residual of a vision transformer: `embedding.tokens()` f32 rows for each tile.
  /// `tiles` is device memory, and `embedding.projection` is among the StepLimits' matrices with as many rows.
  virtual void embed_patches(const PatchEmbedding& embedding, const ImageTile* tiles, const Rows& residual) = 0;

  /// Unmasked attention within each run of `tokens` rows, with scores scaled by 1 / sqrt(head size). A row of `qkv`
  /// holds `heads` query heads, then as many key heads, then value heads. On a card a head has 64 or 128 dimensions.
  virtual void attend_tiles(const Rows& qkv, int tokens, int heads, const Rows& output) = 0;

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
