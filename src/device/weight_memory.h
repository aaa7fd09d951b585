// For devices that hold their own copy of the weights, which can then outlast the layers that it was loaded for.
#pragma once

#include <cstdint>
#include <memory>

namespace tailrace {

/// The device's memory is freed once the weights' handles are gone too.
class WeightMemory {
 public:
  virtual ~WeightMemory() = default;

  /// Keeps the adapters' values in host memory, and with `keeps_model` the model's too.
  virtual void leave_device(bool keeps_model) = 0;
};

/// Which of the weights a load reads again. It also reads any whose values were not kept.
struct Reread {
  /// Those that are not an `AbsentSource`'s, over the old values.
  bool model = false;
  /// The same for LoRA's weights.
  bool adapters = false;
  /// LoRA's weights are others than before, and get new memory.
  bool new_adapters = false;
};

/// A `WeightLoader` of such a device is one of these too.
class ReusingLoader {
 public:
  virtual ~ReusingLoader() = default;

  /// Before the load, whose weights must have the shapes of those in `earlier`.
  virtual void reuse(const WeightMemory& earlier, Reread reread) = 0;
  /// After the load.
  virtual std::unique_ptr<WeightMemory> take_memory() = 0;
};

}  // namespace tailrace
