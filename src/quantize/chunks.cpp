#include "quantize/chunks.h"

#include <limits>
#include <memory>
#include <numeric>
#include <optional>
#include <utility>

#include "engine/requests/rope_positions.h"
#include "layers/vision/image_encoder.h"

namespace tailrace {
namespace {

/// Enough to keep a GPU busy. A longer sample is a chunk of its own.
constexpr int kChunkRows = 2048;
/// Each sample of a chunk has a recurrent state, of megabytes.
constexpr int kChunkSamples = 128;
constexpr int kTilesAtOnce = 4;

int length_of(const CalibrationSample& sample) { return static_cast<int>(sample.tokens.size()); }
int tiles_in(const PictureTile& tile) { return static_cast<int>(tile.grid.tiles()); }

/// Encodes one chunk's pictures at a time, into one table.
class Pictures {
 public:
  Pictures(Workbench& bench, const Placement& placement, const VisionSpec& vision, const ChunkPlan& plan,
           WeightLoader& loader)
      : bench_(bench), placement_(placement), layout_(vision.layout()), encoder_(vision, {bench.device(), loader}) {
    limits_ = {.rows = layout_.tile_rows(), .batch = kTilesAtOnce};
    for (const auto& samples : plan.chunks) {
      int slots = 0;
      for (const CalibrationSample& sample : samples) {
        for (const ImageSpan& image : sample.images) {
          int tiles = 0;
          for (const PictureTile& tile : tiles_of(*image.picture, layout_)) tiles += tiles_in(tile);
          if (layout_.whole) limits_.batch = std::max(limits_.batch, tiles);
          slots += tiles;
          limits_.picture_area = std::max(limits_.picture_area, tiles);
        }
      }
      limits_.slots = std::max(limits_.slots, slots);
    }
  }

  void declare(Needs& needs) const { encoder_.declare(needs, limits_); }

  void allocate(int width) {
    table_ = bench_.panel(kSeparatorRows + limits_.slots * limits_.rows, width);
    staging_ = bench_.device().allocate_staging(encoder_.input_bytes(limits_));
    encoder_.allocate(placement_, limits_, table());
  }

  const ImageLayout& layout() const { return layout_; }
  Rows table() const { return {table_.data, DType::f32, table_.rows, table_.columns}; }
  void begin_chunk() { next_slot_ = 0; }

  /// Of the chunk's pictures.
  std::vector<std::vector<float>> deepstack() const {
    std::vector<std::vector<float>> levels;
    if (next_slot_ == 0) return levels;
    for (const Rows& level : encoder_.deepstack_tables()) {
      levels.push_back(bench_.read(Panel::of(level).row_span(0, kSeparatorRows + next_slot_ * limits_.rows)));
    }
    return levels;
  }

  /// Points the picture's `rows` at its features.
  void add(const Picture& picture, BatchRow* rows) {
    const TileGrid grid = layout_.grid_of(picture.width(), picture.height());
    std::vector<std::int32_t> table_rows(layout_.rows(grid));
    layout_.arrange(grid, next_slot_, table_rows);
    const auto together = static_cast<int>(layout_.rows_seen_together(grid));
    for (int row = 0; row < std::ssize(table_rows); ++row) {
      if (table_rows[row] < 0) continue;
      rows[row].embedding_row = table_rows[row];
      rows[row].adapter = kImageAdapter;
      rows[row].sees_ahead = together - 1 - row % together;
    }
    std::vector<TileTask> tasks;
    for (const PictureTile& tile : tiles_of(picture, layout_)) {
      tasks.push_back({tile, std::exchange(next_slot_, next_slot_ + tiles_in(tile))});
    }
    for (std::size_t first = 0; first < tasks.size(); first += kTilesAtOnce) {
      bench_.poll();
      encoder_.encode({&tasks[first], std::min<std::size_t>(kTilesAtOnce, tasks.size() - first)}, staging_.get());
      bench_.finish();
    }
  }

