// Times the CUDA ops at InternLM2-7B's shapes, or GLM-4-9B's, to show where a step's time goes.
//
//     time_ops [sm80|sm90] [glm] [dense|w8] [fp8] [kv8] [invariant] [sustained] < cases
//
// The weights are AWQ, or 16-bit with dense, or FP8 with w8. fp8 rounds the activations, and kv8 the KV cache. With
// sustained, a case runs for long enough to meet the GPU's power limit.
// A case is a line: qkv, output, gate_up, down, head, shortlist, shortlist_top_k (which reads the best 50) or
// shortlist_all (the worst case) and a number of rows; attention or layer and
// SEQUENCES ROWS_EACH LENGTH; greedy, top_k, top_p or unfiltered and a number of rows; or, for InternViT-300M,
// tower_layer, tower_qkv, tower_attention, tower_output, tower_up or tower_down and a number of tiles. Each runs as a
// CUDA graph over the weights of many layers, so that they come from memory and not from L2.
// latent and wide take the figures of attention, and time GLM-4.7-Flash's with both of its heads' projections, and that
// of Gemma 4 31B's full layers.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <map>
#include <numeric>
#include <random>
#include <sstream>

#include "base/error.h"
#include "base/half.h"
#include "base/memory_source.h"
#include "cuda/cuda_device.h"
#include "device/wide_attention.h"

