#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "device/attention.h"
#include "device/batch.h"
#include "device/delta_net.h"
#include "device/sampling.h"
#include "device/sizes.h"
#include "device/speculation.h"
#include "device/vision.h"
#include "device/weights.h"

namespace tailrace {

class AdapterOps;
class Algebra;
class DraftOps;
class EncoderOps;
class ExpertOps;
class GridOps;
class PageCopier;
class ResidualOps;
class WideOps;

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
  /// One factor an output, applied after the bias. Only for a dense matrix that is not gated.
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
  /// Marks a GEMM in a decoder layer, to which `Numerics::fp8_activations` applies.
  bool may_round_input = false;
};

/// The seam between models and hardware. One thread at a time uses a device, though not always the same one.
/// Copies and ops run in the order of their calls, and may finish after the call returns. None allocates device memory.
/// An op given no rows does nothing.
class Device : public virtual DeviceSizes {
 public:
  // Set-up. Whatever allocates throws OutOfMemoryError.

  virtual Buffer allocate(std::size_t bytes) = 0;
  /// Host memory for `upload` and `download`.
  virtual Buffer allocate_staging(std::size_t bytes) = 0;
  virtual std::unique_ptr<Fence> create_fence() = 0;
  virtual std::unique_ptr<WeightLoader> create_loader() = 0;
  std::unique_ptr<WeightList> create_weight_list() final { return create_loader(); }
  virtual std::unique_ptr<Algebra> create_algebra() = 0;
  virtual std::unique_ptr<KvCache> create_cache(const AttentionShape& shape, int pages) = 0;
  /// With so much host memory of its own, which is more than 0.
  virtual std::unique_ptr<PageCopier> create_page_copier(std::size_t host_bytes) = 0;
  /// Comes before any op, once the weights are loaded. Calling it again replaces the scratch memory and forgets graphs.
  virtual void reserve(const Needs& needs) = 0;

  // Copies. The host's side must stay untouched until a later fence has passed. Any host memory will do, but only
  // staging memory lets the call return at once.

  virtual void upload(void* device_memory, const void* host_memory, std::size_t bytes) = 0;
  virtual void download(void* host_memory, const void* device_memory, std::size_t bytes) = 0;

  /// Does what `enqueue` does. A GPU captures the ops as a CUDA graph on a key's first use and launches that
  /// thereafter, so under one key `enqueue` must always call the same ops with the same arguments, and nothing but ops.
  virtual void run_graph(std::uint64_t key, const std::function<void()>& enqueue) = 0;

  // Ops. Those that only some models need run in order with the rest.

  virtual AdapterOps& adapter_ops() = 0;
  virtual DraftOps& draft_ops() = 0;
  virtual EncoderOps& encoder_ops() = 0;
  virtual ExpertOps& expert_ops() = 0;
  virtual GridOps& grid_ops() = 0;
  virtual ResidualOps& residual_ops() = 0;
  virtual WideOps& wide_ops() = 0;

  /// Completes a staged batch from the slots: the tokens, positions, lengths and counts of draws of those that resume.
  virtual void begin_step(const Batch& batch, const SlotStep& step) = 0;

  /// Writes each row's embedding to the f32 `residual`, and its token id to `batch.page_tokens`.
  /// `table` is dense, with one output for each token from `first_token` on, and may serve as the head too. A token
  /// outside it gives zeros, and so does a row that names an embedding row when `batch.embeddings` has no rows.
  virtual void embed(const Matrix& table, int first_token, const Batch& batch, const Rows& residual) = 0;

  /// Row i of `output`, which is f32 or has the activation type, becomes row `indices[i]` of the f32 `input`.
  /// `indices` is device memory.
  virtual void gather_rows(const Rows& input, const std::int32_t* indices, const Rows& output) = 0;
  /// The reverse, for f32 rows and distinct indices: row i of `input` goes to row `indices[i]` of `output`.
  virtual void scatter_rows(const Rows& input, const std::int32_t* indices, const Rows& output) = 0;

  /// `input` is f32; `output` is f32, and may then be `input`, or has the activation type.
  virtual void normalize(const Rows& input, const Norm& norm, const Rows& output) = 0;

