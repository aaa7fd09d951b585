#include "engine/deferred_device.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "backends/planned_gpus.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "cpu/cpu_device.h"
#include "device/adapters.h"
#include "engine/deferred_copier.h"

namespace tailrace {
namespace {

void require(bool condition, const char* breach) {
  if (!condition) throw DeviceError(concat("Breach of the device's contract: ", breach));
}

class DeferredDevice final : public Device, private AdapterOps {
 public:
  DeferredDevice(Pace pace, DeviceProbe& probe) : pace_(pace), probe_(probe) {}
  ~DeferredDevice() override { probe_.destroyed = true; }

  std::string description() const override { return "deferred device"; }
  DeviceTraits traits() const override {
    DeviceTraits traits = gpu_traits();
    traits.input_multiple = cpu_->traits().input_multiple;
    return traits;
  }
  std::size_t free_bytes() const override { return probe_.free_bytes; }
  DType activation_type(DType compute_type) const override { return cpu_->activation_type(compute_type); }

  Buffer allocate(std::size_t bytes) override {
    probe_.bytes_allocated += bytes;
    return allocate_in(device_memory_, bytes);
  }
  Buffer allocate_staging(std::size_t bytes) override { return allocate_in(staging_memory_, bytes); }
  std::unique_ptr<Fence> create_fence() override { return std::make_unique<QueueFence>(*this); }
  std::unique_ptr<WeightLoader> create_loader() override { return cpu_->create_loader(); }
  std::unique_ptr<Algebra> create_algebra() override { throw DeviceError("Nothing is quantised here."); }
  AdapterOps& adapter_ops() override { return *this; }
  EncoderOps& encoder_ops() override { throw DeviceError("No text encoder runs here."); }
  DraftOps& draft_ops() override { throw DeviceError("No learned drafter runs here."); }
  ExpertOps& expert_ops() override { throw DeviceError("No expert runs here."); }
  GridOps& grid_ops() override { throw DeviceError("No grid of patches runs here."); }
  ResidualOps& residual_ops() override { throw DeviceError("No sublayer's output is normed here."); }
  WideOps& wide_ops() override { throw DeviceError("No wide heads run here."); }
  std::size_t page_bytes(const AttentionShape& shape) const override { return cpu_->page_bytes(shape); }
  std::unique_ptr<KvCache> create_cache(const AttentionShape& shape, int pages) override {
    probe_.bytes_allocated += page_bytes(shape) * pages;
    return cpu_->create_cache(shape, pages);
  }
  std::unique_ptr<PageCopier> create_page_copier(std::size_t host_bytes) override {
    const auto mark_ops = [this] {
      require(captured_ == nullptr, "a transfer in a graph");
      return [this, place = enqueued_] { run_until(place); };
    };
    return create_deferred_copier(cpu_->create_page_copier(host_bytes), pace_, probe_, mark_ops);
  }
  std::size_t workspace_bytes(const Needs& needs) const override { return cpu_->workspace_bytes(needs); }
  void reserve(const Needs& needs) override {
    probe_.bytes_allocated += workspace_bytes(needs);
    needs_ = needs;
    cpu_->reserve(needs);
  }

  void upload(void* device_memory, const void* host_memory, std::size_t bytes) override {
    ++probe_.uploads;
    probe_.unstaged_uploads += holds(staging_memory_, host_memory, 1) ? 0 : 1;
    probe_.bytes_uploaded += bytes;
    check_copy(device_memory, host_memory, bytes);
    enqueue([=, this] { cpu_->upload(device_memory, host_memory, bytes); });
  }
  void download(void* host_memory, const void* device_memory, std::size_t bytes) override {
    ++probe_.downloads;
    check_copy(device_memory, host_memory, bytes);
    enqueue([=, this] { cpu_->download(host_memory, device_memory, bytes); });
  }

  int padded_decode_count(int sequences) const override {
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(sequences)));
  }
  void run_graph(std::uint64_t key, const std::function<void()>& enqueue_ops) override {
    const auto [graph, is_new] = graphs_.try_emplace(key);
    if (is_new) {
      captured_ = &graph->second;
      enqueue_ops();
      captured_ = nullptr;
    }
    ++probe_.graph_launches;
    for (const Work& work : graph->second) enqueue(work);
  }