namespace tailrace {
namespace {

constexpr int kLayers = 16;
constexpr int kHiddenSize = 4096;
constexpr int kGroupSize = 128;
constexpr int kMaxRows = 8192;
constexpr int kMaxSequences = 1024;
constexpr int kPages = 4096;
constexpr int kPagesAtOnce = kMaxRows / kPageTokens;
constexpr int kTowerHiddenSize = 1024;
constexpr int kTowerHeads = 16;
constexpr int kTileTokens = 1025;
constexpr int kMaxTiles = 13;
constexpr std::array kNoWindow{0};

struct DecoderShape {
  AttentionShape attention;
  int intermediate_size;
  int vocabulary;
};

constexpr DecoderShape kInternLm2{{kLayers, 32, 8, 128, DType::f16}, 14336, 92544};
constexpr DecoderShape kGlm4{{kLayers, 32, 2, 128, DType::f16}, 13696, 151552};
constexpr WideLayer kGemma4FullLayer{{.score_scale = 0.1F}, 32, 4, 512};

/// A short random pattern, repeated: real bits make the GPU draw its real power.
template <typename Draw>
std::vector<std::byte> random_bytes(std::size_t count, Draw draw) {
  std::mt19937 random(1);
  std::vector<decltype(draw(random))> pattern(100003);
  for (auto& value : pattern) value = draw(random);
  const std::span<const std::byte> repeated = std::as_bytes(std::span(pattern));
  std::vector<std::byte> bytes(count * sizeof(pattern[0]));
  for (std::size_t done = 0; done < bytes.size(); done += repeated.size()) {
    std::memcpy(bytes.data() + done, repeated.data(), std::min(repeated.size(), bytes.size() - done));
  }
  return bytes;
}

auto normal_floats(float mean, float spread) {
  return [=](std::mt19937& random) { return std::normal_distribution<float>(mean, spread)(random); };
}

auto normal_halves(float mean, float spread) {
  return [=](std::mt19937& random) { return float_to_f16(normal_floats(mean, spread)(random)); };
}

template <typename Draw>
StoredTensor random_tensor(DType type, const Shape& shape, Draw draw) {
  StoredTensor tensor{"random", nullptr, 0, type, shape};
  tensor.source = std::make_shared<MemorySource>(random_bytes(tensor.elements(), draw));
  return tensor;
}

/// The magnitudes of a normal distribution, whose spread is a seventh of the largest value.
std::uint8_t normal_e4m3(std::mt19937& random) {
  const std::uint16_t half = float_to_f16(std::clamp(normal_floats(0, 64)(random), -448.0F, 448.0F) / 256);
  return (half >> 8U & 0x80U) | (half >> 7U & 0x7fU);
}

MatrixSource random_matrix(int outputs, int inputs, WeightFormat format = WeightFormat::dense, bool gated = false) {
  auto stored = std::make_shared<StoredMatrix>();
  stored->outputs = outputs;
  stored->inputs = inputs;
  stored->format = format;
  if (format == WeightFormat::dense) {
    stored->weight = random_tensor(DType::f16, {outputs, inputs}, normal_halves(0, 0.01F));
  } else if (format == WeightFormat::fp8) {
    stored->group_size = kGroupSize;
    stored->scale_inputs = inputs;
    stored->weight = random_tensor(DType::f8_e4m3, {outputs, inputs}, normal_e4m3);
    stored->scales = random_tensor(DType::f32, {outputs, 1}, normal_floats(2e-4F, 2e-5F));
  } else {
    const int groups = inputs / kGroupSize;
    const auto any_nibbles = [](std::mt19937& random) { return static_cast<std::uint32_t>(random()); };
    const auto central_nibbles = [&](std::mt19937& random) {
      return 0x77777777U + (any_nibbles(random) & 0x11111111U);
    };
    stored->group_size = kGroupSize;
    stored->weight = random_tensor(DType::i32, {inputs, outputs / 8}, any_nibbles);
    stored->zeros = random_tensor(DType::i32, {groups, outputs / 8}, central_nibbles);
    stored->scales = random_tensor(DType::f16, {groups, outputs}, normal_halves(0.003F, 0.0005F));
  }
  return {{{stored, 0, outputs}}, gated};
}

MatrixSource head_matrix(int vocabulary) {
  MatrixSource head = random_matrix(vocabulary, kHiddenSize);
  head.shortlisted = true;
  return head;
}

MatrixSource tower_matrix(int outputs, int inputs) {
  auto stored = std::make_shared<StoredMatrix>(*random_matrix(outputs, inputs).slices.front().stored);
  stored->bias = random_tensor(DType::f32, {outputs}, normal_floats(0, 0.1F));
  return {{{stored, 0, outputs}}};
}

Rows reshaped(const Rows& buffer, int count, int width) {
  const Rows rows{buffer.data, buffer.type, count, width};
  if (count < 1 || rows.bytes() > buffer.bytes())
    throw InvalidArgumentError(concat("There is no room for ", count, " rows."));
  return rows;
}

class Bench {
 public:
  Bench(const std::string& kernel_path, const DecoderShape& shape, WeightFormat format, const Numerics& numerics,
        double microseconds)
      : device_(cuda::create_device(0, kernel_path, {})), microseconds_(microseconds) {
    const std::map<std::string, MatrixSource> sources{
        {"qkv", random_matrix(shape.attention.qkv_width(), kHiddenSize, format)},
        {"output", random_matrix(kHiddenSize, kHiddenSize, format)},
        {"gate_up", random_matrix(2 * shape.intermediate_size, kHiddenSize, format, true)},
        {"down", random_matrix(kHiddenSize, shape.intermediate_size, format)},
        {"head", head_matrix(shape.vocabulary)},
        {"tower_qkv", tower_matrix(3 * kTowerHiddenSize, kTowerHiddenSize)},
        {"tower_output", tower_matrix(kTowerHiddenSize, kTowerHiddenSize)},
        {"tower_up", tower_matrix(4 * kTowerHiddenSize, kTowerHiddenSize)},
        {"tower_down", tower_matrix(kTowerHiddenSize, 4 * kTowerHiddenSize)}};
    const auto loader = device_->create_loader();
    Needs needs{kMaxRows, kMaxSequences, kMaxSequences, shape.vocabulary, shape.attention, {}};
    needs.attention.numerics = numerics;
    needs.draft_rows = kMaxDraftRows;
    needs.span_head_dim = kTowerHiddenSize / kTowerHeads;
    for (const auto& [name, source] : sources) {
      for (int layer = 0; layer < (name == "head" ? 1 : kLayers); ++layer) {
        matrices_[name].push_back(loader->add_matrix(source, DType::f16));
        needs.matrices.push_back({matrices_[name].back().get(), name == "head" ? kMaxSequences : kMaxRows});
      }
    }
    norm_ = {loader->add_vector(random_tensor(DType::f32, {kHiddenSize}, normal_floats(1, 0.1F))), 1e-5F};
    const auto tower_vector = [&](float mean) {
      return loader->add_vector(random_tensor(DType::f32, {kTowerHiddenSize}, normal_floats(mean, 0.01F)));
    };
    tower_norm_ = {tower_vector(1), 1e-6F, tower_vector(0)};
    layer_scale_ = tower_vector(0.1F);
    add_wide_layers(*loader, needs);
    loader->load({});
    device_->reserve(needs);
    attention_ = needs.attention;
    residual_ = random_rows(DType::f32, kMaxRows, kHiddenSize);
    qkv_ = random_rows(DType::f16, kMaxRows, shape.attention.qkv_width());
    attended_ = random_rows(DType::f16, kMaxRows, kHiddenSize);
    gated_ = random_rows(DType::f16, kMaxRows, shape.intermediate_size);
    logits_ = random_rows(DType::f32, kMaxSequences, shape.vocabulary);
    rope_ = {RopePairing::half_split, shape.attention.head_dim,
             on_gpu(std::vector<float>(shape.attention.head_dim / 2, 0.01F))};
  }