  /// Applies an RMSNorm in place to `columns` columns, from `first_column` on, of rows of the activation type.
  /// Both figures are multiples of 8.
  virtual void normalize_columns(const Rows& rows, int first_column, int columns, const Norm& norm) = 0;

  /// Fills each of the f32 `rows` with `vector`, which is as wide.
  virtual void fill_rows(const Vector& vector, const Rows& rows) = 0;

  /// Writes the first residual of a vision transformer: `embedding.tokens()` f32 rows for each tile.
  /// `tiles` is device memory, and `embedding.projection` is among `Needs::matrices` with as many rows.
  virtual void embed_patches(const PatchEmbedding& embedding, const ImageTile* tiles, const Rows& residual) = 0;

  /// Unmasked attention within each span, with no cache, and with scores scaled by 1 / sqrt(head_dim). A row of `qkv`
  /// holds `heads` query heads, then as many key heads, then value heads.
  virtual void attend_spans(const Rows& qkv, const Spans& spans, int heads, const Rows& output) = 0;

  /// output = matrix * input + bias, gated if the matrix is. `output` is f32 or has the activation type.
  virtual void linear(const Rows& input, const Matrix& matrix, const Rows& output, const LinearOptions& options) = 0;

  /// `linear` of the same normed residual by two of a decoder's matrices, of which `narrow` has few outputs.
  virtual void linear_pair(const Rows& residual, const Norm& norm, const Matrix& wide, const Rows& wide_output,
                           const Matrix& narrow, const Rows& narrow_output) {
    linear(residual, narrow, narrow_output, {.norm = &norm});
    linear(residual, wide, wide_output, {.norm = &norm, .may_round_input = true});
  }

  /// Outside any graph, and with the batch in host memory. Finds the pages that its decoding sequences share, if the
  /// device gains by reading them once, and returns `Batch::shared_tiles`. No two of its values have the same bit
  /// width.
  virtual int plan_shared_keys(const Batch& /*batch*/, const KvCache& /*cache*/,
                               std::span<const PagedLayer> /*layers*/) {
    return 0;
  }

  /// Once a step, before `attend_paged`: the work that layers share, such as RoPE's angles, and how the keys within
  /// each of the `windows` are split.
  virtual void plan_attention(const Batch& batch, const KvCache& cache, const Rope& rope,
                              std::span<const int> windows) = 0;

  /// After that, for a model in which some layers have another RoPE.
  virtual void plan_second_rope(const Batch& batch, const KvCache& cache, const Rope& rope) = 0;

  /// Applies RoPE to the queries and keys, writes keys and values to the cache, and attends causally over each
  /// sequence's pages. A row of `qkv` holds the query heads, then the key heads, then the value heads, and maybe more;
  /// it may be overwritten. No sequence reads a page that another writes in the same step.
  virtual void attend_paged(const Rows& qkv, const Batch& batch, KvCache& cache, const PagedLayer& layer,
                            const Rope& rope, const Rows& output) = 0;

  /// Multiplies `rows` by the sigmoid of as many of the last columns of `gates`. Both have the activation type.
  virtual void gate_rows(const Rows& gates, const Rows& rows) = 0;

  /// See device/delta_net.h. A row of `qkvz` holds the channels and then z. All rows have the activation type, and
  /// those of padding give zeros. No sequence reads a state that another writes in the same step.
  virtual void delta_net(const Rows& qkvz, const Rows& gates, const Batch& batch, const StatePool& states,
                         const DeltaNetLayer& layer, const Rows& output) = 0;

  /// Chooses a token from each row of the f32 `logits`, which stay as they are.
  virtual void sample(const Rows& logits, const Batch& batch, const Sampling& sampling) = 0;

  /// Fills the slot and the outcome of each sequence that drew. It gains its first draw, and each later one whose row
  /// holds the token drawn before. With `looks_up`, its drafts are what followed the earlier place that is most like
  /// its end: see kLongestMatch.
  virtual void accept(const Batch& batch, const SlotStep& step) = 0;
};

}  // namespace tailrace
