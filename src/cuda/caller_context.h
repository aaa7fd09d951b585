#pragma once

namespace tailrace::cuda {

/// Gives a caller's thread its current GPU back, which our calls change and PyTorch's rely on. It keeps the driver's
/// context and not the GPU's number, since selecting a GPU that the thread had not used would take memory on it.
class CallerContext {
 public:
  CallerContext();
  CallerContext(const CallerContext&) = delete;
  CallerContext& operator=(const CallerContext&) = delete;
  ~CallerContext();

 private:
  void* context_ = nullptr;
};

}  // namespace tailrace::cuda
