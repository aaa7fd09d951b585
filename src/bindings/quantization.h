#pragma once

#include <nanobind/nanobind.h>

namespace tailrace::bindings {

/// Adds the class QuantizationJob and the function `divergences`.
void bind_quantization(nanobind::module_& module);

}  // namespace tailrace::bindings
