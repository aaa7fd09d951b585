#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "base/arithmetic.h"
#include "device/weights.h"

namespace tailrace {

/// The inputs that share a scale in the checkpoint. `StoredMatrix::group_size` divides it, or it covers them all.
inline int stored_group_size(const StoredMatrix& stored) {
  return stored.scale_inputs > 0 ? stored.scale_inputs : stored.group_size;
}

/// Whether some slice's groups are scattered among its inputs, as by GPTQ's `desc_act`.
inline bool is_scattered(const MatrixSource& source) {
  return std::ranges::any_of(source.slices,
                             [](const MatrixSlice& slice) { return slice.stored->input_groups != nullptr; });
}

/// How a device packs a scattered matrix: with its inputs sorted by group, and each group padded to whole packed ones.
/// Slices that are scattered differently each get a section of all the inputs, and have no weights in the others.
class InputOrder {
 public:
  /// Empty unless the source is scattered.
  explicit InputOrder(const MatrixSource& source) {
    if (!is_scattered(source)) return;
    std::vector<std::vector<std::int32_t>> sections;
    for (const MatrixSlice& slice : source.slices) {
      std::vector<std::int32_t> groups = groups_of(*slice.stored, source);
      slice_sections_.push_back(static_cast<int>(std::ranges::find(sections, groups) - sections.begin()));
      if (slice_sections_.back() == std::ssize(sections)) sections.push_back(std::move(groups));
    }
    group_size_ = smallest_packing(sections);
    for (const std::vector<std::int32_t>& groups : sections) add_section(groups);
  }

  bool empty() const { return columns_.empty(); }
  /// For each packed input, the column of a GEMM's input that it takes, or -1 for zero.
  const std::vector<std::int32_t>& columns() const { return columns_; }
  int inputs() const { return static_cast<int>(columns_.size()); }
  int group_size() const { return group_size_; }
  int groups() const { return static_cast<int>(stored_groups_.size()); }

  /// The stored group whose scale a slice's packed `group` has, or -1 if its scale is zero.
  int stored_group(std::size_t slice, int group) const {
    return group_sections_[group] == slice_sections_[slice] ? stored_groups_[group] : -1;
  }

 private:
  static std::vector<std::int32_t> groups_of(const StoredMatrix& stored, const MatrixSource& source) {
    std::vector<std::int32_t> groups(source.inputs());
    for (int input = 0; input < source.inputs(); ++input) {
      const int own = source.first_input + input;
      groups[input] = stored.input_groups ? (*stored.input_groups)[own] : own / stored_group_size(stored);
    }
    return groups;
  }

  static std::vector<int> sizes_of(const std::vector<std::int32_t>& groups) {
    std::vector<int> sizes(std::ranges::max(groups) + 1);
    for (const std::int32_t group : groups) ++sizes[group];
    return sizes;
  }

  /// Large groups need more padding, and small ones more scales.
  static int smallest_packing(const std::vector<std::vector<std::int32_t>>& sections) {
    const auto bytes_an_output = [&](int group_size) {
      std::size_t packed_groups = 0;
      for (const std::vector<std::int32_t>& groups : sections) {
        for (const int size : sizes_of(groups)) packed_groups += ceil_div(size, group_size);
      }
      return packed_groups * (group_size / 2 + sizeof(float));
    };
    return std::ranges::min({128, 64, 32}, {}, bytes_an_output);
  }

  void add_section(const std::vector<std::int32_t>& groups) {
    const int section = group_sections_.empty() ? 0 : group_sections_.back() + 1;
    std::vector<std::size_t> next_places;
    for (const int size : sizes_of(groups)) {
      stored_groups_.insert(stored_groups_.end(), ceil_div(size, group_size_), static_cast<int>(next_places.size()));
      next_places.push_back(columns_.size());
      columns_.resize(stored_groups_.size() * group_size_, -1);
    }
    group_sections_.resize(stored_groups_.size(), section);
    for (int input = 0; input < std::ssize(groups); ++input) columns_[next_places[groups[input]]++] = input;
  }

  int group_size_ = 0;
  std::vector<std::int32_t> columns_;
  /// These two have an element for each packed group.
  std::vector<int> stored_groups_;
  std::vector<int> group_sections_;
  std::vector<int> slice_sections_;
};

}  // namespace tailrace