  /// Microseconds for one case.
  double run(const std::string& name, int count, int rows_each, int length) {
    if (name == "tower_layer") {
      return time([&](int layer) {
        for (const char* part : {"tower_qkv", "tower_attention", "tower_output", "tower_up", "tower_down"})
          run_tower(part, layer, count);
      });
    }
    if (name == "tower_attention" || (name.starts_with("tower_") && matrices_.contains(name)))
      return time([&](int layer) { run_tower(name, layer, count); });
    if (matrices_.contains(name)) return time([&](int layer) { multiply(name, layer, count); });
    if (name == "shortlist") return time_shortlist(count, 1);
    if (name == "shortlist_top_k") return time_shortlist(count, 50);
    if (name == "shortlist_all") return time_shortlist(count, 0);
    if (name == "latent" || name == "wide") return time_wide(name == "latent", count, rows_each, length);
    if (name != "attention" && name != "layer") return time_sampling(name, count);
    const Batch batch = make_batch(count, rows_each, length);
    grow_cache(count * ceil_div(length, kPageTokens));
    device_->plan_attention(batch, *cache_, rope_, kNoWindow);
    if (name == "attention") return time([&](int layer) { attend(batch, layer); });
    return time([&](int layer) {
      multiply("qkv", layer, batch.row_count);
      attend(batch, layer);
      for (const char* matrix : {"output", "gate_up", "down"}) multiply(matrix, layer, batch.row_count);
    });
  }

 private:
  template <typename Element>
  Element* on_gpu(const std::vector<Element>& values) {
    std::byte* memory = buffers_.emplace_back(device_->allocate(values.size() * sizeof(Element))).get();
    device_->upload(memory, values.data(), values.size() * sizeof(Element));
    finish();
    return reinterpret_cast<Element*>(memory);
  }

  Rows random_rows(DType type, int count, int width) {
    const std::size_t values = static_cast<std::size_t>(count) * width;
    return {on_gpu(type == DType::f32 ? random_bytes(values, normal_floats(0, 3))
                                      : random_bytes(values, normal_halves(0, 1))),
            type, count, width};
  }

  Batch make_batch(int count, int rows_each, int length, int first_page = 0, int most_pages = kPages) {
    const int pages_each = ceil_div(length, kPageTokens);
    if (count < 1 || count > kMaxSequences || rows_each < 1 || rows_each > std::min(length, kMaxRows / count) ||
        pages_each > most_pages / count) {
      throw InvalidArgumentError(concat("A case has at most ", kMaxSequences, " sequences, ", kMaxRows, " rows and ",
                                        most_pages * kPageTokens, " keys."));
    }
    std::vector<BatchRow> rows;
    std::vector<BatchSequence> sequences;
    std::vector<std::int32_t> pages(static_cast<std::size_t>(count) * pages_each);
    std::iota(pages.begin(), pages.end(), first_page);
    for (int sequence = 0; sequence < count; ++sequence) {
      sequences.push_back({sequence * rows_each, rows_each, length, sequence * pages_each});
      for (int position = length - rows_each; position < length; ++position) rows.push_back({0, position, sequence});
    }
    Batch batch;
    batch.row_count = count * rows_each;
    batch.sequence_count = count;
    if (rows_each == 1 || (rows_each <= kMaxDrafts + 1 && batch.row_count <= kMaxDraftRows)) {
      batch.decode_count = count;
      batch.decode_width = rows_each;
    }
    batch.rows = on_gpu(rows);
    batch.sequences = on_gpu(sequences);
    batch.pages = on_gpu(pages);
    return batch;
  }

  /// To at least so many pages, all filled.
  void grow_cache(int pages) {
    if (cache_ && cache_->pages() >= pages) return;
    cache_.reset();
    cache_ = device_->create_cache(attention_, round_up(pages, kPagesAtOnce));
    for (int page = 0; page < pages; page += kPagesAtOnce) {
      const Batch batch = make_batch(1, kMaxRows, kMaxRows, page);
      device_->plan_attention(batch, *cache_, rope_, kNoWindow);
      for (int layer = 0; layer < kLayers; ++layer) attend(batch, layer);
    }
  }