  void begin_step(const Batch& batch, const SlotStep& step) override {
    check_on_device(step.uses, batch.sequence_count);
    enqueue([=, this] {
      for (const SlotUse& use : std::span(step.uses, batch.sequence_count)) {
        check_on_device(step.slots + use.slot, 1);
        check_on_device(step.samples + use.first_draw, use.draws);
      }
      cpu_->begin_step(batch, step);
    });
  }
  void accept(const Batch& batch, const SlotStep& step) override {
    check_on_device(step.outcomes, batch.sequence_count);
    enqueue([=, this] { cpu_->accept(batch, step); });
  }
  void embed(const Matrix& table, int first_token, const Batch& batch, const Rows& residual) override {
    enqueue([=, this, &table] {
      if (++probe_.steps == probe_.failing_step) throw DeviceError("The GPU fell off the bus.");
      check_batch(batch);
      step_residual_ = residual.data;
      cpu_->embed(table, first_token, batch, residual);
    });
  }
  void gather_rows(const Rows& input, const std::int32_t* indices, const Rows& output) override {
    check_on_device(indices, output.count);
    enqueue([=, this] {
      const int rows = input.data == step_residual_ ? step_rows_ : input.count;
      const auto in_step = [rows](int index) { return index >= 0 && index < rows; };
      require(std::all_of(indices, indices + output.count, in_step), "a gathered row is outside the step");
      cpu_->gather_rows(input, indices, output);
    });
  }
  void scatter_rows(const Rows& input, const std::int32_t* indices, const Rows& output) override {
    check_on_device(indices, input.count);
    enqueue([=, this] {
      const auto in_output = [&](int index) { return index >= 0 && index < output.count; };
      require(std::all_of(indices, indices + input.count, in_output), "a scattered row is outside the output");
      cpu_->scatter_rows(input, indices, output);
    });
  }
  void normalize(const Rows& input, const Norm& norm, const Rows& output) override {
    enqueue([=, this] { cpu_->normalize(input, norm, output); });
  }
  void normalize_columns(const Rows& rows, int first_column, int columns, const Norm& norm) override {
    enqueue([=, this] { cpu_->normalize_columns(rows, first_column, columns, norm); });
  }
  void fill_rows(const Vector& vector, const Rows& rows) override {
    enqueue([=, this, &vector] { cpu_->fill_rows(vector, rows); });
  }
  void embed_patches(const PatchEmbedding& embedding, const ImageTile* tiles, const Rows& residual) override {
    const int tile_count = residual.count / embedding.tokens();
    check_on_device(tiles, tile_count);
    enqueue([=, this] {
      for (const ImageTile& tile : std::span(tiles, tile_count)) {
        check_on_device(tile.pixels, std::size_t{3} * tile.width * tile.height);
      }
      cpu_->embed_patches(embedding, tiles, residual);
    });
  }
  void attend_spans(const Rows& qkv, const Spans& spans, int heads, const Rows& output) override {
    require(output.width == heads * needs_.span_head_dim, "heads of this size were not declared");
    enqueue([=, this] { cpu_->attend_spans(qkv, spans, heads, output); });
  }
  void linear(const Rows& input, const Matrix& matrix, const Rows& output, const LinearOptions& options) override {
    check_gemm(input, matrix, output, options);
    enqueue([=, this, &matrix] { cpu_->linear(input, matrix, output, options); });
  }
  void plan_attention(const Batch& batch, const KvCache& cache, const Rope& rope,
                      std::span<const int> windows) override {
    require(std::ssize(windows) <= needs_.cache_groups, "more windows than were reserved");
    enqueue([=, this, &cache, kept = std::vector(windows.begin(), windows.end())] {
      windows_ = kept;
      cache_uses_ = {};
      cpu_->plan_attention(batch, cache, rope, kept);
    });
  }
  void plan_second_rope(const Batch& /*batch*/, const KvCache& /*cache*/, const Rope& /*rope*/) override {
    throw DeviceError("No second RoPE runs here.");
  }
  void attend_paged(const Rows& qkv, const Batch& batch, KvCache& cache, const PagedLayer& layer, const Rope& rope,
                    const Rows& output) override {
    enqueue([=, this, &cache] {
      check_layer(batch, cache, layer);
      cpu_->attend_paged(qkv, batch, cache, layer, rope, output);
    });
  }
  void gate_rows(const Rows& gates, const Rows& rows) override {
    enqueue([=, this] { cpu_->gate_rows(gates, rows); });
  }
  void delta_net(const Rows& qkvz, const Rows& gates, const Batch& batch, const StatePool& states,
                 const DeltaNetLayer& layer, const Rows& output) override {
    enqueue([=, this] { cpu_->delta_net(qkvz, gates, batch, states, layer, output); });
  }
  void sample(const Rows& logits, const Batch& batch, const Sampling& sampling) override {
    require(logits.count <= needs_.sample_rows, "more rows of logits than were reserved");
    check_on_device(sampling.rows, logits.count);
    check_on_device(sampling.chosen, logits.count);
    enqueue([=, this] {
      for (const SampleRow& row : std::span(sampling.rows, logits.count)) {
        check_on_device(sampling.biases + row.first_bias, row.bias_count);
        check_on_device(sampling.top_logprobs + row.first_top, row.top_count);
        const std::ptrdiff_t words = ceil_div(logits.width, 32);
        if (row.mask >= 0) check_on_device(sampling.masks + row.mask * words, words);
      }
      cpu_->sample(logits, batch, sampling);
    });
  }

