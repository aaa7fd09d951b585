#pragma once

#include <nanobind/nanobind.h>

namespace tailrace::bindings {

/// Adds PoolingEngine, with its recipe and its requests, and `vectors_json`.
void bind_pooling(nanobind::module_& module);

}  // namespace tailrace::bindings
