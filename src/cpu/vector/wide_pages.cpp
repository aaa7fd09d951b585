#include "cpu/vector/wide_pages.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/vector/query_run.h"

namespace tailrace::cpu {
namespace {

/// A thread's scratch memory starts with a whole page, and then a head.
std::size_t spare_floats(int key_dim) {
  const PageLayout layout(key_dim);
  return layout.bytes() / sizeof(float) + layout.width;
}

/// Makes `page` a copy of a latent `unit`, with values that are its keys. Blocks have `columns` columns.
void complete_page(const std::byte* unit, const PageLayout& layout, std::size_t columns, std::byte* page) {
  std::memcpy(page, unit, layout.values());
  std::memcpy(page + PageLayout::kValueScales, unit + PageLayout::kKeyScales, PageLayout::kValueScales);
  const std::size_t step_bytes = kStepBytes * columns;
  for (std::size_t token = 0; token < kPageTokens; token += 2) {
    const std::byte* keys =
        page + PageLayout::kKeys + token / columns * step_bytes * layout.width / 2 + token % columns * kStepBytes;
    std::byte* values = page + layout.values() + token / 2 * step_bytes;
    for (std::size_t first = 0; first < layout.width; first += columns, values += step_bytes * kPageTokens / 2) {
      for (std::size_t i = 0; i < columns; i += 2, keys += step_bytes) {
        // Two dimensions of two tokens, which swapping the middle integers transposes.
        std::uint64_t four = 0;
        std::memcpy(&four, keys, sizeof(four));
        const std::uint64_t differences = (four ^ four >> 16U) & 0xffff0000U;
        four ^= differences | differences << 16U;
        std::memcpy(values + i * kStepBytes, &four, sizeof(four));
      }
    }
  }
}

}  // namespace

ScratchSize VectorWideOps::scratch_size(const Needs& needs) {
  ScratchSize size;
  for (const WideLayer* layer : needs.wide_layers) {
    size.cover({0, spare_floats(layer->key_dim) + QueryRun::scratch_floats(layer->key_dim, kMostQueries)});
  }
  return size;
}

void VectorWideOps::store(const WideHead& head, int token, const float* key, const float* value, int thread) const {
  const HeadRounder rounder(kernels_, head.layer.key_dim, scratch_.of_thread(thread));
  if (value == nullptr) return rounder.write_key(key, token % kPageTokens, head.page(token));
  rounder.write_token(key, value, token % kPageTokens, head.page(token));
}

void VectorWideOps::attend_run(const WideHead& head, std::span<const WideQuery> queries, int thread) const {
  const WideLayer& layer = head.layer;
  const PageLayout layout(layer.key_dim);
  float* scratch = scratch_.of_thread(thread);
  auto* whole_page = reinterpret_cast<std::byte*>(scratch);
  float* spare_head = reinterpret_cast<float*>(whole_page + layout.bytes());
  const auto count = static_cast<int>(queries.size());
  const QueryRun run(kernels_, layer.key_dim, count, scratch + spare_floats(layer.key_dim));
  // A run divides scores by this root.
  const float factor = layer.paged.score_scale * std::sqrt(static_cast<float>(layer.key_dim));
  for (int index = 0; index < count; ++index) {
    const WideQuery& query = queries[index];
    std::transform(query.head, query.head + layer.key_dim, spare_head, [=](float value) { return value * factor; });
    run.set_query(index, spare_head, query.visible);
  }
  const int tokens = queries.back().visible;
  for (int token = 0; token < tokens; token += kPageTokens) {
    const std::byte* page = head.page(token);
    if (layer.latent_dim > 0) complete_page(page, layout, kernels_.block_outputs(), whole_page);
    run.visit(layer.latent_dim > 0 ? whole_page : page, token, head.page(std::min(token + kPageTokens, tokens - 1)));
  }
  for (int index = 0; index < count; ++index) {
    run.write_result(index, spare_head);
    std::copy_n(spare_head, layer.value_dim(), queries[index].result);
  }
}

}  // namespace tailrace::cpu
