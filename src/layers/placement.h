#pragma once

#include "device/communicator.h"
#include "device/device.h"
#include "layers/sharding.h"

namespace tailrace {

/// What a model's parts are built from. They then know their sizes, but have no memory.
struct LayerSetup {
  const DeviceSizes& device;
  WeightList& weights;
  Shard shard = {};
};

/// Where they run: one rank's device, and its link to the other ranks. Both outlive them.
struct Placement {
  Device* device = nullptr;
  Communicator* communicator = nullptr;
};

}  // namespace tailrace
