#include "engine/options.h"

#include <cmath>
#include <limits>
#include <string_view>

#include "base/error.h"
#include "engine/speculation/settings.h"
#include "models/model.h"

namespace tailrace {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxBatchSize = 4096;
constexpr int kMaxRanks = 64;
constexpr int kMaxTiles = 4096;

void check_count(std::string_view name, int value, int most) {
  if (value >= 0 && value <= most) return;
  throw InvalidArgumentError(concat(name, " is ", value, ". Set it between 1 and ", most, ", or leave it unset."));
}

void check_ranks(const EngineOptions& options) {
  if (options.tp < 1 || options.tp > kMaxRanks) {
    throw InvalidArgumentError(concat("tp is ", options.tp, ". Set it between 1 and ", kMaxRanks, "."));
  }
  if (options.ep != 1 && options.ep != options.tp) {
    throw InvalidArgumentError(
        concat("ep is ", options.ep, " and tp is ", options.tp,
               ", but the same ranks hold the experts and the rest. Make them equal, or set ep to 1."));
  }
  if (const int most = options.tp > 1 ? options.tp : kMaxRanks; std::ssize(options.devices) > most) {
    throw InvalidArgumentError(concat("devices lists ", options.devices.size(), " ranks, but ",
                                      options.tp > 1 ? "tp is " : "the limit is ", most, ". List at most that many."));
  }
  for (const int gpu : options.devices) {
    if (gpu < 0) throw InvalidArgumentError(concat("devices holds ", gpu, ". GPUs are numbered from 0."));
  }
}

void check_numerics(const EngineOptions& options) {
  if (options.quant_policy != 0 && options.quant_policy != 4 && options.quant_policy != 8) {
    throw InvalidArgumentError(concat("quant_policy is ", options.quant_policy, ". Set it to 8 or 4, or leave it 0."));
  }
  if (options.activations != "auto" && options.activations != "fp8" && options.activations != "16bit") {
    throw InvalidArgumentError(
        concat("activations is '", options.activations, "'. Set it to 'auto', 'fp8' or '16bit'."));
  }
  if (options.activations == "fp8" && options.batch_invariant) {
    throw InvalidArgumentError(
        "activations='fp8' rounds only large batches, so it cannot go with batch_invariant. Leave one of them unset.");
  }
}

void check_nodes(const EngineOptions& options) {
  validate(options.nodes);
  const int nodes = options.nodes.count;
  if (nodes == 1) return;
  if (options.tp % nodes != 0) {
    throw InvalidArgumentError(concat("tp is ", options.tp, ", but it counts the ranks of all ", nodes,
                                      " nodes. Set it to a multiple of nnodes."));
  }
  if (!options.devices.empty() && std::ssize(options.devices) != options.tp / nodes) {
    throw InvalidArgumentError(concat("devices lists ", options.devices.size(), " ranks, but with tp=", options.tp,
                                      " and nnodes=", nodes, " each node has ", options.tp / nodes,
                                      ". List this node's GPUs alone."));
  }
}

void check_host_cache(const EngineOptions& options) {
  constexpr int kMostGigabytes = 1'000'000;
  const double size = options.host_cache_gb;
  if (size == 0) return;
  if (!(size > 0 && size <= kMostGigabytes)) {
    throw InvalidArgumentError(concat("host_cache_gb is ", size, ". Set it between 0 and ", kMostGigabytes, "."));
  }
  if (!options.enable_prefix_caching) {
    throw InvalidArgumentError(
        "host_cache_gb sizes a tier of the prefix cache, but enable_prefix_caching is off. Leave one of them unset.");
  }
  if (options.nodes.count > 1) {
    throw InvalidArgumentError(
        concat("host_cache_gb works on one node, but nnodes is ", options.nodes.count, ". Leave host_cache_gb unset."));
  }
}

}  // namespace

ModelOptions model_options(const EngineOptions& options) {
  return {.dtype = options.dtype,
          .model_format = options.model_format,
          .config_overrides = options.config_overrides,
          .rope_scaling_factor = options.rope_scaling_factor,
          .language_model_only = options.language_model_only,
          .numerics = {.cache_bits = options.quant_policy == 0 ? 16 : options.quant_policy,
                       .fp8_activations = options.activations == "fp8",
                       .declared_fp8_activations = options.activations == "auto" && !options.batch_invariant,
                       .batch_invariant = options.batch_invariant,
                       .head_shortlist = options.head_shortlist},
          .adapters = options.adapters,
          .drafter = drafter_options(options),
          .session_len = options.session_len,
          .whole_experts = options.ep > 1,
          .logs_routes = options.enable_return_routed_experts};
}

void validate(const EngineOptions& options) {
  check_count("num_threads", options.num_threads, kMaxThreads);
  check_count("session_len", options.session_len, kMaxSessionLength);
  check_count("max_batch_size", options.max_batch_size, kMaxBatchSize);
  check_count("max_tile_batch", options.max_tile_batch, kMaxTiles);
  check_count("tile_cache_size", options.tile_cache_size, kMaxTiles);
  check_count("tokenizer_size", options.tokenizer_size, std::numeric_limits<int>::max());
  check_ranks(options);
  check_numerics(options);
  check_host_cache(options);
  check_nodes(options);
  check_speculation(options);
  if (options.max_prefill_token_num < 1) {
    throw InvalidArgumentError(
        concat("max_prefill_token_num is ", options.max_prefill_token_num, ". Set it to 1 or more."));
  }
  const double cache = options.cache_max_entry_count;
  if (!std::isfinite(cache) || cache <= 0 || (cache > 1 && cache != std::floor(cache))) {
    throw InvalidArgumentError(concat("cache_max_entry_count is ", cache,
                                      ". Set it to a share of free memory between 0 and 1, or to a whole number of "
                                      "64-token pages."));
  }
}

}  // namespace tailrace
