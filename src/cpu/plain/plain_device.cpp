#include "cpu/plain/plain_device.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>
#include <vector>

#include "cpu/gating.h"
#include "cpu/host_device.h"
#include "cpu/kv_cache.h"
#include "cpu/memory.h"
#include "cpu/plain/wide_pages.h"
#include "cpu/rope.h"
#include "cpu/weights.h"

namespace tailrace::cpu {
namespace {

float dot(const float* left, const float* right, int count) {
  // Several sums round less than one, and leave the compiler free to use vectors.
  constexpr int kSums = 16;
  std::array<float, kSums> sums{};
  int i = 0;
  for (; i + kSums <= count; i += kSums) {
    for (int j = 0; j < kSums; ++j) sums[j] += left[i + j] * right[i + j];
  }
  for (; i < count; ++i) sums[0] += left[i] * right[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

LogitSummary summarize_logits(const float* logits, int count) {
  if (!std::all_of(logits, logits + count, [](float logit) { return std::isfinite(logit); })) {
    return {kNonFiniteLogits, 0};
  }
  const float* best = std::max_element(logits, logits + count);
  double mass = 0;
  for (int token = 0; token < count; ++token) mass += std::exp(logits[token] - *best);
  return {static_cast<std::int32_t>(best - logits), static_cast<float>(mass)};
}

float activate(Activation activation, double x) {
  switch (activation) {
    case Activation::gelu:
      return static_cast<float>(x / 2 * std::erfc(-x / std::numbers::sqrt2));
    case Activation::gelu_tanh:
      return static_cast<float>(x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))));
    case Activation::quick_gelu:
      return static_cast<float>(x / (1 + std::exp(-1.702 * x)));
    case Activation::none:
      break;
  }
  return static_cast<float>(x);
}

/// One KV head's entries for one sequence in one layer. Each token's key is followed by its value.
struct CachedHead {
  const PagePool& cache;
  const Batch& batch;
  const BatchSequence& sequence;
  PagedLayer layer;
  int kv_head;
  /// The token that counts as the first.
  int start = 0;

  float* key(int index) const {
    const int token = start + index;
    auto* page = reinterpret_cast<float*>(cache.head(page_of(batch, sequence, layer, token), layer.layer, kv_head));
    return page + std::ptrdiff_t{2} * (token % kPageTokens) * cache.shape().head_dim;
  }
  float* value(int index) const { return key(index) + cache.shape().head_dim; }

  /// A quantised cache is only imitated: it holds the rounded numbers as floats.
  void store(float* head, float* place) const {
    const AttentionShape& shape = cache.shape();
    const float scale = shape.numerics.cache_bits < 16 ? round_to_levels(shape, head) : 1;
    std::transform(head, head + shape.head_dim, place, [=](float level) { return level * scale; });
  }
};

/// One head of one span's rows.
struct SpanHead {
  Rows qkv;
  std::ptrdiff_t first_column;

  const float* query(int token) const { return row_of(qkv, token) + first_column; }
  const float* key(int token) const { return query(token) + qkv.width / 3; }
  const float* value(int token) const { return key(token) + qkv.width / 3; }
};

template <typename Head>
void attend_head(const float* query, const Head& head, int size, int tokens, float* output, float scale = 0,
                 float sink = -INFINITY) {
  if (scale == 0) scale = 1 / std::sqrt(static_cast<float>(size));
  std::vector<float> scores(tokens);
  for (int token = 0; token < tokens; ++token) scores[token] = dot(query, head.key(token), size) * scale;
  const float largest = *std::max_element(scores.begin(), scores.end());
  std::vector<double> sums(size);
  double mass = std::exp(static_cast<double>(sink) - largest);
  for (int token = 0; token < tokens; ++token) {
    const double weight = std::exp(scores[token] - largest);
    const float* value = head.value(token);
    for (int i = 0; i < size; ++i) sums[i] += weight * value[i];
    mass += weight;
  }
  for (int i = 0; i < size; ++i) output[i] = static_cast<float>(sums[i] / mass);
}

class PlainDevice final : public HostDevice {
 public:
  explicit PlainDevice(int threads) : HostDevice("plain", threads, summarize_logits) {}

  std::unique_ptr<WeightLoader> create_loader() override {
    return cpu::create_loader(
        [](const MatrixSource& source, DType /*compute_type*/) { return std::make_shared<MappedMatrix>(source); },
        pool());
  }

  WideOps& wide_ops() override { return wide_ops_; }

  void linear(const Rows& input, const Matrix& matrix, const Rows& output, const LinearOptions& options) override {
    if (input.count == 0) return;
    Rows source = input;
    std::vector<float> normed;
    if (options.norm != nullptr) {
      normed.resize(input.bytes() / sizeof(float));
      source.data = normed.data();
      normalize(input, *options.norm, source);
    }
    const auto& mapped = static_cast<const MappedMatrix&>(matrix);
    const auto dot_products = [&](int stacked_output, const Rows& addend) {
      std::vector<float> weights(source.width);
      mapped.read_weights(stacked_output, weights.data());
      std::vector<float> sums(source.count, mapped.biases()[stacked_output]);
      for (int row = 0; row < source.count; ++row) sums[row] += dot(weights.data(), row_of(source, row), source.width);
      for (int row = 0; row < addend.count; ++row) sums[row] += row_of(addend, row)[stacked_output % matrix.outputs()];
      return sums;
    };
    // A task takes a cache line of outputs, so that threads do not fight over it.
    constexpr int kTaskOutputs = 16;
    pool().for_each(ceil_div(matrix.outputs(), kTaskOutputs), [&](int task, int /*thread*/) {
      for (int column = task * kTaskOutputs; column < std::min(matrix.outputs(), (task + 1) * kTaskOutputs); ++column) {
        const std::vector<float> sums = dot_products(column, options.addend);
        const std::vector<float> ups =
            matrix.gated() ? dot_products(matrix.outputs() + column, options.up_addend) : std::vector<float>();
        for (int row = 0; row < source.count; ++row) {
          float value = matrix.gated() ? join_gate(matrix.gating(), sums[row], ups[row])
                                       : activate(options.activation, sums[row]);
          if (options.output_scale != nullptr) value *= values_of(*options.output_scale)[column];
          float& destination = row_of(output, row)[column];
          destination = options.accumulate ? destination + value : value;
        }
      }
    });
  }