 private:
  using Work = std::function<void()>;
  /// Each allocation's start and size.
  using Memory = std::map<const std::byte*, std::size_t>;

  class QueueFence final : public Fence {
   public:
    explicit QueueFence(DeferredDevice& device) : device_(device) {}

    void record() override {
      require(device_.captured_ == nullptr, "a fence in a graph");
      if (device_.last_fence_ > device_.last_waited_) ++device_.probe_.steps_ahead;
      place_ = device_.last_fence_ = device_.enqueued_;
    }
    void wait() override {
      if (device_.enqueued_ > place_) ++device_.probe_.covered_waits;
      device_.last_waited_ = std::max(device_.last_waited_, place_);
      device_.run_until(place_);
      if (!device_.fault_.empty()) throw DeviceError(device_.fault_);
    }

   private:
    DeferredDevice& device_;
    std::size_t place_ = 0;
  };

  /// Of one pool's pages, in one step.
  struct PageUses {
    std::multiset<std::int32_t> read;
    std::set<std::int32_t> written;

    void add(const Batch& batch, int column, int window) {
      for (const BatchSequence& sequence : std::span(batch.sequences, batch.sequence_count)) {
        const int start = std::max(sequence.length - sequence.rows, 0);
        for (int block = window_start(window, start) / kPageTokens; block * kPageTokens < sequence.length; ++block) {
          const std::int32_t page = batch.page(sequence.first_block + block, column);
          read.insert(page);
          if (block >= start / kPageTokens) written.insert(page);
        }
      }
      for (const std::int32_t page : written)
        require(read.count(page) == 1, "a page is written while another reads it");
    }
  };

  void plan(const BatchRow* rows, int count, std::span<const RowSpan> image_runs) override {
    require(captured_ == nullptr || image_runs.empty(), "image rows in a graph");
    check_on_device(rows, count);
    enqueue([=, this, runs = std::vector(image_runs.begin(), image_runs.end())] {
      for (int row = 0; row < count; ++row) {
        const auto has_row = [row](const RowSpan& run) { return row >= run.first && row < run.end(); };
        require((rows[row].adapter == kImageAdapter) == std::ranges::any_of(runs, has_row), "the image runs are wrong");
      }
      adapted_rows_ = count;
      cpu_->adapter_ops().plan(rows, count, runs);
    });
  }
  void write_terms(const LoraSet& set, const Rows& input, const Rows& addend, const Rows& up_addend) override {
    enqueue([=, this, &set] {
      check_terms(set, input);
      cpu_->adapter_ops().write_terms(set, input, addend, up_addend);
    });
  }
  void add_terms(const LoraSet& set, const Rows& input, const Rows& residual) override {
    enqueue([=, this, &set] {
      check_terms(set, input);
      cpu_->adapter_ops().add_terms(set, input, residual);
    });
  }

  void check_terms(const LoraSet& set, const Rows& input) {
    require(std::ranges::count(needs_.loras, &set) == 1, "a set of adapters was not reserved");
    require(input.count == adapted_rows_, "the adapters were planned for other rows");
    probe_.adapted_rows += input.count;
  }

  void check_layer(const Batch& batch, const KvCache& cache, const PagedLayer& layer) {
    require(layer.group < std::ssize(windows_) && windows_[layer.group] == layer.window, "a window was not planned");
    require(layer.column > 0 && layer.column < batch.page_columns, "a layer has no column");
    require(layer.layer < cache.shape().layers, "a layer is outside its page");
    // A column's other layers use the same pages.
    if (layer.layer > 0) return;
    cache_uses_.add(batch, layer.column, layer.window);
    for (const std::int32_t page : cache_uses_.read)
      require(page >= 0 && page < cache.pages(), "a page is outside the pool");
  }

  Buffer allocate_in(Memory& memory, std::size_t bytes) {
    require(probe_.steps == 0, "an allocation after set-up");
    const Buffer buffer = cpu_->allocate(bytes);
    std::memset(buffer.get(), 0x7f, bytes);
    memory[buffer.get()] = bytes;
    ++probe_.buffers;
    return {buffer.get(), [this, &memory, buffer](std::byte* start) {
              memory.erase(start);
              --probe_.buffers;
            }};
  }

  static bool holds(const Memory& memory, const void* start, std::size_t bytes) {
    const auto* first = static_cast<const std::byte*>(start);
    auto block = memory.upper_bound(first);
    if (block == memory.begin()) return false;
    --block;
    return first + bytes <= block->first + block->second;
  }

