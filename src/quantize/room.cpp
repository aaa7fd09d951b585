#include "quantize/room.h"

#include "base/text.h"
#include "quantize/rounding.h"
#include "quantize/routing.h"

namespace tailrace {
namespace {

std::size_t bytes_in_16_bits(const MatrixSource& matrix) {
  return std::size_t{2} * matrix.inputs() * matrix.stacked_outputs();
}

std::size_t loaded_bytes(const SublayerSpec& sublayer) {
  std::size_t bytes = 0;
  sublayer.visit_matrices([&](const MatrixSource& matrix) { bytes += bytes_in_16_bits(matrix); });
  return bytes;
}

/// What rounding the largest matrix takes, which is more than running two copies of a dense sublayer does.
std::size_t largest_rounding_bytes(const SublayerSpec& sublayer) {
  std::size_t most = 0;
  sublayer.visit_matrices([&](const MatrixSource& matrix) {
    most = std::max(most, rounding_bytes(matrix.inputs(), matrix.stacked_outputs()));
  });
  return most;
}

/// All the experts are loaded to pass the streams. Rounding holds two copies of a few, and the layer's moments.
std::size_t mixture_bytes(const SublayerSpec& mixture, std::size_t hidden_size) {
  const std::vector<SublayerSpec> experts = experts_of(mixture);
  const std::size_t few =
      (std::min(kExpertsAtOnce, experts.size()) - 1) * loaded_bytes(experts.front()) + loaded_bytes(experts.back());
  const std::size_t moments = sizeof(float) * hidden_size * hidden_size;
  return std::max(loaded_bytes(mixture), 2 * few + moments + largest_rounding_bytes(mixture));
}

}  // namespace

std::size_t layer_bytes(const DecoderSpec& decoder) {
  std::size_t most = bytes_in_16_bits(decoder.embeddings);
  for (const SublayerSpec* sublayer : decoder.sublayers()) {
    most = std::max(most, std::holds_alternative<ExpertsSpec>(sublayer->body)
                              ? mixture_bytes(*sublayer, decoder.shape.hidden_size)
                              : largest_rounding_bytes(*sublayer));
  }
  return most + std::min(most, Workbench::kMostKeptBytes);
}

void check_room(Device& device, std::size_t layer_bytes, std::size_t token_bytes, std::int64_t tokens) {
  const std::size_t free = device.free_bytes();
  if (token_bytes + layer_bytes <= free) return;
  throw OutOfMemoryError(concat("Quantising needs ", describe_bytes(layer_bytes), " for one layer and ",
                                describe_bytes(token_bytes), " for ", tokens, " calibration tokens, but ",
                                device.description(), " has ", describe_bytes(free),
                                " free. Lower --calib-samples or --calib-seqlen, or use another --device."));
}

void check_room_for_tokens(const DecoderSpec& decoder, Device& device, std::int64_t tokens) {
  // The residuals of the original model and of the quantised one.
  const std::size_t token_bytes = 2 * sizeof(float) * decoder.shape.hidden_size * tokens;
  check_room(device, layer_bytes(decoder), token_bytes, tokens);
}

}  // namespace tailrace
