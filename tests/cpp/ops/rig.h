#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "device/device.h"
#include "ops/table.h"

namespace tailrace::ops {

#ifdef TAILRACE_EMULATED
inline constexpr bool kIsEmulated = true;
#else
/// Whether the processor is emulated, and so can take only small cases.
inline constexpr bool kIsEmulated = false;
#endif

/// A kind of device and one of its kernel paths.
struct Target {
  bool cuda = false;
  std::string path;

  std::string name() const { return (cuda ? "cuda_" : "cpu_") + path; }
  bool is_plain() const { return path == "plain"; }
  /// Whether it rounds to integers: rows to 8 bits for 4-bit weights, and attention's operands to 16.
  bool is_vector() const { return !cuda && !is_plain(); }
  /// Those 16 bits are held to f16's precision.
  float attention_error(DType activation_type) const {
    return rounding_error(is_vector() ? DType::f16 : activation_type);
  }
};

inline void PrintTo(const Target& target, std::ostream* stream) { *stream << target.name(); }

/// A tensor in an allocation of its own, so that a memory checker sees any overrun.
struct Tensor {
  Buffer memory;
  std::size_t bytes = 0;
  /// Whether guard bytes follow it, which reading checks.
  bool guarded = false;
  /// Set for a tensor of floats.
  Rows rows;

  template <typename Element>
  Element* as() const {
    return reinterpret_cast<Element*>(memory.get());
  }
};

/// A batch as the host builds it.
struct HostBatch {
  std::vector<BatchRow> rows;
  std::vector<BatchSequence> sequences;
  std::vector<std::int32_t> pages;
  int page_columns = 1;
  /// Above 1, all its sequences decode.
  int decode_width = 1;

  /// Adds the last `row_count` of a sequence's `length` tokens, at positions that start from `first_position`.
  /// `own_pages` is [blocks, page_columns], and may hold more than it needs so far.
  void add(int row_count, int length, const std::vector<std::int32_t>& own_pages, int first_position = 0);
  void add_padding() { add(1, 0, {}); }
};

struct DeviceBatch {
  Batch batch;
  Tensor rows;
  Tensor sequences;
  Tensor pages;
};

struct DeviceRope {
  Rope rope;
  Tensor frequencies;
};

/// Needs that suit any device, for a test to raise.
Needs small_needs(int rows, DType compute_type);

/// A device, and the means to move a test's data through its interface.
class Rig {
 public:
  explicit Rig(std::unique_ptr<Device> device) : device_(std::move(device)), fence_(device_->create_fence()) {}

  Device& device() { return *device_; }
  /// fp16 and bf16, or only one where the device treats them alike.
  std::vector<DType> compute_types() const;

  template <typename Element>
  Tensor input(const std::vector<Element>& elements) {
    return create(elements.data(), elements.size() * sizeof(Element), false);
  }
  /// With `rows` given, the table's rows repeat or are truncated to that many.
  Tensor input(const Table& table, DType type, int rows = -1) { return create(table, type, rows, false); }

  template <typename Element>
  Tensor output(const std::vector<Element>& initial) {
    return create(initial.data(), initial.size() * sizeof(Element), true);
  }
  Tensor output(const Table& initial, DType type, int rows = -1) { return create(initial, type, rows, true); }
  /// Filled with NaN.
  Tensor output(int rows, int width, DType type);

  template <typename Element>
  void write(const Tensor& tensor, const std::vector<Element>& elements) {
    write_bytes(tensor.memory.get(), elements.data(), elements.size() * sizeof(Element));
  }

  template <typename Element>
  std::vector<Element> read_as(const Tensor& tensor) {
    std::vector<Element> elements(tensor.bytes / sizeof(Element));
    read_bytes(elements.data(), tensor);
    return elements;
  }
  Table read(const Tensor& tensor);

  DeviceBatch upload(const HostBatch& batch);
  DeviceRope upload_rope(RopePairing pairing, int dimensions);
  std::shared_ptr<const Matrix> load(const MatrixSource& source, DType compute_type);
  std::shared_ptr<const Vector> load_vector(const Table& values, DType stored_type);
  Norm load_norm(const TableNorm& norm, DType stored_type);

 private:
  Tensor create(const void* contents, std::size_t bytes, bool guarded);
  Tensor create(const Table& table, DType type, int rows, bool guarded);
  void write_bytes(std::byte* destination, const void* source, std::size_t bytes);
  void read_bytes(void* destination, const Tensor& tensor);
  void finish();

  std::unique_ptr<Device> device_;
  std::unique_ptr<Fence> fence_;
};

/// The plain CPU path, against which the others are checked.
Rig& oracle();
/// A CPU path with another number of threads than the tests' own device has.
Rig rig_with_other_threads(const Target& target);

/// Runs each test on every kernel path. Those of CUDA skip where no GPU can run them.
class OpTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;

  Rig& rig() { return *rig_; }

 private:
  Rig* rig_ = nullptr;
};

std::vector<Target> all_targets();

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a class name.
#define TAILRACE_OP_SUITE(Name)                                      \
  class Name : public OpTest {};                                     \
  INSTANTIATE_TEST_SUITE_P(, Name, testing::ValuesIn(all_targets()), \
                           [](const auto& instance) { return instance.param.name(); })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace tailrace::ops
