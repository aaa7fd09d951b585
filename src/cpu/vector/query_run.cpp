#include "cpu/vector/query_run.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>
#include <numbers>
#include <numeric>

namespace tailrace::cpu {
namespace {

constexpr std::size_t kShortBytes = sizeof(std::int16_t);

}  // namespace

HeadRounder::HeadRounder(const Kernels& kernels, int head_dim, float* scratch)
    : kernels_(kernels),
      head_dim_(head_dim),
      layout_(head_dim),
      padded_(scratch),
      shorts_(reinterpret_cast<std::byte*>(scratch + layout_.width)) {
  std::fill(padded_ + head_dim, padded_ + layout_.width, 0.0F);
}

float HeadRounder::round(const float* head, std::byte* units, std::size_t unit_stride) const {
  const auto width = static_cast<int>(layout_.width);
  if (head_dim_ < width) head = std::copy_n(head, head_dim_, padded_) - head_dim_;
  return kernels_.round_to_shorts(head, width, units, unit_stride);
}

void HeadRounder::write_key(const float* key, int place, std::byte* page) const {
  const std::size_t columns = kernels_.block_outputs();
  const std::size_t step_bytes = kStepBytes * columns;
  const std::size_t width = layout_.width;
  const std::byte* shorts = shorts_;

  reinterpret_cast<float*>(page + PageLayout::kKeyScales)[place] = round(key, shorts_, kUnitBytes);
  std::byte* keys = page + PageLayout::kKeys + place / columns * columns * width * kShortBytes;
  for (std::size_t pair = 0; pair < width / 2; ++pair) {
    std::memcpy(keys + pair * step_bytes + place % columns * kStepBytes, shorts + pair * kStepBytes, kStepBytes);
  }
}

void HeadRounder::write_token(const float* key, const float* value, int place, std::byte* page) const {
  write_key(key, place, page);
  const std::size_t columns = kernels_.block_outputs();
  const std::size_t step_bytes = kStepBytes * columns;
  const std::size_t width = layout_.width;
  const std::byte* shorts = shorts_;

  reinterpret_cast<float*>(page + PageLayout::kValueScales)[place] = round(value, shorts_, kUnitBytes);
  std::byte* values = page + layout_.values() + place / 2 * step_bytes + place % 2 * kShortBytes;
  for (std::size_t first = 0; first < width; first += columns, values += columns * kPageTokens * kShortBytes) {
    for (std::size_t i = 0; i < columns; ++i) {
      std::memcpy(values + i * kStepBytes, shorts + (first + i) * kShortBytes, kShortBytes);
    }
  }
}

std::size_t QueryRun::scratch_floats(int head_dim, int count) {
  const std::size_t width = PageLayout(head_dim).width;
  return HeadRounder::scratch_floats(head_dim) + (width + width / 2 + sizeof(SoftmaxState) / sizeof(float)) * count;
}

QueryRun::QueryRun(const Kernels& kernels, int head_dim, int count, float* scratch)
    : kernels_(kernels),
      head_dim_(head_dim),
      count_(count),
      layout_(head_dim),
      rounder_(kernels, head_dim, scratch),
      sums_(scratch + HeadRounder::scratch_floats(head_dim)),
      queries_(reinterpret_cast<std::byte*>(sums_ + layout_.width * count)),
      states_(reinterpret_cast<SoftmaxState*>(queries_ + layout_.width * count * kShortBytes)) {
  std::fill_n(sums_, layout_.width * count, 0.0F);
}

void QueryRun::set_query(int index, const float* head, int visible, int hidden, float score_scale) const {
  const int first = index / kernels_.tile_rows * kernels_.tile_rows;
  const float scale =
      rounder_.round(head, queries_ + first * layout_.width * kShortBytes + (index - first) * kUnitBytes,
                     kUnitBytes * std::min(kernels_.tile_rows, count_ - first));
  const float to_powers_of_two = score_scale != 0
                                     ? std::numbers::log2e_v<float> * score_scale
                                     : std::numbers::log2e_v<float> / std::sqrt(static_cast<float>(head_dim_));
  new (states_ + index)
      SoftmaxState{.visible = visible, .hidden = hidden, .scale = scale * to_powers_of_two, .reference = -INFINITY};
}

void QueryRun::visit(const std::byte* page, int first_token, const std::byte* next_page, int bits,
                     std::byte* widened) const {
  kernels_.attend_page({count_, layout_, queries_, states_, sums_, first_token, page, next_page, bits, widened});
}

void QueryRun::write_result(int index, float* head, float sink) const {
  const SoftmaxState& state = states_[index];
  const float sunk = sink == -INFINITY ? 0 : std::exp2(sink * std::numbers::log2e_v<float> - state.reference);
  const float share = state.visible == 0 ? 0 : 1 / (std::reduce(state.masses, state.masses + kMostLanes) + sunk);
  const float* sums = sums_ + index * layout_.width;
  std::transform(sums, sums + head_dim_, head, [=](float sum) { return sum * share; });
}

}  // namespace tailrace::cpu