  void attend(const Batch& batch, int layer) {
    device_->attend_paged(qkv_.slice(0, batch.row_count), batch, *cache_, {.layer = layer}, rope_,
                          attended_.slice(0, batch.row_count));
  }

  void add_wide_layers(WeightLoader& loader, Needs& needs) {
    const MatrixSource key_up = random_matrix(512, 192);
    const MatrixSource value_up = random_matrix(256, 512);
    const Norm norm{loader.add_vector(random_tensor(DType::f32, {512}, normal_floats(1, 0.1F))), 1e-6F};
    for (LatentLayer& layer : latent_layers_) {
      layer = {{{.score_scale = 0.25F}, 20, 1, 576, 512}, norm, {}, {}};
      for (int head = 0; head < 20; ++head) layer.key_ups.push_back(loader.add_matrix(key_up, DType::f16));
      for (int head = 0; head < 20; ++head) layer.value_ups.push_back(loader.add_matrix(value_up, DType::f16));
    }
    needs.wide_layers = {latent_layers_.data(), &kGemma4FullLayer};
  }

  double time_wide(bool is_latent, int count, int rows_each, int length) {
    constexpr int kMostPages = 1 << 14;
    const Batch timed = make_batch(count, rows_each, length, 0, kMostPages);
    const int pages = round_up(count * ceil_div(length, kPageTokens), kPagesAtOnce);
    const int layers = std::clamp(kMostPages / 4 / pages, 1, kLayers);
    const auto cache = device_->create_cache(
        {layers, 0, is_latent ? 1 : 8, is_latent ? 288 : 256, DType::f16, attention_.numerics}, pages);
    if (wide_rows_[0].count == 0) {
      for (Rows& rows : wide_rows_) rows = random_rows(DType::f16, kMaxRows, 36 * 512);
    }
    const Vector* norm = latent_layers_[0].norm.weight.get();
    const Rope rope{.dimensions = is_latent ? 64 : 512,
                    .frequencies = on_gpu(std::vector(256, 0.01F)),
                    .norms = {norm, norm, 1e-6F, true}};
    const auto attend_wide = [&](const Batch& batch, int index) {
      const auto rows = [&](int buffer, int width) { return reshaped(wide_rows_[buffer], batch.row_count, width); };
      LatentLayer& latent = latent_layers_[index];
      WideLayer wide = kGemma4FullLayer;
      latent.paged.layer = wide.paged.layer = index % layers;
      if (!is_latent)
        return device_->wide_ops().attend(rows(0, 36 * 512), batch, *cache, wide, rope, rows(1, 32 * 512));
      device_->wide_ops().attend_latent(
          {rows(0, 20 * 256), reshaped(residual_, batch.row_count, 576), rows(1, latent.scratch_width())}, batch,
          *cache, latent, rope, reshaped(gated_, batch.row_count, 20 * 256));
    };
    for (int page = 0; page < pages; page += kPagesAtOnce) {
      const Batch batch = make_batch(kPagesAtOnce, kPageTokens, kPageTokens, page);
      for (int layer = 0; layer < layers; ++layer) attend_wide(batch, layer);
    }
    return time([&](int layer) { attend_wide(timed, layer); });
  }

  void multiply(const std::string& name, int layer, int rows, const SampleRow* samples = nullptr) {
    const bool accumulates = name == "output" || name == "down";
    const Rows& input = name == "output" ? attended_ : name == "down" ? gated_ : residual_;
    const Rows& output = accumulates ? residual_ : name == "qkv" ? qkv_ : name == "head" ? logits_ : gated_;
    if (rows > output.count) throw InvalidArgumentError(concat(name, " takes at most ", output.count, " rows."));
    const auto& layers = matrices_.at(name);
    device_->linear(input.slice(0, rows), *layers[layer % layers.size()], output.slice(0, rows),
                    {.norm = accumulates ? nullptr : &norm_,
                     .accumulate = accumulates,
                     .samples = samples,
                     .may_round_input = true});
  }

