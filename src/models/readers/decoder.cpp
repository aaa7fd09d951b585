#include "models/readers/decoder.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "base/half.h"
#include "base/weight_formats.h"
#include "checkpoint/converted_source.h"
#include "checkpoint/matrices.h"

namespace tailrace {
namespace {

Extent times(const Extent& left, const Extent& right) {
  return {left.size * right.size, concat(left.formula, " * ", right.formula)};
}

/// In f32, since 16 bits would lose most of a small weight.
std::uint32_t one_more(const std::byte* weights, DType type, std::size_t index) {
  return std::bit_cast<std::uint32_t>(1 + load_float(weights, type, index));
}

std::string storage_of(const StoredMatrix& matrix) {
  if (matrix.format == WeightFormat::dense) return "unquantised";
  if (is_fp4(matrix.format)) return matrix.format == WeightFormat::mxfp4 ? "MXFP4" : "NVFP4";
  if (is_8_bit(matrix.format)) {
    return concat(matrix.format == WeightFormat::fp8 ? "FP8" : "int8", " with a scale for every ", matrix.scale_inputs,
                  " inputs");
  }
  return concat("quantised in groups of ", matrix.scale_inputs, " by ",
                matrix.format == WeightFormat::awq    ? "AWQ"
                : matrix.format == WeightFormat::gptq ? "GPTQ"
                                                      : "compressed-tensors");
}

}  // namespace

Extent read_extent(const Config& config, const std::string& key, int most, int usual) {
  return {config.integer(key, 1, most, usual > 0 && !config.is_null(key) ? std::optional(usual) : std::nullopt), key};
}

Extent DecoderSettings::query_width() const { return times(query_heads, head_dim); }

Extent DecoderSettings::kv_width() const { return times(kv_heads, head_dim); }

Extent DecoderSettings::qkv_width() const {
  return times(
      {query_heads.size + 2 * kv_heads.size, concat("(", query_heads.formula, " + 2 * ", kv_heads.formula, ")")},
      head_dim);
}

DecoderReader::DecoderReader(const DecoderSource& source, DecoderSettings settings)
    : source_(source), settings_(std::move(settings)) {
  if (settings_.query_heads.size % settings_.kv_heads.size != 0) {
    source.config.reject(settings_.kv_heads.formula, concat("should divide `", settings_.query_heads.formula,
                                                            "`, which is ", settings_.query_heads.size));
  }
  // Packed weights are sharded at heads, and a word holds eight outputs.
  if (settings_.head_dim.size % 8 != 0) {
    throw CheckpointError(concat(source.config.origin(), ": the head size, ", settings_.head_dim.formula, ", is ",
                                 settings_.head_dim.size, ", but should be a multiple of 8."));
  }
}

NormSpec DecoderReader::norm(const std::string& name, const Extent& width) const {
  const StoredTensor weight = source_.tensors.take_floats(concat(source_.prefix, name, ".weight"), {width});
  return {.weight = settings_.norms_add_one ? plus_one(weight) : weight,
          .epsilon = static_cast<float>(settings_.norm_epsilon),
          .stored_less_one = settings_.norms_add_one};
}

AttentionSpec DecoderReader::attention(int layer, MatrixSource qkv, MatrixSource output) const {
  return {.heads = {settings_.query_heads.size, settings_.kv_heads.size, settings_.head_dim.size},
          .qkv = std::move(qkv),
          .output = std::move(output),
          .window = settings_.windows.empty() ? 0 : settings_.windows[layer],
          .has_rope = !settings_.layers_without_rope.contains(layer),
          .query_growth = settings_.query_growth};
}

MatrixSource DecoderReader::from_residual(const std::string& name, const Extent& outputs, bool biased) const {
  return matrix(name, outputs, settings_.hidden_size, biased);
}

MatrixSource DecoderReader::to_residual(const std::string& name, const Extent& inputs, bool biased) const {
  return matrix(name, settings_.hidden_size, inputs, biased);
}

MatrixSource DecoderReader::matrix(const std::string& name, const Extent& outputs, const Extent& inputs,
                                   bool biased) const {
  return {{{take_matrix(source_.tensors, source_.prefix + name, outputs, inputs, biased), 0, outputs.size}}};
}

DecoderSpec DecoderReader::read_outer(const OuterNames& names) const {
  DecoderSpec spec;
  spec.shape = {settings_.vocabulary.size, settings_.hidden_size.size};
  spec.rope = settings_.rope;

  // A tied pair is stored under either name, or under both, and then may have been trained apart.
  const auto is_stored = [&](const std::string& name) {
    return std::ranges::any_of(std::array{".weight", ".qweight", ".weight_packed"}, [&](const char* part) {
      return source_.tensors.contains(concat(source_.prefix, name, part));
    });
  };
  const bool shared = settings_.tied_embeddings && is_stored(names.embeddings) != is_stored(names.head);
  spec.embeddings =
      from_residual(shared && is_stored(names.head) ? names.head : names.embeddings, settings_.vocabulary, false);
  if (const StoredMatrix& table = *spec.embeddings.slices.front().stored; table.format != WeightFormat::dense) {
    throw tensor_error(table.weight, "is quantised, but embeddings should be stored as floats");
  }
  if (!shared) spec.head = from_residual(names.head, settings_.vocabulary, false);
  spec.final_norm = norm(names.final_norm);
  return spec;
}

StoredTensor plus_one(const StoredTensor& weight) { return converted(weight, DType::f32, one_more, "one more"); }

MatrixSource stacked(std::initializer_list<MatrixSource> parts) {
  MatrixSource whole;
  for (const MatrixSource& part : parts)
    whole.slices.insert(whole.slices.end(), part.slices.begin(), part.slices.end());
  const StoredMatrix& first = *whole.slices.front().stored;
  for (const MatrixSlice& slice : whole.slices) {
    const StoredMatrix& other = *slice.stored;
    if (is_stand_in(first.weight) || is_stand_in(other.weight)) continue;
    if (other.format == first.format && other.group_size == first.group_size) continue;
    throw tensor_error(other.weight, concat("is ", storage_of(other), ", but `", first.weight.name, "` is ",
                                            storage_of(first), ". They run as one GEMM, so quantise them alike"));
  }
  return whole;
}

MatrixSource gated(MatrixSource gate_up, Gating gating) {
  gate_up.gating = gating;
  gate_up.gated = true;
  return gate_up;
}

}  // namespace tailrace