  void plan_attention(const Batch& /*batch*/, const KvCache& /*cache*/, const Rope& /*rope*/,
                      std::span<const int> /*windows*/) override {}
  void plan_second_rope(const Batch& /*batch*/, const KvCache& /*cache*/, const Rope& /*rope*/) override {}

  void write_cache(const Rows& keys_and_values, const Batch& batch, KvCache& cache, const PagedLayer& layer,
                   const Rope& rope) override {
    prepare_rows(keys_and_values, 0, batch, static_cast<const PagePool&>(cache), layer, rope);
  }

  void attend_paged(const Rows& qkv, const Batch& batch, KvCache& cache, const PagedLayer& layer, const Rope& rope,
                    const Rows& output) override {
    const AttentionShape& shape = cache.shape();
    const auto& pages = static_cast<const PagePool&>(cache);
    prepare_rows(qkv, shape.query_heads, batch, pages, layer, rope);
    pool().for_each(batch.row_count * shape.query_heads, [&](int task, int /*thread*/) {
      const int row = task / shape.query_heads;
      const int query_head = task % shape.query_heads;
      const std::ptrdiff_t column = std::ptrdiff_t{query_head} * shape.head_dim;
      const BatchSequence& sequence = batch.sequences[batch.rows[row].sequence];
      float* attended = row_of(output, row) + column;
      if (sequence.length == 0) {
        std::fill_n(attended, shape.head_dim, 0.0F);
        return;
      }
      const int token = token_index(sequence, row);
      const CachedHead head{pages,
                            batch,
                            sequence,
                            layer,
                            query_head / (shape.query_heads / shape.kv_heads),
                            window_start(layer.window, token)};
      attend_head(row_of(qkv, row) + column, head, shape.head_dim, keys_seen(batch, layer, row, token) - head.start,
                  attended, layer.score_scale, sink_of(layer, query_head));
    });
  }

  void attend_spans(const Rows& qkv, const Spans& spans, int heads, const Rows& output) override {
    const int size = output.width / heads;
    for (const SpanRun& run : spans) {
      pool().for_each(run.rows() * heads, [&](int task, int /*thread*/) {
        const int row = run.first_row + task % run.rows();
        const int token = task % run.length;
        const SpanHead head{qkv.slice(row - token, run.length), std::ptrdiff_t{task / run.rows()} * size};
        attend_head(head.query(token), head, size, run.length, row_of(output, row) + head.first_column);
      });
    }
  }

 private:
  /// Applies the norms and RoPE, and caches the keys and values, which follow `query_heads` in a row.
  void prepare_rows(const Rows& rows, int query_heads, const Batch& batch, const PagePool& cache,
                    const PagedLayer& layer, const Rope& rope) {
    const AttentionShape& shape = cache.shape();
    pool().for_each(batch.row_count, [&](int row, int /*thread*/) {
      const auto head_at = [&](std::ptrdiff_t head) { return row_of(rows, row) + head * shape.head_dim; };
      std::vector<float> cos_sin(rope.dimensions);
      compute_cos_sin(rope, batch, row, cos_sin.data());
      for (int head = 0; head < query_heads + shape.kv_heads; ++head) {
        prepare_head(shape, rope, head < query_heads ? rope.norms.query : rope.norms.key, cos_sin.data(),
                     head_at(head));
      }
      const BatchSequence& sequence = batch.sequences[batch.rows[row].sequence];
      for (int kv_head = 0; sequence.length > 0 && kv_head < shape.kv_heads; ++kv_head) {
        const CachedHead head{cache, batch, sequence, layer, kv_head};
        const int token = token_index(sequence, row);
        head.store(head_at(query_heads + kv_head), head.key(token));
        float* value = head_at(query_heads + shape.kv_heads + kv_head);
        prepare_value(shape, rope, value);
        head.store(value, head.value(token));
      }
    });
  }

  void normalize_row(const float* input, const RowNorm& norm, int width, float* output) const override {
    const double mean = norm.biases == nullptr ? 0 : std::accumulate(input, input + width, 0.0) / width;
    double squares = 0;
    for (int i = 0; i < width; ++i) squares += (input[i] - mean) * (input[i] - mean);
    const double scale = 1 / std::sqrt(squares / width + norm.epsilon);
    for (int i = 0; i < width; ++i) {
      output[i] = static_cast<float>((input[i] - mean) * scale * norm.weights[i] +
                                     (norm.biases == nullptr ? 0 : norm.biases[i]));
    }
  }

  PlainWideOps wide_ops_{*this, pool()};
};

}  // namespace

std::unique_ptr<Device> create_plain_device(int threads) { return std::make_unique<PlainDevice>(threads); }

}  // namespace tailrace::cpu
