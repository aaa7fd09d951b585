#include "engine/nodes/node.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/sip_hash.h"
#include "base/text.h"
#include "cluster/cluster.h"
#include "cluster/host_communicator.h"
#include "cluster/rendezvous.h"
#include "cluster/watchdog.h"
#include "engine/nodes/step_message.h"
#include "engine/speculation/settings.h"

namespace tailrace {
namespace {

constexpr int kStepChannel = Cluster::kSetUpChannel + 1;
constexpr int kFirstHostChannel = kStepChannel + 1;
/// Node 0 runs two steps ahead at most, and a rank keeps its last two.
constexpr std::size_t kMostLiveSteps = 8;

void add_sample(MessageWriter& traits, const StoredTensor& tensor) {
  std::vector<std::byte> bytes(std::min<std::uint64_t>(tensor.bytes(), 256));
  tensor.source->read(tensor.offset, bytes);
  traits.list(bytes);
}

std::string digest(MessageWriter& traits) {
  const Message bytes = traits.finish();
  return concat(std::hex, sip_hash({}, {reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()})[0]);
}

/// Tells apart checkpoints of one shape, by their settings and the first bytes of some weights in every layer.
std::string fingerprint(const Model& model) {
  MessageWriter traits;
  const DecoderSpec& decoder = model.decoder;
  traits.field(decoder.shape);
  traits.field(decoder.final_norm.epsilon);
  traits.field(model.context_limit);
  for (const bool is_long : {false, true}) traits.list(decoder.rope.frequencies(is_long));
  traits.field(decoder.rope.amplitude);
  if (decoder.second_rope) traits.list(decoder.second_rope->frequencies());
  traits.field(decoder.logit_cap);
  for (const SublayerSpec* sublayer : decoder.sublayers()) {
    traits.list(sublayer->settings());
    add_sample(traits, sublayer->matrices().back()->slices.front().stored->weight);
  }
  if (model.vision) {
    for (const VisionBlockSpec& block : model.vision->tower.blocks)
      add_sample(traits, block.down.slices.front().stored->weight);
  }
  return digest(traits);
}

std::string describe_adapters(const DecoderSpec& decoder) {
  constexpr std::size_t kLongestList = 200;
  if (decoder.lora.adapters.empty()) return "unset";
  MessageWriter traits;
  for (const Lora& adapter : decoder.lora.adapters) {
    traits.list(adapter.name);
    for (const auto& [module, pair] : adapter.pairs) {
      traits.list(module);
      traits.field(pair.scale);
      traits.field(pair.lora_a->outputs);
      for (const auto& half : {pair.lora_a, pair.lora_b}) add_sample(traits, half->weight);
    }
  }
  return concat(join(decoder.lora.names()).substr(0, kLongestList), " (fingerprint ", digest(traits), ")");
}

std::string describe_drafts(const Model& model, const EngineOptions& options) {
  if (max_drafts(options) == 0) return "off";
  return concat(describe_speculation(model, options), ", with up to ", max_drafts(options), " drafts",
                model.drafter ? concat(", of which the drafter makes ", model.drafter->drafts) : "",
                options.lookup_overrules ? "" : ", never overruled");
}

/// The cache's share and the threads may differ, since the machines may.
Handshake handshake_of(const Model& model, const EngineOptions& options, bool is_cpu, int local_ranks) {
  const auto count = [](int value) { return value > 0 ? concat(value) : "unset"; };
  return {{"Tailrace's release", TAILRACE_VERSION},
          {"the model", concat(model.family, " (", model.format, ", ", model.decoder.layers.size(),
                               " layers, fingerprint ", fingerprint(model), ")")},
          {"adapters", describe_adapters(model.decoder)},
          {"dtype", std::string(name_of(model.decoder.compute_type))},
          {"device", is_cpu ? "cpu" : "cuda"},
          {"the count of a node's ranks", concat(local_ranks)},
          {"language_model_only", options.language_model_only ? "set" : "unset"},
          {"ep", concat(options.ep)},
          {"quant_policy", concat(options.quant_policy)},
          {"activations", options.activations},
          {"batch_invariant", options.batch_invariant ? "set" : "unset"},
          {"head_shortlist", options.head_shortlist ? "set" : "unset"},
          {"speculation", describe_drafts(model, options)},
          {"session_len", count(options.session_len)},
          {"max_batch_size", count(options.max_batch_size)},
          {"max_prefill_token_num", count(options.max_prefill_token_num)}};
}

Message encode_figures(std::span<const int> figures) {
  MessageWriter writer;
  writer.list(figures);
  return writer.finish();
}

/// No figure ever grows, and none that this node needs becomes zero.
void lower_to(std::span<int> figures, const Message& message) {
  std::vector<int> theirs;
  MessageReader reader(message);
  reader.list(theirs);
  reader.finish();
  if (theirs.size() != figures.size()) reject_message("a memory plan has the wrong size");
  for (std::size_t index = 0; index < figures.size(); ++index) {
    if (theirs[index] < std::min(figures[index], 1)) reject_message("a memory plan is empty");
    figures[index] = std::min(figures[index], theirs[index]);
  }
}

/// This process's part in starting the nodes. Its members are in the order of their making.
class Node {
 public:
  Node(const Model& model, const EngineOptions& options, LoadProgress progress)
      : options_(options),
        progress_(std::move(progress)),
        is_cpu_(chooses_cpu(options)),
        local_ranks_(is_cpu_ && options.devices.empty() ? 1 : options.tp / options.nodes.count),
        deadlines_(Deadlines::from_environment(is_cpu_)),
        cluster_(std::make_shared<Cluster>(
            options.nodes.rank,
            meet(options.nodes, handshake_of(model, options, is_cpu_, local_ranks_), deadlines_.join, while_waiting()),
            kFirstHostChannel + host_channels(local_ranks_), deadlines_.silence)) {}

