#pragma once

#include <cstdint>
#include <vector>

#include "device/sampling.h"

// The rules of device/sampling.h, stated again in double precision and with a full sort.
namespace tailrace::ops {

/// All that decides one row's token.
struct SampleCase {
  SampleRow row;
  std::vector<float> logits;
  std::vector<std::int32_t> history;
  std::vector<LogitBias> biases;
  /// Empty, or whether the mask allows each token.
  std::vector<bool> allowed = {};
};

/// Each token's probability of being chosen.
std::vector<double> defined_distribution(const SampleCase& sample);

/// The token or failure that the rules give, first, and then any that f32 rounding could give instead.
std::vector<std::int32_t> acceptable_tokens(const SampleCase& sample);

/// The model's own log-probability of each token.
std::vector<double> defined_logprobs(const std::vector<float>& logits);

/// The `count` likeliest tokens, best first and of equals the lowest id.
std::vector<std::int32_t> likeliest_tokens(const std::vector<float>& logits, int count);

}  // namespace tailrace::ops
