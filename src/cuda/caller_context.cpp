#include "cuda/caller_context.h"

#include <dlfcn.h>

namespace tailrace::cuda {
namespace {

/// Does nothing in a process that has not loaded the driver. One that has not started it gets an error, and no more.
template <typename Argument>
void call_driver(const char* name, Argument argument) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver == nullptr) return;
  if (void* function = dlsym(driver, name)) reinterpret_cast<int (*)(Argument)>(function)(argument);
  dlclose(driver);
}

}  // namespace

CallerContext::CallerContext() { call_driver("cuCtxGetCurrent", &context_); }

CallerContext::~CallerContext() { call_driver("cuCtxSetCurrent", context_); }

}  // namespace tailrace::cuda
