// Gathers each adapter's rows and gives them to the device's own products, so it serves every kernel path.
#include "device/adapters.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "cpu/host_device.h"
#include "cpu/memory.h"

namespace tailrace::cpu {
namespace {

/// Bounds the scratch memory.
constexpr int kMostGatheredRows = 192;

struct LoadedTerm {
  /// Both are null if the adapter has none.
  std::shared_ptr<const Matrix> reduce;
  std::shared_ptr<const Matrix> expand;
  float scale = 0;
};

struct LoadedPart {
  int outputs = 0;
  std::vector<LoadedTerm> terms;
};

class HostAdapters final : public AdapterOps {
 public:
  HostAdapters(Device& device, ThreadPool& pool) : device_(device), pool_(pool) {}

  int add_product(const LoraParts& parts, DType compute_type, WeightLoader& loader) override {
    rows_of_adapter_.resize(parts.front().terms.size());
    std::vector<LoadedPart>& product = products_.emplace_back();
    for (const LoraPart& part : parts) {
      product.push_back({part.outputs, {}});
      for (const LoraTerm& source : part.terms) {
        LoadedTerm& term = product.back().terms.emplace_back();
        if (source.rank() == 0) continue;
        term = {loader.add_matrix(source.reduce, compute_type), loader.add_matrix(source.expand, compute_type),
                source.scale};
        widest_ = std::max({widest_, term.reduce->inputs(), part.outputs});
        largest_rank_ = std::max(largest_rank_, source.rank());
        matrices_.insert(matrices_.end(), {term.reduce.get(), term.expand.get()});
      }
    }
    return static_cast<int>(products_.size()) - 1;
  }

  void list_matrices(int rows, std::vector<MatrixUse>& uses) const override {
    for (const Matrix* matrix : matrices_) uses.push_back({matrix, std::min(rows, kMostGatheredRows)});
  }

  std::size_t workspace_bytes(int rows) const override {
    return scratch_bytes(rows, widest_) + scratch_bytes(rows, largest_rank_);
  }

  void reserve(int rows) override {
    wide_ = allocate_pages(scratch_bytes(rows, widest_));
    narrow_ = allocate_pages(scratch_bytes(rows, largest_rank_));
  }

  void plan(const BatchRow* rows, int count) override {
    for (std::vector<int>& own : rows_of_adapter_) own.clear();
    for (int row = 0; row < count; ++row) {
      if (rows[row].adapter >= kFirstLora) rows_of_adapter_[rows[row].adapter - kFirstLora].push_back(row);
    }
  }

  void write_terms(int product, const Rows& input, const Rows& addend, const Rows& up_addend) override {
    pool_.for_each(input.count, [&](int row, int /*thread*/) {
      std::fill_n(row_of(addend, row), addend.width, 0.0F);
      if (up_addend.count > 0) std::fill_n(row_of(up_addend, row), up_addend.width, 0.0F);
    });
    add_product_terms(products_[product], input, {addend, up_addend});
  }

  void add_terms(int product, const Rows& input, const Rows& residual) override {
    add_product_terms(products_[product], input, {residual, {}});
  }

 private:
  /// Rows of stacked outputs, of which those past the width of `first` lie in `second`.
  struct Destination {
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

  static std::size_t scratch_bytes(int rows, int width) {
    return sizeof(float) * std::min(rows, kMostGatheredRows) * std::max(width, 1);
  }

  void add_product_terms(const std::vector<LoadedPart>& parts, const Rows& input, const Destination& destination) {
    for (std::size_t adapter = 0; adapter < rows_of_adapter_.size(); ++adapter) {
      for (std::span<const int> rest = rows_of_adapter_[adapter]; !rest.empty();) {
        const std::span<const int> rows = rest.first(std::min<std::size_t>(rest.size(), kMostGatheredRows));
        rest = rest.subspan(rows.size());
        int first_column = 0;
        for (const LoadedPart& part : parts) {
          if (part.terms[adapter].reduce) add_term(part.terms[adapter], input, rows, destination, first_column);
          first_column += part.outputs;
        }
      }
    }
  }

  void add_term(const LoadedTerm& term, const Rows& input, std::span<const int> rows, const Destination& destination,
                int first_column) {
    const auto count = static_cast<int>(rows.size());
    const Rows gathered{wide_.get(), DType::f32, count, input.width};
    const Rows reduced{narrow_.get(), DType::f32, count, term.reduce->outputs()};
    const Rows expanded{wide_.get(), DType::f32, count, term.expand->outputs()};
    device_.gather_rows(input, rows.data(), gathered);
    device_.linear(gathered, *term.reduce, reduced, {});
    device_.linear(reduced, *term.expand, expanded, {});
    pool_.for_each(count, [&](int index, int /*thread*/) {
      destination.add(rows[index], first_column, std::span(row_of(expanded, index), expanded.width), term.scale);
    });
  }

  Device& device_;
  ThreadPool& pool_;
  std::vector<std::vector<LoadedPart>> products_;
  std::vector<const Matrix*> matrices_;
  int widest_ = 0;
  int largest_rank_ = 0;
  Buffer wide_;
  Buffer narrow_;
  std::vector<std::vector<int>> rows_of_adapter_;
};

}  // namespace

std::shared_ptr<AdapterOps> HostDevice::create_adapter_ops() { return std::make_shared<HostAdapters>(*this, pool_); }

}  // namespace tailrace::cpu
