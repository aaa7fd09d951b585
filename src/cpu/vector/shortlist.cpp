#include "cpu/vector/shortlist.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "base/half.h"
#include "device/shortlist.h"

namespace tailrace::cpu {
namespace {

/// Tokens are dealt into hands of this many, and the winners of the best hands set the bar.
constexpr int kHandTokens = 16;
/// A task's weights stay in the cache while its rows take turns.
constexpr int kTaskBlocks = 4;
constexpr float kNone = -std::numeric_limits<float>::infinity();

/// From the first row that `is_wanted` to the last, as the first and a count.
std::pair<int, int> span_of(int rows, const std::function<bool(int)>& is_wanted) {
  int first = 0;
  while (first < rows && !is_wanted(first)) ++first;
  while (rows > first && !is_wanted(rows - 1)) --rows;
  return {first, rows - first};
}

int most_groups(const Matrix& head) { return head.inputs() / static_cast<int>(kUnitBytes); }
int groups_of(const BlockedMatrix& head) { return head.inputs() / head.nibble_layout().group_size; }

}  // namespace

/// One call's rows, from the first that is shortlisted.
struct Shortlist::Work {
  /// Where a row's `measures` hold these, after its groups' energies.
  enum Measure : std::uint8_t { energy_norm, bar, measure_count };

  const BlockedMatrix& head;
  const SampleRow* samples;
  HeadPart part;
  Rows logits;
  Rows normed;
  Rows staged;
  Rows rough;
  Rows measures;

  float& measure(int row, Measure which) const { return row_of(measures, row)[groups_of(head) + which]; }

