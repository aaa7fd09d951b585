#pragma once

#include <functional>
#include <memory>
#include <span>

#include "device/communicator.h"
#include "device/device.h"
#include "models/model.h"
#include "quantize/recipe.h"

namespace tailrace {

/// Quantises a decoder's layers in order, holding one at a time. The calibration text runs through the original layers
/// and through the quantised ones, so that each can make up for some of the error before it.
class Quantizer {
 public:
  /// `tensors` are all of the checkpoint's, those that `model` ignores included. `communicator` has one rank.
  /// `poll` is called often, on the calling thread, and what it throws ends the work. All but `samples` must outlive
  /// the quantiser. Throws OutOfMemoryError, with the figures, if the device cannot hold the work.
  Quantizer(const Model& model, const NamedTensors& tensors, const Recipe& recipe,
            std::span<const CalibrationSample> samples, Device& device, Communicator& communicator,
            std::function<void()> poll);
  ~Quantizer();

  /// The next layer's new tensors, in memory. `X.qweight` takes the place of `X.weight`, and any other takes the place
  /// of its namesake, if it has one.
  NamedTensors quantize_layer();
  /// Passes the next layer, for which an earlier run's `quantize_layer` gave `stored`. Later layers then get the bits
  /// that they would have had in that run.
  void replay_layer(const NamedTensors& stored);

 private:
  class Work;
  std::unique_ptr<Work> work_;
};

}  // namespace tailrace
