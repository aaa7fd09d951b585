#include "cuda/adapters/adapters.h"

#include <algorithm>
#include <cstddef>
#include <vector>

#include "cuda/adapters/kernels.h"
#include "cuda/weights/packed.h"

namespace tailrace::cuda {
namespace {

/// Each size of batch is recorded a second time, with the adapters' kernels.
constexpr std::size_t kRecordedStepBytes = std::size_t{128} << 20U;

struct Term {
  /// Among the outputs of its product's `reduce`.
  std::size_t first_rank = 0;
  int rank = 0;
  float scale = 0;
  std::shared_ptr<const Matrix> expand;
};

struct Product {
  CardProduct shape;
  /// Those of all the terms, stacked, since each alone would be padded to a whole panel.
  std::shared_ptr<const Matrix> reduce;
  /// As in `CardProduct`.
  std::vector<Term> terms;

  /// The weights must have been loaded.
  CardTerm locate(const Term& term) const {
    if (term.rank == 0) return {};
    return {packed_of(*reduce).weights + term.first_rank * shape.inputs * size_of(shape.compute_type),
            packed_of(*term.expand).weights, term.rank, term.scale};
  }
};

class CardAdapters final : public AdapterOps {
 public:
  explicit CardAdapters(CardQueue& queue) : queue_(queue) {}

  int add_product(const LoraParts& parts, DType compute_type, WeightLoader& loader) override {
    slots_ = kFirstLora + static_cast<int>(parts.front().terms.size());
    Product& product = products_.emplace_back();
    CardProduct& shape = product.shape;
    shape.tag = products_.size();
    shape.compute_type = compute_type;
    shape.parts = static_cast<int>(parts.size());
    product.terms.resize(slots_ * parts.size());
    MatrixSource stack;
    std::size_t ranks = 0;
    for (int part = 0; part < shape.parts; ++part) {
      shape.part_outputs.at(part) = parts[part].outputs;
      for (int slot = kFirstLora; slot < slots_; ++slot) {
        const LoraTerm& term = parts[part].terms[slot - kFirstLora];
        if (term.rank() == 0) continue;
        product.terms[slot * shape.parts + part] = {ranks, term.rank(), term.scale,
                                                    loader.add_matrix(term.expand, compute_type)};
        stack.slices.insert(stack.slices.end(), term.reduce.slices.begin(), term.reduce.slices.end());
        stack.first_input = term.reduce.first_input;
        stack.input_count = term.reduce.input_count;
        ranks += term.rank();
        shape.bands = std::max(shape.bands, ceil_div(term.rank(), kBandRanks));
      }
    }
    product.reduce = loader.add_matrix(stack, compute_type);
    shape.inputs = stack.inputs();
    return static_cast<int>(products_.size()) - 1;
  }

  void list_matrices(int /*rows*/, std::vector<MatrixUse>& /*uses*/) const override {}

  std::size_t workspace_bytes(int rows) const override { return carve(nullptr, rows).bytes + kRecordedStepBytes; }

  void reserve(int rows) override {
    queue_.select();
    memory_ = allocate_on_card(carve(nullptr, rows).bytes);
    const Scratch scratch = carve(memory_.get(), rows);
    plan_ = scratch.plan;
    std::vector<CardTerm> terms;
    for (Product& product : products_) {
      product.shape.terms = scratch.terms + terms.size();
      for (const Term& term : product.terms) terms.push_back(product.locate(term));
    }
    // The kernels read an unused tile's rows before they know that it is unused.
    check(cudaMemsetAsync(memory_.get(), 0, scratch.bytes, queue_.stream()), "clearing the adapters' scratch memory");
    queue_.copy(scratch.terms, terms.data(), terms.size() * sizeof(CardTerm));
    check(cudaStreamSynchronize(queue_.stream()), "listing the adapters");
  }

  void plan(const BatchRow* rows, int count) override {
    queue_.select();
    plan_.tile_count = most_lora_tiles(count, slots_);
    if (count > 0) sort_into_tiles(queue_.launcher(), rows, count, plan_);
  }

  void write_terms(int product, const Rows& input, const Rows& addend, const Rows& up_addend) override {
    if (input.count == 0) return;
    queue_.select();
    adapt_tiles(queue_.launcher(), plan_, products_[product].shape, input, addend, up_addend);
  }

  // The kernel tells the two apart by the output's type.
  void add_terms(int product, const Rows& input, const Rows& residual) override {
    write_terms(product, input, residual, {});
  }

 private:
  struct Scratch {
    LoraPlan plan;
    CardTerm* terms;
    std::size_t bytes;
  };

  Scratch carve(std::byte* memory, int rows) const {
    const int tiles = most_lora_tiles(rows, slots_);
    std::size_t sums = 0;
    std::size_t terms = 0;
    for (const Product& product : products_) {
      sums = std::max(sums, product.shape.sums_before(1, 0, 0));
      terms += product.terms.size();
    }
    Carver carver(memory);
    const int tags = static_cast<int>(products_.size()) + 1;
    return {{carver.take<LoraTile>(tiles), tiles, carver.take<TaggedSum>(tiles * sums), sums,
             carver.take<std::int32_t>(tags), tags},
            carver.take<CardTerm>(terms),
            carver.bytes()};
  }

  CardQueue& queue_;
  int slots_ = kFirstLora;
  std::vector<Product> products_;
  Buffer memory_;
  LoraPlan plan_;
};

}  // namespace

std::shared_ptr<AdapterOps> create_adapter_ops(CardQueue& queue) { return std::make_shared<CardAdapters>(queue); }

}  // namespace tailrace::cuda
