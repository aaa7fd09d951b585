#pragma once

#include <nanobind/nanobind.h>

namespace tailrace::bindings {

void bind_live_model(nanobind::module_& module);

}  // namespace tailrace::bindings