  float true_logit(int row, int token) const {
    return head.dense_kernels().multiply_one(head.dense_weights({token, 1}), row_of(staged, row)) +
           head.biases()[token];
  }
};

ScratchSize Shortlist::scratch_size(const Matrix& head, int rows) {
  return {
      (Linear::staging_floats(head) + head.inputs() + head.outputs() + most_groups(head) + Work::measure_count) * rows,
      2 * static_cast<std::size_t>(head.outputs() / kHandTokens)};
}

ScratchSize Shortlist::scratch_size(const Needs& needs) {
  ScratchSize most;
  for (const MatrixUse& use : needs.matrices) {
    if (applies(static_cast<const BlockedMatrix&>(*use.matrix))) most.cover(scratch_size(*use.matrix, use.rows));
  }
  return most;
}

void Shortlist::reserve(const Needs& needs) {
  scratch_ = Scratch(scratch_size(needs), pool_.threads());
  for (const MatrixUse& use : needs.matrices) {
    const auto& head = static_cast<const BlockedMatrix&>(*use.matrix);
    if (!applies(head)) continue;
    step_norms_.resize(head.outputs());
    pool_.for_each(static_cast<int>(head.blocks().size()), [&](int block, int /*thread*/) {
      for (int output = 0; output < head.blocks()[block].outputs; ++output) {
        double sum = 0;
        for (int group = 0; group < groups_of(head); ++group) {
          const double step = head.nibble_step(block, group, output);
          sum += step * step * step * step;
        }
        step_norms_[head.blocks()[block].first_stacked + output] = static_cast<float>(std::sqrt(std::sqrt(sum)));
      }
    });
  }
}

void Shortlist::run(const Rows& input, const BlockedMatrix& head, const Rows& logits, const LinearOptions& options) {
  const auto [first_whole, whole] = span_of(input.count, [&](int row) { return !reads_few(options.samples[row]); });
  linear_.run(input.slice(first_whole, whole), head, logits.slice(first_whole, whole), options);

  const std::pair listed = span_of(input.count, [&](int row) { return reads_few(options.samples[row]); });
  const int first = listed.first;
  const int count = listed.second;
  if (count == 0) return;
  scratch_.check_holds(scratch_size(head, count), "head", count);
  const Rows staged{scratch_.shared(), DType::f32, count, static_cast<int>(Linear::staging_floats(head))};
  const Rows normed{row_of(staged, count), DType::f32, count, head.inputs()};
  const Rows rough{row_of(normed, count), DType::f32, count, head.outputs()};
  const Rows measures{row_of(rough, count), DType::f32, count, groups_of(head) + Work::measure_count};
  const Work work{
      head, options.samples + first, options.head_part, logits.slice(first, count), normed, staged, rough, measures};

  pool_.for_each(count,
                 [&](int row, int /*thread*/) { prepare_input(work, row, row_of(input, first + row), options.norm); });
  linear_.run_nibbles(normed, head, rough, {});
  pool_.for_each(count, [&](int row, int thread) {
    if (reads_few(work.samples[row])) set_bar(work, row, scratch_.of_thread(thread));
  });
  const auto blocks = static_cast<int>(head.blocks().size());
  pool_.for_each(ceil_div(blocks, kTaskBlocks), [&](int task, int /*thread*/) {
    for (int row = 0; row < count; ++row) {
      if (!reads_few(work.samples[row])) continue;
      for (int block = task * kTaskBlocks; block < std::min(blocks, (task + 1) * kTaskBlocks); ++block) {
        rescore(work, row, block);
      }
    }
  });
}

void Shortlist::prepare_input(const Work& work, int row, const float* input, const Norm* norm) const {
  const BlockedMatrix& head = work.head;
  const std::span values(row_of(work.normed, row), head.inputs());
  if (norm != nullptr) {
    kernels_.normalize(input, RowNorm(*norm), head.inputs(), values.data());
  } else {
    std::copy_n(input, values.size(), values.begin());
  }
  head.dense_kernels().stage(values.data(), head.inputs(), row_of(work.staged, row));
  if (head.rounds_inputs_to_bf16()) {
    for (float& value : values) value = bf16_to_float(float_to_bf16(value));
  }

  // The rough GEMM rounds inputs too, bar their spikes. That error meets weights of up to 15 steps.
  const float threshold = kernels_.spike_threshold(values.data(), head.inputs());
  const bool takes_all_spikes =
      std::ranges::count_if(values, [&](float value) { return std::abs(value) > threshold; }) <= Spikes::kMost;
  const std::size_t group_size = head.nibble_layout().group_size;
  double squares = 0;
  for (int group = 0; group < groups_of(head); ++group) {
    float energy = 0;
    float peak = 0;
    for (const float value : values.subspan(group * group_size, group_size)) {
      energy += value * value;
      if (std::abs(value) <= threshold || !takes_all_spikes) peak = std::max(peak, std::abs(value));
    }
    const float rounding = 15 * peak / 127;
    energy += static_cast<float>(group_size) * rounding * rounding;
    row_of(work.measures, row)[group] = energy;
    squares += static_cast<double>(energy) * energy;
  }
  work.measure(row, Work::energy_norm) = static_cast<float>(std::sqrt(std::sqrt(squares)));
}

void Shortlist::set_bar(const Work& work, int row, float* hands) const {
  const BlockedMatrix& head = work.head;
  const SampleRow& sample = work.samples[row];
  const Drawable is_drawable(sample, work.part);
  const int count = head.outputs() / kHandTokens;
  float* rough = row_of(work.rough, row);
  spoil_penalized(sample, work.part, rough, head.outputs());
  // A copy with the others left out, where the row's true logits will go.
  float* scores = row_of(work.logits, row);
  for (int token = 0; token < head.outputs(); ++token) scores[token] = is_drawable(token) ? rough[token] : kNone;
  std::fill_n(hands, count, kNone);
  for (int first = 0; first < count * kHandTokens; first += count) {
    // This order of arguments leaves out a NaN.
    for (int hand = 0; hand < count; ++hand) hands[hand] = std::max(hands[hand], scores[first + hand]);
  }
  float* ranked = hands + count;
  std::copy_n(hands, count, ranked);
  std::nth_element(ranked, ranked + sample.reads_best - 1, ranked + count, std::greater());
  const float threshold = ranked[sample.reads_best - 1];
  work.measure(row, Work::bar) = kNone;
  if (threshold == kNone) return;

  float least = std::numeric_limits<float>::infinity();
  for (int hand = 0, left = sample.reads_best; left > 0; ++hand) {
    if (hands[hand] < threshold) continue;
    int token = hand;
    while (scores[token] != hands[hand]) token += count;
    least = std::min(least, work.true_logit(row, token));
    --left;
  }
  double offset = 0;
  for (int input = 0; input < head.inputs(); ++input) {
    const double term = static_cast<double>(head.centre()[input]) * row_of(work.normed, row)[input];
    offset += term + kSumSlack * std::abs(term);
  }
  work.measure(row, Work::bar) = static_cast<float>(least - offset - kSumSlack * std::abs(least));
}

void Shortlist::rescore(const Work& work, int row, int block) const {
  const BlockedMatrix& head = work.head;
  const Drawable is_drawable(work.samples[row], work.part);
  const float* energies = row_of(work.measures, row);
  const float* rough = row_of(work.rough, row);
  float* logits = row_of(work.logits, row);
  const float bar = work.measure(row, Work::bar);
  const float reach = kMarginSteps * work.measure(row, Work::energy_norm);
  const int first = head.blocks()[block].first_stacked;
  const auto margin_of = [&](int token) {
    float sum = 0;
    for (int group = 0; group < groups_of(head); ++group) {
      const float step = head.nibble_step(block, group, token - first);
      sum += step * step * energies[group];
    }
    return kMarginSteps * std::sqrt(sum);
  };
  for (int token = first; token < first + head.blocks()[block].outputs; ++token) {
    // By Cauchy-Schwarz, the first test leaves out only what the last would.
    const bool is_left_out =
        rough[token] + reach * step_norms_[token] < bar || !is_drawable(token) || rough[token] + margin_of(token) < bar;
    // What is not finite is rescored, so that the sampler sees any fault.
    logits[token] =
        is_left_out && std::isfinite(rough[token]) ? std::numeric_limits<float>::lowest() : work.true_logit(row, token);
  }
}

}  // namespace tailrace::cpu
