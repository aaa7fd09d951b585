#include "engine/deferred_device.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <span>

#include "base/arithmetic.h"
#include "base/error.h"
#include "cpu/cpu_device.h"

namespace tailrace {
namespace {

void require(bool condition, const char* breach) {
  if (!condition) throw DeviceError(concat("Breach of the device's contract: ", breach));
}

class DeferredDevice final : public Device {
 public:
  DeferredDevice(Pace pace, DeviceProbe& probe) : pace_(pace), probe_(probe) {}
  ~DeferredDevice() override { probe_.destroyed = true; }

  std::string description() const override { return "deferred device"; }
  bool is_asynchronous() const override { return true; }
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
  std::shared_ptr<AdapterOps> create_adapter_ops() override { throw DeviceError("No adapter runs here."); }
  std::shared_ptr<ExpertOps> create_expert_ops() override { throw DeviceError("No expert runs here."); }
  std::shared_ptr<GridOps> create_grid_ops() override { throw DeviceError("No grid of patches runs here."); }
  std::size_t page_bytes(const AttentionShape& shape) const override { return cpu_->page_bytes(shape); }
  std::unique_ptr<KvCache> create_cache(const AttentionShape& shape, int pages) override {
    probe_.bytes_allocated += page_bytes(shape) * pages;
    return cpu_->create_cache(shape, pages);
  }
  std::size_t workspace_bytes(const Needs& limits) const override { return cpu_->workspace_bytes(limits); }
  void reserve(const Needs& limits) override {
    probe_.bytes_allocated += workspace_bytes(limits);
    limits_ = limits;
    cpu_->reserve(limits);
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
    const auto [recording, is_new] = recordings_.try_emplace(key);
    if (is_new) {
      recording_ = &recording->second;
      enqueue_ops();
      recording_ = nullptr;
    }
    ++probe_.replays;
    for (const Work& work : recording->second) enqueue(work);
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
  void normalize(const Rows& input, const Norm& norm, const Rows& output) override {
    enqueue([=, this] { cpu_->normalize(input, norm, output); });
  }
  void normalize_columns(const Rows& rows, int first_column, int columns, const Norm& norm) override {
    enqueue([=, this] { cpu_->normalize_columns(rows, first_column, columns, norm); });
  }
  void fill_rows(const Vector& vector, const Rows& rows) override {
    enqueue([=, this, &vector] { cpu_->fill_rows(vector, rows); });
  }
  void select_adapter_rows(const Rows& rows, const BatchRow* batch_rows, int adapter, float scale) override {
    check_on_device(batch_rows, rows.count);
    probe_.adapted_rows += rows.count;
    enqueue([=, this] { cpu_->select_adapter_rows(rows, batch_rows, adapter, scale); });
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
  void attend_spans(const Rows& qkv, int tokens, int heads, const Rows& output) override {
    enqueue([=, this] { cpu_->attend_spans(qkv, tokens, heads, output); });
  }
  void linear(const Rows& input, const Matrix& matrix, const Rows& output, const LinearOptions& options) override {
    check_product(input, matrix, output, options);
    enqueue([=, this, &matrix] { cpu_->linear(input, matrix, output, options); });
  }
  void plan_attention(const Batch& batch, const KvCache& cache, const Rope& rope) override {
    enqueue([=, this, &cache] { cpu_->plan_attention(batch, cache, rope); });
  }
  void attend(const Rows& qkv, const Batch& batch, KvCache& cache, int layer, const Rope& rope,
              const Rows& output) override {
    enqueue([=, this, &cache] { cpu_->attend(qkv, batch, cache, layer, rope, output); });
  }
  void sample(const Rows& logits, const Batch& batch, const Sampling& sampling) override {
    require(logits.count <= limits_.sample_rows, "more rows of logits than were reserved");
    check_on_device(sampling.rows, logits.count);
    check_on_device(sampling.chosen, logits.count);
    enqueue([=, this] {
      for (const SampleRow& row : std::span(sampling.rows, logits.count)) {
        check_on_device(sampling.biases + row.first_bias, row.bias_count);
        check_on_device(sampling.top_logprobs + row.first_top, row.top_count);
        const std::ptrdiff_t words = ceil_div(logits.width, 32);
        if (row.mask >= 0) check_on_device(sampling.masks + row.mask * words, words);
        if (row.slot >= 0) check_on_device(batch.slot_tokens + row.slot, 1);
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
      require(device_.recording_ == nullptr, "a fence in a recording");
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
    require(recording_ == nullptr, "a copy in a recording");
    require(holds(device_memory_, device_memory, bytes), "a copy overruns device memory");
    require(!holds(device_memory_, host_memory, 1), "a copy's host side is on the device");
    require(!holds(staging_memory_, host_memory, 1) || holds(staging_memory_, host_memory, bytes),
            "a copy overruns staging memory");
  }

  void check_product(const Rows& input, const Matrix& matrix, const Rows& output, const LinearOptions& options) const {
    const auto covers = [&](const MatrixUse& use) { return use.matrix == &matrix && use.rows >= input.count; };
    require(std::any_of(limits_.matrices.begin(), limits_.matrices.end(), covers), "a product was not reserved");
    for (const Rows* rows : {&input, &output, &options.addend, &options.up_addend}) {
      if (rows->data == nullptr) continue;
      require(rows->count == input.count && rows->width == (rows == &input ? matrix.inputs() : matrix.outputs()),
              "a product's rows have the wrong shape");
      check_on_device(static_cast<const std::byte*>(rows->data), rows->bytes());
    }
  }

  void check_batch(const Batch& batch) {
    require(batch.row_count <= limits_.rows && batch.sequence_count <= limits_.sequences, "a step beyond the limits");
    check_on_device(batch.rows, batch.row_count);
    check_on_device(batch.sequences, batch.sequence_count);
    std::multiset<std::int32_t> read;
    std::set<std::int32_t> written;
    step_rows_ = 0;
    for (int index = 0; index < batch.sequence_count; ++index) {
      const BatchSequence& sequence = batch.sequences[index];
      require((sequence.rows == 1) == (index < batch.decode_count), "one-row sequences do not lead");
      require(sequence.first_row == step_rows_, "rows are out of order");
      step_rows_ += sequence.rows;
      probe_.padding_rows += sequence.length == 0 ? 1 : 0;
      for (const BatchRow& row : std::span(batch.rows + sequence.first_row, sequence.rows)) {
        const std::int32_t token = row.token < 0 ? batch.slot_tokens[pending_token(row.token)] : row.token;
        require(token >= 0 && token < limits_.vocabulary, "a token is out of range");
        require(row.sequence == index && row.embedding_row < batch.embeddings.count, "a row points astray");
      }
      const int pages = ceil_div(sequence.length, kPageTokens);
      check_on_device(batch.pages + sequence.first_page, pages);
      for (int place = 0; place < pages; ++place) {
        const std::int32_t page = batch.pages[sequence.first_page + place];
        check_on_device(batch.page_tokens + std::ptrdiff_t{page} * kPageTokens, kPageTokens);
        read.insert(page);
        if (place >= (sequence.length - sequence.rows) / kPageTokens) written.insert(page);
      }
    }
    require(step_rows_ == batch.row_count, "the rows do not add up");
    for (const std::int32_t page : written) require(read.count(page) == 1, "a page is written while another reads it");
  }

  void enqueue(const Work& work) {
    if (recording_ != nullptr) return recording_->push_back(work);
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
  Needs limits_;
  Memory device_memory_;
  Memory staging_memory_;
  std::deque<Work> queue_;
  std::size_t enqueued_ = 0;
  std::size_t last_fence_ = 0;
  std::size_t last_waited_ = 0;
  std::map<std::uint64_t, std::vector<Work>> recordings_;
  std::vector<Work>* recording_ = nullptr;
  const void* step_residual_ = nullptr;
  int step_rows_ = 0;
  std::string fault_;
};

}  // namespace

std::unique_ptr<Device> create_deferred_device(Pace pace, DeviceProbe& probe) {
  return std::make_unique<DeferredDevice>(pace, probe);
}

}  // namespace tailrace
