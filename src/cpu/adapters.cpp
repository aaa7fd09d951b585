#include "cpu/adapters.h"

#include <algorithm>

#include "cpu/memory.h"

namespace tailrace::cpu {
namespace {

/// Bounds the scratch memory.
constexpr int kMostGatheredRows = 192;

struct HostLoraTerm {
  int first_output = 0;
  std::shared_ptr<const Matrix> lora_a;
  std::shared_ptr<const Matrix> lora_b;
  float scale = 0;

  struct Buffers {
    Rows gathered;
    Rows low_rank;
    Rows result;
  };

  Buffers carve(Arena& arena, int rows) const {
    return {arena.take_rows(DType::f32, rows, lora_a->inputs()), arena.take_rows(DType::f32, rows, lora_a->outputs()),
            arena.take_rows(DType::f32, rows, lora_b->outputs())};
  }
};

struct HostLoraSet final : LoraSet {
  /// By adapter: a term for each part that it touches.
  std::vector<std::vector<HostLoraTerm>> terms;

  void declare(Needs& needs) const override {
    needs.loras.push_back(this);
    for (const std::vector<HostLoraTerm>& own : terms) {
      for (const HostLoraTerm& term : own) {
        for (const auto& matrix : {term.lora_a, term.lora_b}) {
          needs.matrices.push_back({matrix.get(), std::min(needs.rows, kMostGatheredRows)});
        }
      }
    }
  }
};

const std::vector<std::vector<HostLoraTerm>>& terms_of(const LoraSet& set) {
  return static_cast<const HostLoraSet&>(set).terms;
}

}  // namespace

std::shared_ptr<const LoraSet> add_lora(const LoraParts& parts, DType compute_type, WeightList& weights) {
  const auto set = std::make_shared<HostLoraSet>();
  set->terms.resize(parts.front().terms.size());
  int first_output = 0;
  for (const LoraPart& part : parts) {
    for (std::size_t adapter = 0; adapter < part.terms.size(); ++adapter) {
      const LoraTerm& term = part.terms[adapter];
      if (term.rank() == 0) continue;
      set->terms[adapter].push_back({first_output, weights.add_matrix(term.lora_a, compute_type),
                                     weights.add_matrix(term.lora_b, compute_type), term.scale});
    }
    first_output += part.outputs;
  }
  return set;
}

/// Rows of stacked outputs, of which those past the width of `first` lie in `second`.
struct HostAdapters::Sums {
  Rows first;
  Rows second;

  void add(int row, int first_column, std::span<const float> values, float scale) const {
    const auto add_run = [scale](std::span<const float> run, float* sums) {
      for (const float value : run) *sums++ += scale * value;
    };
    const auto leading = std::min<std::size_t>(std::max(first.width - first_column, 0), values.size());
    if (leading > 0) add_run(values.first(leading), row_of(first, row) + first_column);
    if (leading == values.size()) return;
    add_run(values.subspan(leading), row_of(second, row) + std::max(first_column - first.width, 0));
  }
};

std::size_t HostAdapters::scratch_bytes(const Needs& needs) {
  std::size_t most = 0;
  for (const LoraSet* set : needs.loras) {
    for (const std::vector<HostLoraTerm>& own : terms_of(*set)) {
      for (const HostLoraTerm& term : own) {
        Arena arena;
        term.carve(arena, std::min(needs.rows, kMostGatheredRows));
        most = std::max(most, arena.bytes());
      }
    }
  }
  return most;
}

void HostAdapters::reserve(const Needs& needs) {
  const std::size_t bytes = scratch_bytes(needs);
  memory_ = allocate_pages(bytes);
  scratch_ = Arena(memory_.get(), bytes);
  rows_of_adapter_.resize(needs.loras.empty() ? 0 : terms_of(*needs.loras.front()).size());
}

void HostAdapters::plan(const BatchRow* rows, int count, std::span<const RowSpan> /*image_runs*/) {
  for (std::vector<int>& own : rows_of_adapter_) own.clear();
  for (int row = 0; row < count && !rows_of_adapter_.empty(); ++row) {
    if (rows[row].adapter >= 0) rows_of_adapter_[rows[row].adapter].push_back(row);
  }
}

void HostAdapters::write_terms(const LoraSet& set, const Rows& input, const Rows& addend, const Rows& up_addend) {
  pool_.for_each(input.count, [&](int row, int /*thread*/) {
    std::fill_n(row_of(addend, row), addend.width, 0.0F);
    if (up_addend.count > 0) std::fill_n(row_of(up_addend, row), up_addend.width, 0.0F);
  });
  add_to({addend, up_addend}, set, input);
}

void HostAdapters::add_terms(const LoraSet& set, const Rows& input, const Rows& residual) {
  add_to({residual, {}}, set, input);
}

void HostAdapters::add_to(const Sums& sums, const LoraSet& set, const Rows& input) {
  for (std::size_t adapter = 0; adapter < rows_of_adapter_.size(); ++adapter) {
    for (std::span<const int> rest = rows_of_adapter_[adapter]; !rest.empty();) {
      const std::span<const int> rows = rest.first(std::min<std::size_t>(rest.size(), kMostGatheredRows));
      rest = rest.subspan(rows.size());
      for (const HostLoraTerm& term : terms_of(set)[adapter]) {
        Arena arena = scratch_;
        const HostLoraTerm::Buffers buffers = term.carve(arena, static_cast<int>(rows.size()));
        device_.gather_rows(input, rows.data(), buffers.gathered);
        device_.linear(buffers.gathered, *term.lora_a, buffers.low_rank, {});
        device_.linear(buffers.low_rank, *term.lora_b, buffers.result, {});
        pool_.for_each(buffers.result.count, [&](int index, int /*thread*/) {
          sums.add(rows[index], term.first_output, std::span(row_of(buffers.result, index), buffers.result.width),
                   term.scale);
        });
      }
    }
  }
}

}  // namespace tailrace::cpu