  Cluster& cluster() const { return *cluster_; }
  const Deadlines& deadlines() const { return deadlines_; }

  WhileWaiting while_waiting() const {
    return [this] {
      if (progress_) progress_(0, 0);
    };
  }

  /// Ends a load as soon as another node has failed.
  LoadProgress progress() const {
    return [this](std::uint64_t bytes_read, std::uint64_t bytes_in_all) {
      cluster_->check();
      if (progress_) progress_(bytes_read, bytes_in_all);
    };
  }

  /// Only `send`, `send_masks` and `cluster` may outlive the node.
  Peers peers() const {
    const auto share = [this](const std::string& bytes) { return cluster_->broadcast(bytes, while_waiting()); };
    const auto send = [cluster = cluster_.get()](std::string_view message) {
      for (int node = 1; node < cluster->count(); ++node) cluster->send(node, kStepChannel, message);
    };
    return {.world = {cluster_->rank() * local_ranks_, cluster_->count() * local_ranks_, share},
            .take_smallest = [this](std::span<int> figures) { take_smallest(figures); },
            .send = [send](const StepInputs& step) { send(encode_step(step)); },
            .send_masks = [send](std::span<const std::uint32_t> masks) { send(encode_masks(masks)); },
            .cluster = cluster_};
  }

  ChosenDevices open_devices() const {
    EngineOptions own = options_;
    own.tp = options_.tp / cluster_->count();
    return choose_devices(own, peers().world, {},
                          [this] { return create_host_communicators(*cluster_, local_ranks_, kFirstHostChannel); });
  }

  void wait_for_all() const {
    cluster_->gather("", while_waiting());
    cluster_->broadcast("", while_waiting());
  }

  /// Runs `work`, and lets the other nodes know why if it throws.
  template <typename Work>
  void telling_of_failure(const Work& work) const {
    try {
      work();
    } catch (const Error& error) {
      cluster_->fail(error.what());
      throw;
    } catch (...) {
      cluster_->fail("It was interrupted. Start every node again.");
      throw;
    }
  }

