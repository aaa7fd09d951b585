#include "engine/speculation/settings.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "base/error.h"
#include "base/text.h"
#include "device/speculation.h"

namespace tailrace {
namespace {

constexpr std::array<std::string_view, 4> kLearnedMethods = {"eagle", "eagle3", "dflash", "dspark"};

bool is_learned(const std::string& method) { return std::ranges::count(kLearnedMethods, method) > 0; }

bool is_switched_off() {
  const char* found = std::getenv("TAILRACE_SPECULATION");
  const std::string_view value = found == nullptr ? "" : found;
  if (value == "off" || value == "on" || value.empty()) return value == "off";
  throw InvalidArgumentError(concat("TAILRACE_SPECULATION is '", value, "'. Set it to off or on, or unset it."));
}

void check_method(const std::string& method, const std::string& model) {
  if (is_learned(method)) {
    if (!model.empty()) return;
    throw InvalidArgumentError(
        concat("The speculative method '", method, "' needs a draft model. Give its folder, or use 'lookup'."));
  }
  if (is_mtp_method(method) && !model.empty()) {
    throw InvalidArgumentError(
        concat("The speculative method '", method, "' uses the model's own MTP head. Leave the draft model out."));
  }
  if (!method.empty() && method != "lookup" && method != "none" && !is_mtp_method(method)) {
    throw InvalidArgumentError(
        concat("The speculative method is '", method, "'. ",
               method.ends_with("mtp") ? "That is the MTP head of a family of models that Tailrace does not run. " : "",
               "Set it to lookup, none, ", join(kMtpMethods), ", or one of ", join(kLearnedMethods), "."));
  }
  if (model.empty()) return;
  throw InvalidArgumentError(concat("A draft model is given, but the speculative method is ",
                                    method.empty() ? "unset" : concat("'", method, "'"), ". Set it to one of ",
                                    join(kLearnedMethods), ", or leave the draft model out."));
}

}  // namespace

void check_speculation(const EngineOptions& options) {
  const std::string& method = options.speculative_method;
  is_switched_off();
  check_method(method, options.speculative_model);
  if (const int count = options.num_speculative_tokens; count < 0 || count > kMaxDrafts) {
    throw InvalidArgumentError(
        concat("num_speculative_tokens is ", count, ". Set it between 1 and ", kMaxDrafts, ", or leave it unset."));
  }
  if (options.num_speculative_tokens > 0 && method == "none") {
    throw InvalidArgumentError("num_speculative_tokens is set, but the speculative method is 'none'. Leave one unset.");
  }
  const int block = options.dflash_block_size;
  if (block == 0) return;
  if (method != "dflash" && method != "dspark") {
    throw InvalidArgumentError("dflash_block_size needs the speculative method 'dflash' or 'dspark'. Leave it unset.");
  }
  if (block < 2 || block > kMaxDrafts + 1) {
    throw InvalidArgumentError(
        concat("dflash_block_size is ", block, ". Set it between 2 and ", kMaxDrafts + 1, ", or leave it unset."));
  }
}

int max_drafts(const EngineOptions& options) {
  if (options.speculative_method == "none" || is_switched_off()) return 0;
  if (options.dflash_block_size > 0) return options.dflash_block_size - 1;
  return options.num_speculative_tokens > 0 ? options.num_speculative_tokens : kMaxDrafts;
}

DrafterOptions drafter_options(const EngineOptions& options) {
  const std::string& method = options.speculative_method;
  if (method == "lookup" || method == "none" || is_switched_off()) return {};
  return {.method = method,
          .folder = options.speculative_model,
          .drafts = options.num_speculative_tokens,
          .block_size = options.dflash_block_size,
          .rounds = options.round_drafter,
          .prefers_mtp = true};
}

std::string describe_speculation(const Model& model, const EngineOptions& options) {
  if (max_drafts(options) == 0) return "";
  return model.drafter ? concat(model.drafter->name, " and look-up") : "look-up";
}

std::string speculation_notice(const EngineOptions& options) {
  const std::string& method = options.speculative_method;
  if (method.empty() || method == "none" || !is_switched_off()) return "";
  return concat("TAILRACE_SPECULATION is off, so the speculative method '", method, "' goes unused.");
}

}  // namespace tailrace
