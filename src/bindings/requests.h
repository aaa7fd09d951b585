#pragma once

#include <nanobind/nanobind.h>

#include "engine/requests/request.h"

namespace tailrace::bindings {

/// An update with the widths that give its arrays their shapes.
struct ShapedUpdate : Update {
  int vocabulary = 0;
  int width = 0;
  int draft_vocabulary = 0;
  std::size_t routed_layers = 0;
  std::size_t chosen_experts = 0;
};

/// Adds the classes Picture, Request and Update.
void bind_requests(nanobind::module_& module);

}  // namespace tailrace::bindings
