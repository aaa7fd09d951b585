#include "checkpoint/tensor_set.h"

#include <algorithm>

#include "base/memory_source.h"
#include "base/text.h"
#include "checkpoint/advice.h"

namespace tailrace {

std::string describe(const Shape& shape) { return concat("[", join(shape), "]"); }

void TensorSet::add(StoredTensor tensor, std::string stored_type) {
  const auto [place, is_new] = entries_.try_emplace(tensor.name);
  if (!is_new) {
    throw tensor_error(tensor, concat("is also in ", place->second.tensor.source->name(),
                                      ". These files come from different checkpoints; download the model again"));
  }
  place->second = {std::move(tensor), std::move(stored_type)};
}

void TensorSet::add_all(TensorSet& other) {
  entries_.merge(other.entries_);
  // Those that remain are here already, which `add` reports.
  for (auto& [name, entry] : other.entries_) add(entry.tensor, entry.stored_type);
}

void TensorSet::rename(const std::function<std::string(const std::string&)>& name_for) {
  std::vector<std::pair<std::string, std::string>> changes;
  for (const auto& [name, entry] : entries_) {
    if (std::string changed = name_for(name); changed != name) changes.emplace_back(name, std::move(changed));
  }
  for (const auto& [name, changed] : changes) {
    if (entries_.contains(changed)) continue;
    auto node = entries_.extract(name);
    node.key() = node.mapped().tensor.name = changed;
    entries_.insert(std::move(node));
  }
}

std::vector<StoredTensor> TensorSet::all() const {
  std::vector<StoredTensor> tensors;
  tensors.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) tensors.push_back(entry.tensor);
  return tensors;
}

StoredTensor TensorSet::stand_in(const std::string& name, Shape shape) const {
  return {name, std::make_shared<MemorySource>(std::vector<std::byte>(), origin_), 0, DType::f16, std::move(shape)};
}

TensorSet::Entry& TensorSet::take_entry(const std::string& name) {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    // What is already known explains it.
    if (has_gaps_) throw CheckpointError(problems_->back());
    throw CheckpointError(concat(origin_, ": config.json calls for the tensor `", name, "`, which is not among the ",
                                 entries_.size(), " stored. ", kCheckConfig, "."));
  }
  found->second.taken = true;
  return found->second;
}

const StoredTensor& TensorSet::checked(const Entry& entry, bool fits, std::string_view expected) {
  if (fits) return entry.tensor;
  throw tensor_error(entry.tensor,
                     concat("has type ", entry.stored_type, ", but should be ", expected, ". ", kFormatsRun));
}

const StoredTensor& TensorSet::take(const std::string& name, DType type) {
  const Entry& entry = take_entry(name);
  if (is_float(type)) return checked(entry, is_float(entry.tensor.type), "F16, BF16 or F32");
  if (type == DType::other) return checked(entry, is_uint8(entry.stored_type), "U8");
  return checked(entry, entry.tensor.type == type, type == DType::i32 ? "I32" : "F8_E4M3");
}

const StoredTensor& TensorSet::take_int8(const std::string& name) {
  const Entry& entry = take_entry(name);
  return checked(entry, is_int8(entry.stored_type), "I8");
}

StoredTensor TensorSet::take_floats(const std::string& name, const std::vector<Extent>& extents) {
  return take_shaped(name, DType::f32, extents);
}

StoredTensor TensorSet::take_bytes(const std::string& name, const std::vector<Extent>& extents) {
  return take_shaped(name, DType::other, extents);
}

StoredTensor TensorSet::take_shaped(const std::string& name, DType type, const std::vector<Extent>& extents) {
  Shape expected;
  std::vector<std::string> formulas;
  for (const Extent& extent : extents) {
    expected.push_back(extent.size);
    formulas.push_back(extent.formula);
  }
  StoredTensor tensor;
  const auto check = [&] {
    tensor = take(name, type);
    if (tensor.shape == expected) return;
    throw tensor_error(tensor, concat("has shape ", describe(tensor.shape), ", but the config gives [", join(formulas),
                                      "] = ", describe(expected), ". ", kCheckConfig));
  };
  return passes(problems_, check) ? tensor : stand_in(name, expected);
}

std::vector<std::int64_t> TensorSet::read_integers(const std::string& name, const Extent& length) {
  const Entry& entry = take_entry(name);
  const StoredTensor& tensor = entry.tensor;
  if (tensor.type != DType::i32 && !is_int64(entry.stored_type)) {
    throw tensor_error(tensor, concat("has type ", entry.stored_type, ", but should be I64 or I32"));
  }
  if (tensor.shape != Shape{length.size}) {
    throw tensor_error(tensor, concat("has shape ", describe(tensor.shape), ", but the config gives [", length.formula,
                                      "] = [", length.size, "]. ", kCheckConfig));
  }
  const auto read = [&](auto values) {
    tensor.source->read(tensor.offset, std::as_writable_bytes(std::span(values)));
    return std::vector<std::int64_t>(values.begin(), values.end());
  };
  return tensor.type == DType::i32 ? read(std::vector<std::int32_t>(length.size))
                                   : read(std::vector<std::int64_t>(length.size));
}

void TensorSet::ignore(const std::string& name) {
  if (const auto found = entries_.find(name); found != entries_.end()) found->second.taken = true;
}

void TensorSet::ignore_ending_with(const std::string& suffix) {
  for (auto& [name, entry] : entries_) entry.taken = entry.taken || name.ends_with(suffix);
}

void TensorSet::ignore_containing(const std::string& part) {
  for (auto& [name, entry] : entries_) entry.taken = entry.taken || name.find(part) != std::string::npos;
}

std::set<std::string> TensorSet::untouched_modules() const {
  std::set<std::string> modules;
  for (const auto& [name, entry] : entries_) {
    if (!entry.taken) modules.insert(name.substr(0, name.find('.')));
  }
  for (const auto& [name, entry] : entries_) {
    if (entry.taken) modules.erase(name.substr(0, name.find('.')));
  }
  return modules;
}

bool TensorSet::has_module(const std::string& module) const {
  const auto next = entries_.lower_bound(module + ".");
  return next != entries_.end() && next->first.starts_with(module + ".");
}

bool TensorSet::has_shape(const std::string& name, const Shape& shape) const {
  const auto found = entries_.find(name);
  return found != entries_.end() && found->second.tensor.shape == shape;
}

std::string_view TensorSet::stored_type(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? std::string_view() : found->second.stored_type;
}

void TensorSet::ignore_module(const std::string& module) {
  ignore(module);
  const std::string prefix = module + ".";
  for (auto at = entries_.lower_bound(prefix); at != entries_.end() && at->first.starts_with(prefix); ++at) {
    at->second.taken = true;
  }
}

void TensorSet::reject_leftovers(const std::string& model) const {
  const auto is_left = [](const auto& item) { return !item.second.taken; };
  const auto first = std::find_if(entries_.begin(), entries_.end(), is_left);
  if (first == entries_.end()) return;
  const auto others = std::count_if(first, entries_.end(), is_left) - 1;
  throw tensor_error(first->second.tensor,
                     concat(others > 0 ? concat("and ", others, " more have") : "has",
                            " no place in the model that config.json describes (", model,
                            "), and leaving weights out would change its answers. ", kCheckConfig));
}

}  // namespace tailrace
