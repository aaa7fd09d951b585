// The ops of models that read whole texts and give a vector for each: embedders, rerankers and classifiers.
#pragma once

#include <cstdint>

#include "device/device.h"

namespace tailrace {

/// One text among a step's rows. The last three figures count from its first token.
struct PackedText {
  std::int32_t first_row = 0;
  std::int32_t rows = 0;
  /// Where the second text of a pair starts. From here on, tokens have type 1.
  std::int32_t second_start = 0;
  /// The tokens that are pooled, of which there is at least one.
  std::int32_t first_pooled = 0;
  std::int32_t end_pooled = 0;
};

inline constexpr int kTextTileQueries = 128;

/// Up to kTextTileQueries of a text's queries.
struct TextTile {
  std::int32_t first_row = 0;
  std::int32_t rows = 0;
  std::int32_t first_query = 0;
};

/// Texts that follow one another with no padding. Pointers are to device memory.
struct PackedTexts {
  const PackedText* texts = nullptr;
  int count = 0;
  /// They cover all the rows. The first `long_tiles` are those of texts that have several.
  const TextTile* tiles = nullptr;
  int tile_count = 0;
  int long_tiles = 0;
};

enum class Pooling : std::uint8_t {
  first,
  last,
  mean,
  /// The sum over the square root of the count.
  root_mean,
  /// Token i of the text has the weight i + 1.
  weighted_mean,
  max,
};

enum class HeadActivation : std::uint8_t { none, tanh, relu, gelu, sigmoid };

/// activation(weight * input + bias), in f32 throughout.
struct HeadLayer {
  /// [outputs, inputs].
  std::shared_ptr<const Vector> weight;
  /// May be null.
  std::shared_ptr<const Vector> bias;
  HeadActivation activation = HeadActivation::none;
  /// The input, which is as wide as the result, is then added.
  bool adds_input = false;
};

/// The widest rows that `add_and_normalize` takes.
inline constexpr int kMostEncoderWidth = 4096;

/// Whether `attend` has kernels for heads of this size in 16-bit rows.
constexpr bool has_16_bit_text_attention(int head_dim) { return head_dim == 32 || head_dim == 64; }

/// They follow the rules of `Device`'s ops.
class EncoderOps {
 public:
  virtual ~EncoderOps() = default;

  /// Each row of the f32 `residual` gains its position's row of `positions` and its type's row of `types`. `rows` is
  /// device memory, and names each row's text as its sequence.
  virtual void add_places(const Vector& positions, const Vector& types, const BatchRow* rows, const PackedTexts& texts,
                          const Rows& residual) = 0;

  /// The f32 `residual` becomes the LayerNorm of itself plus `term`, and so does `rounded`. Those two have the
  /// activation type. `term` may have no rows, and where that type is f32, `rounded` is the residual itself.
  virtual void add_and_normalize(const Rows& term, const Norm& norm, const Rows& residual, const Rows& rounded) = 0;

  /// As `Device::attend_spans`, within each text.
  virtual void attend(const Rows& qkv, const PackedTexts& texts, int heads, const Rows& output) = 0;

  /// Writes a row for each text to the columns of `pooled` from `first_column` on. All are f32.
  virtual void pool(const Rows& rows, const PackedTexts& texts, Pooling pooling, const Rows& pooled,
                    int first_column) = 0;

  /// Both are f32, of any width.
  virtual void project(const Rows& input, const HeadLayer& layer, const Rows& output) = 0;
};

}  // namespace tailrace
