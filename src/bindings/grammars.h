#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "engine/requests/request.h"

namespace tailrace::bindings {

/// Python's handle. A request's share can be dropped on the engine's threads, without the GIL.
struct SharedGrammar {
  std::shared_ptr<const Grammar> grammar;
};

/// Adds the classes TokenIndex and Grammar.
void bind_grammars(nanobind::module_& module);

}  // namespace tailrace::bindings