  void run_tower(const std::string& name, int layer, int tiles) {
    if (tiles > kMaxTiles) throw InvalidArgumentError(concat("A case has at most ", kMaxTiles, " tiles."));
    const int rows = tiles * kTileTokens;
    const Rows residual = reshaped(residual_, rows, kTowerHiddenSize);
    const Rows qkv = reshaped(gated_, rows, 3 * kTowerHiddenSize);
    const Rows attended = reshaped(attended_, rows, kTowerHiddenSize);
    const Rows widened = reshaped(gated_, rows, 4 * kTowerHiddenSize);
    if (name == "tower_attention")
      return device_->attend_spans(qkv, {{{0, kTileTokens, tiles}}}, kTowerHeads, attended);
    const Matrix& matrix = *matrices_.at(name)[layer];
    if (name == "tower_qkv") return device_->linear(residual, matrix, qkv, {.norm = &tower_norm_});
    if (name == "tower_up")
      return device_->linear(residual, matrix, widened, {.norm = &tower_norm_, .activation = Activation::gelu});
    device_->linear(name == "tower_down" ? widened : attended, matrix, residual,
                    {.accumulate = true, .output_scale = layer_scale_.get()});
  }

  double time_shortlist(int rows, int reads_best) {
    const SampleRow* samples = on_gpu(std::vector(std::max(rows, 1), SampleRow{.reads_best = reads_best}));
    return time([&](int) { multiply("head", 0, rows, samples); });
  }

  double time_sampling(const std::string& name, int rows) {
    const std::map<std::string, SampleRow> kinds{{"greedy", {}},
                                                 {"top_k", {.top_k = 40, .temperature = 0.8F, .top_p = 0.8F}},
                                                 {"top_p", {.temperature = 0.8F, .top_p = 0.8F}},
                                                 {"unfiltered", {.temperature = 0.8F}}};
    if (!kinds.contains(name) || rows > kMaxSequences)
      throw InvalidArgumentError(concat("There is no case ", name, " ", rows, "."));
    const Sampling sampling{on_gpu(std::vector(rows, kinds.at(name))), nullptr,
                            on_gpu(std::vector<TokenLogprob>(rows))};
    return time([&](int) { device_->sample(logits_.slice(0, rows), {}, sampling); });
  }

  void finish() {
    fence_->record();
    fence_->wait();
  }

  template <typename Layer>
  double time(Layer layer) {
    const std::uint64_t key = ++cases_;
    const auto run_graph = [&](int times) {
      const auto start = std::chrono::steady_clock::now();
      for (int turn = 0; turn < times; ++turn) {
        device_->run_graph(key, [&] {
          for (int index = 0; index < 2 * kLayers; ++index) layer(index % kLayers);
        });
      }
      finish();
      const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
      return elapsed.count() / times;
    };
    run_graph(1);
    const int times = 1 + static_cast<int>(microseconds_ / run_graph(1));
    run_graph(times);
    return run_graph(times) / (2 * kLayers);
  }

  std::unique_ptr<Device> device_;
  double microseconds_;
  std::unique_ptr<Fence> fence_ = device_->create_fence();
  std::vector<Buffer> buffers_;
  std::map<std::string, std::vector<std::shared_ptr<const Matrix>>> matrices_;
  AttentionShape attention_;
  std::unique_ptr<KvCache> cache_;
  std::array<LatentLayer, kLayers> latent_layers_;
  std::array<Rows, 2> wide_rows_;
  Norm norm_;
  Norm tower_norm_;
  std::shared_ptr<const Vector> layer_scale_;
  Rope rope_;
  Rows residual_;
  Rows qkv_;
  Rows attended_;
  Rows gated_;
  Rows logits_;
  std::uint64_t cases_ = 0;
};

}  // namespace
}  // namespace tailrace

int main(int count, char** arguments) try {
  const auto has = [&](std::string_view word) {
    return std::find(arguments, arguments + count, word) != arguments + count;
  };
  using enum tailrace::WeightFormat;
  tailrace::Bench bench(
      count > 1 ? arguments[1] : "", has("glm") ? tailrace::kGlm4 : tailrace::kInternLm2,
      has("dense") ? dense
      : has("w8")  ? fp8
                   : awq,
      {.cache_bits = has("kv8") ? 8 : 16, .fp8_activations = has("fp8"), .batch_invariant = has("invariant")},
      has("sustained") ? 150e3 : 15e3);
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    std::string name;
    int size = 1;
    int rows_each = 1;
    int length = 1;
    if (!(words >> name >> size)) continue;
    words >> rows_each >> length;
    std::printf("%-28s %9.2f us\n", line.c_str(), bench.run(name, size, rows_each, length));
    std::fflush(stdout);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
