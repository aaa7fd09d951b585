// A decoder is a list of sublayers, each of which reads the residual through a norm and adds to it. A kind of sublayer
// is one file. It has a spec, which is among `SublayerBody`'s alternatives and has these members:
//   static void visit_matrices(auto& spec, visit)   Each MatrixSource that has slices, in the order of their use.
//   std::vector<int> settings() const               What else decides its arithmetic.
//   Spec shard(Shard) const                         One rank's part, which may have no matrices.
//   std::unique_ptr<Sublayer> create(Norm, const SublayerSetup&) const
// One that keeps something of earlier tokens also has `CacheSpec cache() const` and `int usable_ranks(int) const`.
#pragma once

#include <array>
#include <map>

#include "device/common/arena.h"
#include "device/device.h"
#include "device/experts.h"

namespace tailrace {

class Communicator;
struct LoraSpec;

struct HeadShape {
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
};

/// What a sublayer keeps for each token. A decoder's share one pool of pages, so all have the same heads, but for wide
/// ones, whose `head_dim` is twice the others'.
struct CacheSpec {
  HeadShape heads;
  /// As in `PagedLayer`.
  int window = 0;
  /// 0, or `WideLayer::units_a_head`.
  int wide_units = 0;
  /// It reads those of the last earlier sublayer with its window that keeps its own.
  bool is_borrowed = false;
};

struct SublayerSetup {
  WeightList& weights;
  /// The model's 16-bit type, and the device's type for the rows between ops.
  DType compute_type;
  DType activation_type;
  const LoraSpec& lora;
  bool batch_invariant = false;
  /// Of a sublayer that has a cache.
  PagedLayer paged = {};
  /// Of one that has a recurrent state, its place among those that do.
  int state_layer = 0;
  /// By `ExpertsSpec::bank`, the experts of the first layer that had them. Null for a sublayer on its own.
  std::map<int, const ExpertSet*>* banks = nullptr;
  /// Its layer's number in the decoder.
  int layer = 0;
};

/// What few families' sublayers need of a step.
struct StepExtras {
  Rope second_rope = {};
  /// See layers/layer_inputs.h.
  Rows layer_inputs = {};
  /// The keys and values that a layer lends to later ones, as its GEMM gave them: without a window, then with one.
  std::array<Rows, 2> lent = {};
  Communicator* communicator = nullptr;
  /// With one, a sublayer is given all the step's rows.
  RouteLog route_log = {};
};

/// What every sublayer is given in one step.
struct StepContext {
  Device& device;
  /// Whether this rank's term keeps the old residual, as rank 0's alone does.
  bool keeps_residual;
  const Batch& batch;
  /// Null on a rank with no heads.
  KvCache* cache;
  const Rope& rope;
  /// The rows that `AdapterOps::plan` was given, if it was called.
  RowSpan lora_rows;
  /// Has `Needs::sublayer_bytes`.
  Arena scratch;
  StatePool states = {};
  StepExtras extras = {};
};

class Sublayer {
 public:
  virtual ~Sublayer() = default;

  /// Adds its matrices and its scratch memory, for steps of `needs.rows`.
  virtual void declare(Needs& needs) const = 0;

  /// Makes the f32 `residual` this rank's term of the next one, which is the all-reduce of the terms. It calls nothing
  /// but ops. Without a cache, a state or LoRA it treats each row alone, and `residual` may then be any run of the
  /// step's rows. Returns what its last GEMM read, if it has just one such, for the quantiser.
  virtual Rows run(StepContext step, const Rows& residual) const = 0;
};

}  // namespace tailrace
