#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

// Later releases add fields at the end of these structs, with defaults that change nothing. Set fields by name.
namespace tailrace {

struct LoadOptions {
  /// "cuda", "cpu" or "auto", which obeys TAILRACE_DEVICE and otherwise takes a GPU if one is usable.
  std::string device = "auto";
  /// The tensor parallel size: the most GPUs to shard the model across, from the first on.
  int tp = 1;
  /// If not empty, each rank's GPU, in place of the first `tp`. Ranks may share a GPU; on the CPU all share it.
  std::vector<int> devices{};
  /// Threads on the CPU. 0: the physical cores that the process may use.
  int num_threads = 0;
  /// "float16", "bfloat16" or "auto", the checkpoint's own.
  std::string dtype = "auto";
  /// The most tokens in a prompt and its answer. 0: the smaller of the model's limit and what the cache holds.
  int session_len = 0;
  /// The most requests that run at once; the rest wait. 0: chosen for the device.
  int max_batch_size = 0;
  /// The most prompt tokens in one step. Longer prompts take several steps.
  int max_prefill_token_num = 8192;
  /// The KV cache's size. Under 1, its share of the memory left after loading; from 1 up, a count of 64-token pages.
  double cache_max_entry_count = 0.8;
  bool enable_prefix_caching = true;
  /// 8 or 4: the KV cache keeps that many bits a value. 0: it keeps 16.
  int quant_policy = 0;
  /// "fp8": a GPU that has FP8 rounds the inputs of large GEMMs to it. "16bit": they keep the model's type.
  /// "auto": it rounds them only where the checkpoint declares FP8 activations.
  std::string activations = "auto";
  /// On a GPU too, a request's logits do not depend on other requests, chunking, the prefix cache or preemption.
  bool batch_invariant = false;
  /// From a name to the folder of a LoRA adapter that PEFT saved.
  std::map<std::string, std::string> adapters{};
  /// Whether a 4-bit copy of a quantised model's head picks the logits that are worth computing.
  bool head_shortlist = true;
  /// One more than the tokenizer's largest id. Many heads are padded beyond that, and those ids are never drawn.
  /// 0: every row of the head has a token.
  int tokenizer_size = 0;
  /// Where drafts come from: "lookup", "none", "qwen3_5_mtp", "deepseek_mtp", or with a drafter "eagle", "eagle3",
  /// "dflash" or "dspark". Empty is the checkpoint's MTP head if it has one, and otherwise "lookup".
  std::string speculative_method{};
  /// The drafter's folder.
  std::string speculative_model{};
  /// The most drafts that a step verifies for one sequence, up to 15. 0: chosen.
  int num_speculative_tokens = 0;
  /// One more than that, for a block drafter. 0: the size that it was trained for.
  int dflash_block_size = 0;
  /// Gigabytes of host memory for a second tier of the prefix cache, which all ranks share. 0: there is none.
  double host_cache_gb = 0;
  /// Above 1 it must equal `tp`, and each rank then holds some whole experts instead of a part of every one.
  int ep = 1;
};

struct GenerationOptions {
  /// -1: the rest of the context. A limit that does not fit is cut to what remains.
  int max_new_tokens = 512;
  /// Until this many are out, the stop tokens are banned.
  int min_new_tokens = 0;
  /// 0 is greedy.
  double temperature = 0;
  /// 0 is off.
  int top_k = 0;
  double top_p = 1;
  double min_p = 0;
  double repetition_penalty = 1;
  double presence_penalty = 0;
  double frequency_penalty = 0;
  std::uint64_t seed = 0;
  /// Nothing else stops a request early, so list the model's end-of-text token here.
  std::vector<std::int32_t> stop_token_ids{};
  std::vector<std::int32_t> bad_token_ids{};
  /// Added to the logits of these token ids.
  std::map<std::int32_t, double> logit_bias{};
  /// One of `LoadOptions::adapters`, or empty for the model alone.
  std::string adapter_name{};
  /// If not empty, no other token is drawn.
  std::vector<std::int32_t> allowed_token_ids{};
};

}  // namespace tailrace
