#include "layers/lora.h"

#include <algorithm>

namespace tailrace {
namespace {

/// Fewer rows than this cost less to take through the adapters than to multiply apart, which reads the weights again.
constexpr int kRowsWorthSplitting = 256;

}  // namespace

std::vector<std::string> LoraSpec::names() const {
  std::vector<std::string> all(adapters.size());
  std::ranges::transform(adapters, all.begin(), &Lora::name);
  return all;
}

// A part is a run of slices of one stored matrix, and each adapter's pair for that matrix is sliced alike.
LoraParts LoraSpec::parts_of(const MatrixSource& matrix) const {
  LoraParts parts;
  std::string previous;
  bool has_terms = false;
  for (const MatrixSlice& slice : matrix.slices) {
    const std::string module = module_name(*slice.stored);
    if (parts.empty() || module != previous) parts.push_back({0, std::vector<LoraTerm>(kFirstLora + adapters.size())});
    previous = module;
    parts.back().outputs += slice.outputs;
    for (std::size_t adapter = 0; adapter < parts.back().terms.size(); ++adapter) {
      const auto& pairs = (adapter == kImageAdapter ? image : adapters[adapter - kFirstLora]).pairs;
      const auto found = pairs.find(module);
      if (found == pairs.end()) continue;
      const LoraPair& pair = found->second;
      LoraTerm& term = parts.back().terms[adapter];
      term.lora_a = {.slices = {{pair.lora_a, 0, pair.lora_a->outputs}},
                     .first_input = matrix.first_input,
                     .input_count = matrix.input_count};
      term.lora_b.slices.push_back({pair.lora_b, slice.first_output, slice.outputs});
      term.scale = pair.scale;
      has_terms = true;
    }
  }
  return has_terms ? parts : LoraParts();
}

LoraRows find_lora_rows(std::span<const BatchRow> rows, bool adapts_images) {
  const auto count = static_cast<int>(rows.size());
  LoraRows found;
  std::vector<RowSpan>& runs = found.image_runs;
  for (int row = 0; row < count; ++row) {
    if (rows[row].adapter >= kFirstLora) found.span = {0, count};
    if (rows[row].adapter != kImageAdapter || !adapts_images) continue;
    if (runs.empty() || runs.back().end() < row) runs.push_back({row, 0});
    ++runs.back().count;
  }
  if (runs.empty() || found.span.count > 0) return found;
  const int first = runs.front().first < kRowsWorthSplitting ? 0 : runs.front().first;
  const int end = count - runs.back().end() < kRowsWorthSplitting ? count : runs.back().end();
  found.span = {first, end - first};
  for (RowSpan& run : runs) run.first -= first;
  return found;
}

}  // namespace tailrace
