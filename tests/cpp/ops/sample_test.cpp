#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "ops/rig.h"
#include "ops/sampling_rules.h"
#include "ops/stored.h"

// The CPU's paths share most of one sampler, so every path is held to the rules themselves, seed for seed.
namespace tailrace::ops {
namespace {

constexpr std::int32_t kUntouched = -7;

struct Sampled {
  TokenLogprob chosen;
  std::vector<TokenLogprob> top;
};

/// Returns its row. The bits past the vocabulary are set, and must not count.
std::int32_t add_mask(std::vector<std::uint32_t>& masks, const std::vector<bool>& allowed) {
  const std::size_t first = masks.size();
  const std::size_t words = ceil_div(allowed.size(), std::size_t{32});
  masks.resize(first + words, ~0U);
  for (std::size_t token = 0; token < allowed.size(); ++token) {
    if (!allowed[token]) masks[first + token / 32] &= ~(1U << (token % 32));
  }
  return static_cast<std::int32_t>(first / words);
}

/// Samples all cases in one call, and checks that the logits stay as they were.
std::vector<Sampled> sample(Rig& rig, const std::vector<SampleCase>& cases) {
  const auto count = static_cast<int>(cases.size());
  Table table(0, static_cast<int>(cases[0].logits.size()));
  std::vector<SampleRow> rows;
  std::vector<LogitBias> biases;
  std::vector<std::uint32_t> masks;
  int tops = 0;
  int pages = 0;
  for (const SampleCase& sample : cases) {
    table.values.insert(table.values.end(), sample.logits.begin(), sample.logits.end());
    SampleRow& row = rows.emplace_back(sample.row);
    row.sequence = count - ++table.rows;
    row.later_rows = row.sequence % 3;
    row.first_bias = static_cast<std::int32_t>(biases.size());
    row.bias_count = static_cast<std::int32_t>(sample.biases.size());
    biases.insert(biases.end(), sample.biases.begin(), sample.biases.end());
    if (!sample.allowed.empty()) row.mask = add_mask(masks, sample.allowed);
    row.first_top = tops;
    tops += row.top_count;
    pages += ceil_div(static_cast<int>(sample.history.size()) + row.later_rows, kPageTokens);
  }

  // Later rows, and entries beyond a sequence's length, hold other tokens, which must not count.
  Random random(count);
  std::vector<std::int32_t> tokens(std::size_t{kPageTokens} * pages);
  for (std::int32_t& token : tokens) token = random.below(table.width);
  const std::vector<std::int32_t> order = random.permutation(pages);
  auto next_page = order.begin();
  HostBatch host;
  host.page_columns = 3;
  for (auto sample = cases.rbegin(); sample != cases.rend(); ++sample) {
    const auto length = static_cast<int>(sample->history.size() + host.sequences.size() % 3);
    std::vector<std::int32_t> own;
    for (int i = 0; i < length; ++i) {
      // The other columns are the KV cache's, whose pages have no history.
      if (i % kPageTokens == 0) own.insert(own.end(), {*next_page++, random.below(pages), random.below(pages)});
      if (i < std::ssize(sample->history)) tokens[next_page[-1] * kPageTokens + i % kPageTokens] = sample->history[i];
    }
    host.add(1, length, own);
  }

  Needs needs = small_needs(count, DType::f16);
  needs.sequences = needs.sample_rows = count;
  needs.vocabulary = table.width;
  rig.device().reserve(needs);
  const Tensor page_tokens = rig.input(tokens);
  const Tensor logits = rig.input(table, DType::f32);
  const Tensor device_rows = rig.input(rows);
  const Tensor device_biases = rig.input(biases);
  const Tensor device_masks = rig.input(masks);
  const Tensor chosen = rig.output(std::vector<TokenLogprob>(count, {kUntouched, NAN}));
  const Tensor top = rig.output(std::vector<TokenLogprob>(tops, {kUntouched, NAN}));
  DeviceBatch uploaded = rig.upload(host);
  uploaded.batch.page_tokens = page_tokens.as<std::int32_t>();
  rig.device().sample(logits.rows, uploaded.batch,
                      {device_rows.as<SampleRow>(), device_biases.as<LogitBias>(), chosen.as<TokenLogprob>(),
                       top.as<TokenLogprob>(), device_masks.as<std::uint32_t>()});

  const std::vector<TokenLogprob> all_top = rig.read_as<TokenLogprob>(top);
  std::vector<Sampled> results;
  for (const TokenLogprob& choice : rig.read_as<TokenLogprob>(chosen)) {
    const SampleRow& row = rows[results.size()];
    results.push_back({choice, {all_top.begin() + row.first_top, all_top.begin() + row.first_top + row.top_count}});
  }
  EXPECT_EQ(std::memcmp(rig.read_as<std::byte>(logits).data(), table.values.data(), logits.bytes), 0)
      << "the logits changed";
  return results;
}

/// Empty if `got` follows the rules.
std::string fault_of(const SampleCase& sample, const Sampled& got) {
  const std::vector<std::int32_t> acceptable = acceptable_tokens(sample);
  if (std::count(acceptable.begin(), acceptable.end(), got.chosen.token) == 0) {
    return concat("got token ", got.chosen.token, ", wanted ", acceptable[0]);
  }
  if (got.chosen.token < 0) return "";
  const std::vector<double> logprobs = defined_logprobs(sample.logits);
  const auto is_wrong = [&](const TokenLogprob& entry) {
    return !(std::fabs(entry.logprob - logprobs[entry.token]) <= 1e-4 + 1e-6 * std::fabs(logprobs[entry.token]));
  };
  if (is_wrong(got.chosen)) return concat("got logprob ", got.chosen.logprob, ", wanted ", logprobs[got.chosen.token]);
  std::vector<float> of_tokens = sample.logits;
  if (sample.row.token_count > 0) of_tokens.resize(sample.row.token_count);
  const std::vector<std::int32_t> likeliest = likeliest_tokens(of_tokens, sample.row.top_count);
  for (std::size_t rank = 0; rank < likeliest.size(); ++rank) {
    const TokenLogprob& entry = got.top[rank];
    if (entry.token != likeliest[rank] || is_wrong(entry)) {
      return concat("top logprob ", rank, " is token ", entry.token, " at ", entry.logprob, ", wanted ",
                    likeliest[rank], " at ", logprobs[likeliest[rank]]);
    }
  }
  return "";
}

std::string describe(const SampleCase& sample) {
  const SampleRow& row = sample.row;
  return concat("temperature ", row.temperature, ", top_k ", row.top_k, ", top_p ", row.top_p, ", min_p ", row.min_p,
                ", penalties ", row.repetition_penalty, '/', row.presence_penalty, '/', row.frequency_penalty,
                ", length ", sample.history.size(), ", prompt ", row.prompt_length, ", biases ", sample.biases.size(),
                ", mask ", !sample.allowed.empty(), ", forced ", row.forced_token, ", top_count ", row.top_count,
                ", token_count ", row.token_count);
}

void check_sample(Rig& rig, const std::vector<SampleCase>& cases) {
  const std::vector<Sampled> got = sample(rig, cases);
  const std::vector<Sampled> again = sample(rig, cases);
  std::vector<std::string> faults(cases.size());
  test_threads().for_each(static_cast<int>(cases.size()), [&](int row, int /*thread*/) {
    const TokenLogprob& first = got[row].chosen;
    const TokenLogprob& second = again[row].chosen;
    const bool repeats = first.token == second.token && (first.token < 0 || first.logprob == second.logprob);
    faults[row] = repeats ? fault_of(cases[row], got[row]) : "differs when run again";
  });
  int bad = 0;
  std::string shown;
  for (std::size_t row = 0; row < cases.size(); ++row) {
    if (!faults[row].empty() && ++bad <= 6) {
      shown += concat("\n  row ", row, ": ", faults[row], " (", describe(cases[row]), ')');
    }
  }
  EXPECT_EQ(bad, 0) << "rows of " << cases.size() << " are wrong, with a vocabulary of " << cases[0].logits.size()
                    << shown;
}

/// Each rule is on in about half of the cases. A few favourite tokens lead the logits and fill the history and the
/// biases, so that the rules decide the outcome in any vocabulary.
SampleCase random_case(Random& random, int vocabulary) {
  // Multiples of a half tie often, and stay exact under the penalties that go with them.
  const bool tied = random.below(2) == 0;
  const auto number = [&](float low, float high) {
    const float value = random.uniform(low, high);
    return tied ? std::round(2 * value) / 2 : value;
  };
  std::vector<std::int32_t> favourites{0, vocabulary - 1};
  while (favourites.size() < 12) favourites.push_back(random.below(vocabulary));
  std::sort(favourites.begin(), favourites.end());
  favourites.erase(std::unique(favourites.begin(), favourites.end()), favourites.end());

  SampleCase sample;
  const float top = random.pick({-3.0F, 1.0F, 20.0F});
  const float gap = random.pick({0.0F, 3.0F, 10.0F});
  for (int token = 0; token < vocabulary; ++token) sample.logits.push_back(number(top - gap - 8, top - gap));
  for (const std::int32_t token : favourites) sample.logits[token] = number(top - 2, top + 1);
  sample.history.resize(random.pick({1, 3, 10, 64, 65, 700}));
  for (std::int32_t& token : sample.history) {
    token = random.below(static_cast<int>(sample.history.size())) < 8
                ? favourites[random.below(static_cast<int>(favourites.size()))]
                : random.below(vocabulary);
  }
  if (random.below(2) == 0) {
    for (const std::int32_t token : favourites) {
      if (random.below(3) == 0) sample.biases.push_back({token, random.below(3) == 0 ? -INFINITY : number(-3, 3)});
    }
    std::reverse(sample.biases.begin(), sample.biases.end());
  }
  sample.row = {.prompt_length = 1 + random.below(static_cast<int>(sample.history.size())),
                .forced_token = random.below(16) == 0 ? random.below(vocabulary) : -1,
                .seed = random.bits(),
                .draw = random.below(1000),
                .top_k = random.pick({0, 0, 0, 0, 1, 2, 5, 40, 3000, vocabulary, vocabulary + 1}),
                .temperature = random.pick({0.0F, 0.1F, 0.7F, 1.0F, 1.0F, 2.0F}),
                .top_p = random.pick({1.0F, 1.0F, 1.0F, 0.0F, 0.3F, 0.8F, 0.95F}),
                .min_p = random.pick({0.0F, 0.0F, 0.0F, 0.0F, 0.02F, 0.3F, 1.0F}),
                .repetition_penalty = random.pick({1.0F, 1.0F, 0.5F, tied ? 2.0F : 1.3F}),
                .presence_penalty = random.pick({0.0F, number(-1, 2)}),
                .frequency_penalty = random.pick({0.0F, number(-0.3F, 1)}),
                .top_count = std::min(vocabulary, random.pick({0, 0, 0, 1, 5, 20, 333, kMaxTopLogprobs}))};
  // The last id is a favourite, so padding often holds the best logit.
  if (random.below(3) == 0) {
    sample.row.token_count = 1 + random.below(vocabulary);
    sample.row.top_count = std::min(sample.row.top_count, sample.row.token_count);
  }
  return sample;
}

TAILRACE_OP_SUITE(Sample);

TEST_P(Sample, FollowsEveryRule) {
  for (const auto& [vocabulary, rows] : {std::pair{7, 1000}, {1000, 1000}, {4099, 100}, {92553, 64}, {151552, 1}}) {
    Random random(vocabulary);
    std::vector<SampleCase> cases(rows);
    for (SampleCase& sample : cases) sample = random_case(random, vocabulary);
    check_sample(rig(), cases);
  }
}

// A GPU then has many blocks share each row.
TEST_P(Sample, FollowsThemForAFewLongRows) {
  Random random(1);
  for (int turn = 0; turn < 16; ++turn) {
    std::vector<SampleCase> cases(3);
    for (SampleCase& sample : cases) sample = random_case(random, 40000 + turn);
    check_sample(rig(), cases);
  }
}

TEST_P(Sample, KeepsToTheMask) {
  for (const auto& [vocabulary, rows] : {std::pair{7, 300}, {64, 300}, {1001, 300}, {92553, 24}}) {
    Random random(vocabulary);
    std::vector<SampleCase> cases(rows);
    for (SampleCase& sample : cases) {
      sample = random_case(random, vocabulary);
      // No mask, or one that allows this many tokens in a thousand. The sparsest leave fewer than top-k, or none.
      const int share = random.pick({-1, 0, 2, 100, 500, 990, 1000});
      if (share < 0) continue;
      for (int token = 0; token < vocabulary; ++token) sample.allowed.push_back(random.below(1000) < share);
      if (random.below(3) == 0) sample.allowed[random.pick({0, vocabulary / 2, vocabulary - 1})] = true;
    }
    check_sample(rig(), cases);
  }
}

TEST_P(Sample, FailsOnlyTheRowsAtFault) {
  for (const int vocabulary : {7, 1000, 20001}) {
    Random random(vocabulary);
    std::vector<SampleCase> cases;
    for (const float fault : {NAN, -NAN, INFINITY, -INFINITY}) {
      for (const int token : {0, vocabulary / 2, vocabulary - 1}) {
        cases.emplace_back(random_case(random, vocabulary)).logits[token] = fault;
        cases.push_back(random_case(random, vocabulary));
      }
    }
    cases.emplace_back(random_case(random, vocabulary)).logits.assign(vocabulary, NAN);
    for (int variant = 0; variant < 12; ++variant) {
      SampleCase& sample = cases.emplace_back(random_case(random, vocabulary));
      sample.row.forced_token = variant == 0 ? 3 : -1;
      sample.biases.clear();
      // The odd variants spare one token.
      for (int token = variant % 2; token < vocabulary; ++token) sample.biases.push_back({token, -INFINITY});
    }
    check_sample(rig(), cases);
  }
}

TEST_P(Sample, SurvivesExtremes) {
  constexpr int kVocabulary = 5000;
  Random random(1);
  std::vector<SampleCase> cases;
  for (const float temperature : {0.0F, 1e-6F, 1.0F, 100.0F}) {
    for (const float amplitude : {0.0F, 1e-3F, 6e4F}) {
      for (const int top_k : {0, 50}) {
        const SampleRow row{
            .seed = random.bits(), .top_k = top_k, .temperature = temperature, .top_p = 0.9F, .top_count = 100};
        cases.push_back({row, random.table(1, kVocabulary, amplitude).values, {0}, {}});
      }
    }
  }
  // One token thousands of times over, which no small counter holds.
  const SampleRow row{.frequency_penalty = 0.001F};
  std::vector<float> logits(kVocabulary);
  logits[9] = 4.5F;
  for (const std::size_t length : {4400, 4600}) cases.push_back({row, logits, std::vector(length, 9), {}});
  check_sample(rig(), cases);
}

TEST_P(Sample, DrawsFromTheExactDistribution) {
  constexpr int kRows = 1000;
  constexpr int kCalls = 20;
  const std::vector<float> logits{1, -1, 2, 0.5F, -4, 2, 0, 1.5F, -0.5F, -2};
  for (const SampleRow& rules : {SampleRow{.temperature = 1}, SampleRow{.top_k = 8, .temperature = 1.5F, .top_p = 0.9F},
                                 SampleRow{.temperature = 0.6F, .min_p = 0.05F}}) {
    std::vector<SampleCase> cases(kRows, {rules, logits, {0}, {}});
    std::vector<int> counts(logits.size());
    for (int call = 0; call < kCalls; ++call) {
      // Neighbouring seeds and neighbouring draws must both be independent.
      for (int row = 0; row < kRows; ++row) {
        cases[row].row.seed = row / 10;
        cases[row].row.draw = call * 10 + row % 10;
      }
      for (const Sampled& got : sample(rig(), cases)) ++counts.at(got.chosen.token);
    }
    const std::vector<double> shares = defined_distribution(cases[0]);
    for (std::size_t token = 0; token < shares.size(); ++token) {
      const double mean = shares[token] * kRows * kCalls;
      EXPECT_NEAR(counts[token], mean, 4 * std::sqrt(mean * (1 - shares[token])))
          << "token " << token << ", " << describe(cases[0]);
    }
  }
}

}  // namespace
}  // namespace tailrace::ops