 private:
  Workbench& bench_;
  Placement placement_;
  ImageLayout layout_;
  ImageEncoder encoder_;
  TileLimits limits_;
  OwnedPanel table_;
  Buffer staging_;
  int next_slot_ = 0;
};

SampleChunk make_chunk(Workbench& bench, std::span<const CalibrationSample> samples, const DecoderSpec& decoder,
                       std::optional<Pictures>& pictures) {
  SampleChunk chunk;
  std::vector<BatchRow> rows;
  std::vector<BatchSequence> sequences;
  std::vector<std::int32_t> pages;
  if (pictures) pictures->begin_chunk();
  for (const CalibrationSample& sample : samples) {
    const int length = length_of(sample);
    const auto first_row = static_cast<int>(rows.size());
    const auto sequence = static_cast<int>(sequences.size());
    sequences.push_back({first_row,
                         length,
                         length,
                         static_cast<int>(pages.size()),
                         decoder.rope.log2_stretch(length),
                         {.state = sequence, .source = sequence}});
    pages.resize(pages.size() + ceil_div(length, kPageTokens));
    const RopePositions positions = pictures ? RopePositions(sample.images, pictures->layout()) : RopePositions();
    for (int index = 0; index < length; ++index) {
      positions.place(rows.emplace_back(BatchRow{sample.tokens[index], index, sequence}));
    }
    for (const ImageSpan& image : sample.images) pictures->add(*image.picture, &rows[first_row + image.first_token]);
  }
  if (pictures) chunk.deepstack = pictures->deepstack();
  chunk.lora = find_lora_rows(rows, !decoder.lora.image.pairs.empty());
  std::iota(pages.begin(), pages.end(), 0);
  const auto upload = [&](const auto& elements) {
    const auto copy = bench.upload(elements);
    chunk.memory.push_back(copy.memory);
    return copy.data();
  };
  chunk.batch.row_count = static_cast<int>(rows.size());
  chunk.batch.sequence_count = static_cast<int>(sequences.size());
  chunk.batch.rows = upload(rows);
  chunk.batch.sequences = upload(sequences);
  chunk.batch.pages = upload(pages);
  return chunk;
}

bool has_images(const ChunkPlan& plan) {
  return std::ranges::any_of(plan.chunks, [](const auto& samples) {
    return std::ranges::any_of(samples, [](const CalibrationSample& sample) { return !sample.images.empty(); });
  });
}

}  // namespace

ChunkPlan::ChunkPlan(std::span<const CalibrationSample> samples) {
  while (!samples.empty()) {
    int own_rows = 0;
    int own_pages = 0;
    int count = 0;
    const auto most = std::min<std::ptrdiff_t>(std::ssize(samples), kChunkSamples);
    for (; count < most && (count == 0 || own_rows + length_of(samples[count]) <= kChunkRows); ++count) {
      own_rows += length_of(samples[count]);
      own_pages += ceil_div(length_of(samples[count]), kPageTokens);
    }
    if (own_rows > std::numeric_limits<int>::max() - total_rows) {
      throw InvalidArgumentError("The calibration samples have over 2^31 tokens. Use fewer or shorter ones.");
    }
    chunks.push_back(samples.first(count));
    samples = samples.subspan(count);
    total_rows += own_rows;
    rows = std::max(rows, own_rows);
    sequences = std::max(sequences, count);
    pages = std::max(pages, own_pages);
  }
}

Needs chunk_needs(const ChunkPlan& plan, const DecoderSpec& decoder) {
  Needs needs{plan.rows, plan.sequences, 1, decoder.shape.vocabulary};
  for (const SublayerSpec* sublayer : decoder.sublayers()) {
    if (const std::optional<CacheSpec> cache = sublayer->cache()) {
      needs.attention = {1, cache->heads.query_heads, cache->heads.kv_heads, cache->heads.head_dim,
                         decoder.compute_type};
    }
  }
  return needs;
}

std::vector<SampleChunk> embed_samples(Workbench& bench, const Placement& placement, const Model& model,
                                       const ChunkPlan& plan, const Rows& residual) {
  Device& device = bench.device();
  const auto loader = device.create_loader();
  const auto table = loader->add_matrix(model.decoder.embeddings, model.decoder.compute_type);
  std::optional<Pictures> pictures;
  Needs needs = chunk_needs(plan, model.decoder);
  if (has_images(plan)) pictures.emplace(bench, placement, model.vision.value(), plan, *loader).declare(needs);
  loader->load([&](std::uint64_t, std::uint64_t) { bench.poll(); });
  device.reserve(needs);
  if (pictures) pictures->allocate(residual.width);

  const auto page_tokens = bench.array<std::int32_t>(static_cast<std::size_t>(plan.pages) * kPageTokens);
  std::vector<SampleChunk> chunks;
  int first_row = 0;
  for (const auto& samples : plan.chunks) {
    SampleChunk& chunk = chunks.emplace_back(make_chunk(bench, samples, model.decoder, pictures));
    chunk.first_row = std::exchange(first_row, first_row + chunk.batch.row_count);
    Batch batch = chunk.batch;
    batch.page_tokens = page_tokens.data();
    if (pictures) batch.embeddings = pictures->table();
    device.embed(*table, 0, batch, chunk.of(residual));
  }
  bench.finish();
  return chunks;
}

}  // namespace tailrace