 private:
  void take_smallest(std::span<int> figures) const {
    for (const Message& theirs : cluster_->gather(encode_figures(figures), while_waiting())) lower_to(figures, theirs);
    lower_to(figures, cluster_->broadcast(encode_figures(figures), while_waiting()));
  }

  const EngineOptions& options_;
  LoadProgress progress_;
  bool is_cpu_;
  int local_ranks_;
  Deadlines deadlines_;
  std::shared_ptr<Cluster> cluster_;
};

void run_steps(const Node& node, RankGroup& group, const MemoryPlan& plan, int loras) {
  std::vector<std::weak_ptr<const StepInputs>> live;
  const WhileWaiting while_waiting = [&group, report = node.while_waiting()] {
    group.files().check();
    report();
  };
  while (const std::optional<Message> message = node.cluster().next(0, kStepChannel, while_waiting)) {
    std::erase_if(live, [](const auto& earlier) { return earlier.expired(); });
    if (live.size() == kMostLiveSteps) reject_message("steps come faster than any can end");
    const auto step = std::make_shared<const StepInputs>(decode_step(*message, group.first().capacity(), plan, loras));
    live.push_back(step);
    group.files().check();
    group.send_to_workers(step);
    if (step->mask_words == 0) continue;
    const Message masks = node.cluster().receive(0, kStepChannel, while_waiting);
    group.send_to_workers(std::make_shared<const TokenMask>(decode_masks(masks, *step)));
  }
  // Node 0 has finished every step, but no longer watches this node finish them.
  Watchdog watchdog(node.deadlines().silence, [&](const std::string& reason) { group.abort(reason); });
  const Watchdog::Watch watch(&watchdog);
  group.stop();
}

/// Passes the cluster's fault to the ranks while it lives.
class FaultRelay {
 public:
  FaultRelay(Cluster& cluster, RankGroup& group) : cluster_(cluster) {
    cluster.on_fault([&group](const std::string& fault) { group.abort(fault); });
  }
  FaultRelay(const FaultRelay&) = delete;
  FaultRelay& operator=(const FaultRelay&) = delete;
  ~FaultRelay() { cluster_.on_fault(nullptr); }

 private:
  Cluster& cluster_;
};

}  // namespace

std::unique_ptr<Engine> lead_nodes(const Model& model, const EngineOptions& options, const LoadProgress& progress) {
  const Node node(model, options, progress);
  std::unique_ptr<Engine> engine;
  node.telling_of_failure([&] {
    engine = std::make_unique<Engine>(model, node.open_devices(), options, node.progress(), node.peers());
    node.wait_for_all();
  });
  return engine;
}

void follow_node(const std::filesystem::path& folder, const EngineOptions& options, const LoadProgress& progress,
                 const Announce& announce) {
  const CallerContext kept;
  validate(options);
  const FileWatch::Scope files;
  const Model model = open_model(folder, model_options(options));
  const Node node(model, options, progress);
  // These outlive a failure, so that the ranks are told of it before anything waits for them.
  std::optional<RankGroup> group;
  std::optional<FaultRelay> relay;
  node.telling_of_failure([&] {
    ChosenDevices chosen = node.open_devices();
    const std::vector<std::string> notices = chosen.notices;
    const std::vector<std::string> warnings = chosen.warnings;
    relay.emplace(node.cluster(), group.emplace(model, std::move(chosen)));
    const MemoryPlan plan = group->plan(options, node.peers());
    group->load(plan, node.progress(), [&](const std::string& fault) { node.cluster().fail(fault); });
    node.cluster().allow_messages_of(longest_step_message(group->first().capacity()));
    node.wait_for_all();
    announce(notices, warnings);
    run_steps(node, *group, plan, static_cast<int>(options.adapters.size()));
  });
}

}  // namespace tailrace
