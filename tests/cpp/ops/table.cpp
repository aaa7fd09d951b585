#include "ops/table.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "base/half.h"
#include "device/sampling.h"

namespace tailrace::ops {

Table Table::slice(int first, int count) const {
  Table part(count, width);
  std::copy_n(&at(first, 0), part.values.size(), part.values.begin());
  return part;
}

void Table::append(const Table& more) {
  rows += more.rows;
  width = more.width;
  values.insert(values.end(), more.values.begin(), more.values.end());
}

std::uint64_t Random::bits() { return mix_bits(++state_ * 0x9e3779b97f4a7c15ULL); }

Table Random::table(int rows, int width, float amplitude) {
  Table table(rows, width);
  for (float& value : table.values) value = uniform(-amplitude, amplitude);
  return table;
}

std::vector<std::int32_t> Random::permutation(int count) {
  std::vector<std::int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int i = 1; i < count; ++i) std::swap(order[i], order[below(i + 1)]);
  return order;
}

float rounding_error(DType type) {
  if (type == DType::f32) return 0x1p-19F;
  return type == DType::f16 ? 0x1p-11F : 0x1p-8F;
}

float rounded(float value, DType type) {
  float storage = 0;
  store_float(&storage, type, 0, value);
  return load_float(&storage, type, 0);
}

Table exact_in_8_bits(Random& random, int rows, int width) {
  Table table(rows, width);
  for (std::size_t i = 0; i < table.values.size(); ++i) {
    table.values[i] = static_cast<float>(i % 16 == 5 ? random.pick({-127, 127}) : random.below(255) - 127) / 128;
  }
  return table;
}

Table exact_in_every_type(Table table) {
  for (float& value : table.values) value = f16_to_float(float_to_f16(bf16_to_float(float_to_bf16(value))));
  return table;
}

Table TableNorm::apply(Table input, int first_column) const {
  const int width = weights.width;
  for (int row = 0; row < input.rows; ++row) {
    float* values = &input.at(row, first_column);
    const double mean = is_layer_norm() ? std::accumulate(values, values + width, 0.0) / width : 0;
    const auto add_square = [=](double sum, float value) { return sum + (value - mean) * (value - mean); };
    const double deviation = std::sqrt(std::accumulate(values, values + width, 0.0, add_square) / width + kEpsilon);
    for (int i = 0; i < width; ++i) {
      values[i] = static_cast<float>((values[i] - mean) / deviation * weights.at(0, i) +
                                     (is_layer_norm() ? biases.at(0, i) : 0));
    }
  }
  return input;
}

testing::AssertionResult matches(const Table& got, const Table& wanted, const Table& tolerances) {
  if (got.width != wanted.width || got.rows == 0 || wanted.rows == 0) {
    return testing::AssertionFailure() << "got " << got.rows << " x " << got.width << ", wanted " << wanted.rows
                                       << " x " << wanted.width;
  }
  constexpr int kShown = 6;
  testing::Message shown;
  int bad = 0;
  int nans = 0;
  std::pair<int, int> last;
  for (int row = 0; row < got.rows; ++row) {
    const float* got_row = &got.at(row, 0);
    const float* wanted_row = &wanted.at(row % wanted.rows, 0);
    const float* tolerance_row = &tolerances.at(row % wanted.rows, 0);
    for (int column = 0; column < got.width; ++column) {
      if (std::fabs(got_row[column] - wanted_row[column]) <= tolerance_row[column]) continue;
      last = {row, column};
      nans += std::isnan(got_row[column]) ? 1 : 0;
      if (++bad > kShown) continue;
      shown << "\n  row " << row << ", column " << column << ": got " << got_row[column] << ", wanted "
            << wanted_row[column] << " +- " << tolerance_row[column];
    }
  }
  if (bad == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << bad << " of " << got.rows << " x " << got.width << " elements are wrong ("
                                     << nans << " NaN), the last at row " << last.first << ", column " << last.second
                                     << shown;
}

testing::AssertionResult equals(const Table& got, const Table& wanted) {
  return matches(got, wanted, Table(wanted.rows, wanted.width));
}

testing::AssertionResult matches_rounded(const Table& got, const Table& wanted, DType type, float roundings) {
  constexpr float kSmallestHalf = 0x1p-24F;
  Table tolerances = wanted;
  for (float& value : tolerances.values) value = roundings * rounding_error(type) * std::fabs(value) + kSmallestHalf;
  return matches(got, wanted, tolerances);
}

}  // namespace tailrace::ops
