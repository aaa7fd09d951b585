#include "cpu/encoder_ops.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "cpu/memory.h"
#include "cpu/weights.h"
#include "device/common/pooling.h"

namespace tailrace::cpu {
namespace {

/// In separate chains, which the compiler can keep in vectors.
float dot_in_chains(const float* some, const float* others, int count) {
  constexpr int kChains = 16;
  std::array<float, kChains> chains{};
  int done = 0;
  for (; done + kChains <= count; done += kChains) {
    for (int chain = 0; chain < kChains; ++chain) chains[chain] += some[done + chain] * others[done + chain];
  }
  return std::inner_product(some + done, some + count, others + done,
                            std::accumulate(chains.begin(), chains.end(), 0.0F));
}

}  // namespace

void HostEncoderOps::add_places(const Vector& positions, const Vector& types, const BatchRow* rows,
                                const PackedTexts& texts, const Rows& residual) {
  const std::ptrdiff_t width = residual.width;
  pool_.for_each(residual.count, [&](int row, int /*thread*/) {
    const PackedText& text = texts.texts[rows[row].sequence];
    const float* position = values_of(positions) + rows[row].position * width;
    const float* type = values_of(types) + (row - text.first_row < text.second_start ? 0 : width);
    float* sums = row_of(residual, row);
    for (int i = 0; i < width; ++i) sums[i] = sums[i] + type[i] + position[i];
  });
}

void HostEncoderOps::add_and_normalize(const Rows& term, const Norm& norm, const Rows& residual,
                                       const Rows& /*rounded*/) {
  constexpr int kRowsEach = 16;
  pool_.for_each(ceil_div(term.count, kRowsEach), [&](int task, int /*thread*/) {
    const int first = task * kRowsEach;
    const int end = std::min(first + kRowsEach, term.count);
    std::transform(row_of(residual, first), row_of(residual, end), row_of(term, first), row_of(residual, first),
                   std::plus());
  });
  device_.normalize(residual, norm, residual);
}

void HostEncoderOps::attend(const Rows& qkv, const PackedTexts& texts, int heads, const Rows& output) {
  for (int index = 0; index < texts.count; ++index) {
    const RowSpan own{texts.texts[index].first_row, texts.texts[index].rows};
    device_.attend_spans(own.of(qkv), {{{0, own.count, 1}}}, heads, own.of(output));
  }
}

void HostEncoderOps::pool(const Rows& rows, const PackedTexts& texts, Pooling pooling, const Rows& pooled,
                          int first_column) {
  pool_.for_each(texts.count, [&](int index, int /*thread*/) {
    const PooledTokens tokens(texts.texts[index], pooling);
    float* results = row_of(pooled, index) + first_column;
    std::fill_n(results, rows.width, tokens.nothing());
    for (int token = tokens.first; token < tokens.end; ++token) {
      const float* values = row_of(rows, texts.texts[index].first_row + token);
      for (int i = 0; i < rows.width; ++i) results[i] = tokens.join(results[i], tokens.weight(token) * values[i]);
    }
    for (int i = 0; i < rows.width; ++i) results[i] /= tokens.divisor();
  });
}

void HostEncoderOps::project(const Rows& input, const HeadLayer& layer, const Rows& output) {
  pool_.for_each(output.width, [&](int column, int /*thread*/) {
    const float* weights = values_of(*layer.weight) + std::ptrdiff_t{column} * input.width;
    const float bias = layer.bias ? values_of(*layer.bias)[column] : 0;
    for (int row = 0; row < input.count; ++row) {
      const float* values = row_of(input, row);
      row_of(output, row)[column] =
          apply_head_activation(layer.activation, dot_in_chains(weights, values, input.width) + bias) +
          (layer.adds_input ? values[column] : 0);
    }
  });
}

}  // namespace tailrace::cpu