  template <typename Value>
  void check_on_device(const Value* values, std::size_t count) const {
    require(count == 0 || holds(device_memory_, values, count * sizeof(Value)), "an array is outside device memory");
    require(reinterpret_cast<std::uintptr_t>(values) % alignof(Value) == 0, "an array is misaligned");
  }

  void check_copy(const void* device_memory, const void* host_memory, std::size_t bytes) const {
    require(captured_ == nullptr, "a copy in a graph");
    require(holds(device_memory_, device_memory, bytes), "a copy overruns device memory");
    require(!holds(device_memory_, host_memory, 1), "a copy's host side is on the device");
    require(!holds(staging_memory_, host_memory, 1) || holds(staging_memory_, host_memory, bytes),
            "a copy overruns staging memory");
  }

  void check_gemm(const Rows& input, const Matrix& matrix, const Rows& output, const LinearOptions& options) const {
    const auto covers = [&](const MatrixUse& use) { return use.matrix == &matrix && use.rows >= input.count; };
    require(std::any_of(needs_.matrices.begin(), needs_.matrices.end(), covers), "a GEMM was not reserved");
    for (const Rows* rows : {&input, &output, &options.addend, &options.up_addend}) {
      if (rows->data == nullptr) continue;
      require(rows->count == input.count && rows->width == (rows == &input ? matrix.inputs() : matrix.outputs()),
              "a GEMM's rows have the wrong shape");
      check_on_device(static_cast<const std::byte*>(rows->data), rows->bytes());
    }
  }

  void check_batch(const Batch& batch) {
    require(batch.row_count <= needs_.rows && batch.sequence_count <= needs_.sequences, "a step beyond the limits");
    check_on_device(batch.rows, batch.row_count);
    check_on_device(batch.sequences, batch.sequence_count);
    require(
        batch.decode_width == 1 || (batch.decode_count == batch.sequence_count && batch.row_count <= needs_.draft_rows),
        "drafts in a step that cannot have them");
    step_rows_ = 0;
    for (int index = 0; index < batch.sequence_count; ++index) {
      const BatchSequence& sequence = batch.sequences[index];
      require((sequence.rows <= batch.decode_width) == (index < batch.decode_count), "decoding sequences do not lead");
      require(sequence.first_row == step_rows_, "rows are out of order");
      step_rows_ += sequence.rows;
      probe_.padding_rows += sequence.length == 0 ? 1 : 0;
      for (const BatchRow& row : std::span(batch.rows + sequence.first_row, sequence.rows)) {
        require(row.token >= 0 && row.token < needs_.vocabulary, "a token is out of range");
        require(row.sequence == index && row.embedding_row < batch.embeddings.count, "a row points astray");
      }
      check_on_device(batch.pages + std::ptrdiff_t{batch.page_columns} * sequence.first_block,
                      std::size_t{1} * batch.page_columns * ceil_div(sequence.length, kPageTokens));
    }
    require(step_rows_ == batch.row_count, "the rows do not add up");
    PageUses history;
    history.add(batch, 0, 0);
    for (const std::ptrdiff_t page : history.read) check_on_device(batch.page_tokens + page * kPageTokens, kPageTokens);
  }

  void enqueue(const Work& work) {
    if (captured_ != nullptr) return captured_->push_back(work);
    // A GPU reports a fault from whichever call comes next.
    if (!fault_.empty()) throw DeviceError(fault_);
    queue_.push_back(work);
    ++enqueued_;
    if (pace_ == Pace::earliest) run_until(enqueued_);
  }

  void run_until(std::size_t place) {
    for (; enqueued_ - queue_.size() < place; queue_.pop_front()) {
      try {
        if (fault_.empty()) queue_.front()();
      } catch (const DeviceError& error) {
        fault_ = error.what();
      }
    }
  }

  Pace pace_;
  DeviceProbe& probe_;
  std::unique_ptr<Device> cpu_ = cpu::create_device("", 1);
  Needs needs_;
  Memory device_memory_;
  Memory staging_memory_;
  std::deque<Work> queue_;
  std::size_t enqueued_ = 0;
  std::size_t last_fence_ = 0;
  std::size_t last_waited_ = 0;
  std::map<std::uint64_t, std::vector<Work>> graphs_;
  std::vector<Work>* captured_ = nullptr;
  const void* step_residual_ = nullptr;
  int step_rows_ = 0;
  int adapted_rows_ = 0;
  std::vector<int> windows_;
  PageUses cache_uses_;
  std::string fault_;
};

}  // namespace

DeviceTraits gpu_traits() { return plan_gpus({}, 0).devices.front()->traits(); }

std::unique_ptr<Device> create_deferred_device(Pace pace, DeviceProbe& probe) {
  return std::make_unique<DeferredDevice>(pace, probe);
}

}  // namespace tailrace
