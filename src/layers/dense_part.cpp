#include "layers/dense_part.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "device/common/quantized_view.h"

namespace tailrace {
namespace {

/// Decodes a slice whole at every read, so it suits small ones.
class DecodedSlice final : public ByteSource {
 public:
  DecodedSlice(MatrixSlice slice, bool transposed, DType type)
      : slice_(std::move(slice)), transposed_(transposed), type_(type) {}

  const std::string& name() const override { return slice_.stored->weight.source->name(); }
  std::uint64_t size() const override { return size_of(type_) * slice_.outputs * slice_.stored->inputs; }

  void read(std::uint64_t offset, std::span<std::byte> destination) const override {
    check_range(offset, destination.size());
    std::copy_n(decoded().data() + offset, destination.size(), destination.data());
  }

  std::span<const std::byte> map() const override {
    std::call_once(is_kept_, [this] { kept_ = decoded(); });
    return kept_;
  }

 private:
  std::vector<std::byte> decoded() const {
    const std::size_t inputs = slice_.stored->inputs;
    std::vector<std::byte> bytes(size());
    std::vector<float> row(inputs);
    for (int output = 0; output < slice_.outputs; ++output) {
      read_stored_weights(slice_, output, 0, row);
      for (std::size_t input = 0; input < inputs; ++input) {
        store_float(bytes.data(), type_, transposed_ ? input * slice_.outputs + output : output * inputs + input,
                    row[input]);
      }
    }
    return bytes;
  }

  MatrixSlice slice_;
  bool transposed_;
  DType type_;
  mutable std::once_flag is_kept_;
  mutable std::vector<std::byte> kept_;
};

}  // namespace

MatrixSource dense_part(const MatrixSource& source, Share outputs, bool transposed, DType compute_type) {
  MatrixSource part = take_outputs(source, {outputs});
  if (!transposed && !is_quantized(part)) return part;
  const MatrixSlice& slice = part.slices.front();
  const DType type = is_quantized(part) ? compute_type : slice.stored->weight.type;
  const auto matrix = std::make_shared<StoredMatrix>();
  matrix->outputs = transposed ? slice.stored->inputs : slice.outputs;
  matrix->inputs = transposed ? slice.outputs : slice.stored->inputs;
  matrix->weight = {slice.stored->weight.name,
                    std::make_shared<DecodedSlice>(slice, transposed, type),
                    0,
                    type,
                    {matrix->outputs, matrix->inputs}};
  return {{{matrix, 0, matrix->outputs}}};
}

}  // namespace tailrace
