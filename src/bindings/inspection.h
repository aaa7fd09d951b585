#pragma once

#include <nanobind/nanobind.h>

namespace tailrace::bindings {

void bind_inspection(nanobind::module_& module);

}  // namespace tailrace::bindings
