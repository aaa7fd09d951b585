#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/stored_tensor.h"
#include "checkpoint/problems.h"
#include "checkpoint/quantization_notes.h"

namespace tailrace {

/// A size, and the config's fields that give it: {4096, "hidden_size"}.
struct Extent {
  int size = 0;
  std::string formula;
};

/// "[4096, 11008]".
std::string describe(const Shape& shape);

/// Such a tensor's DType is `other`, as no op reads one. A vector's bytes are still located, for `read_integers`.
inline bool is_int64(std::string_view stored_type) {
  return stored_type == "I64" || stored_type == "torch.LongStorage";
}

/// Likewise of uint8 and int8, whose elements are one byte, as `other`'s are.
inline bool is_uint8(std::string_view stored_type) { return stored_type == "U8" || stored_type == "torch.ByteStorage"; }
inline bool is_int8(std::string_view stored_type) { return stored_type == "I8" || stored_type == "torch.CharStorage"; }

/// Whether it only holds the place of a faulty tensor, so that the rest can be checked.
inline bool is_stand_in(const StoredTensor& tensor) { return tensor.source->size() == 0; }

/// A checkpoint's tensors by name. It remembers which were taken, so that none is dropped unnoticed.
class TensorSet {
 public:
  /// `origin` names the folder in messages. With `problems`, a faulty tensor is listed there, and gets a stand-in.
  explicit TensorSet(std::string origin, Problems* problems = nullptr)
      : origin_(std::move(origin)), problems_(problems) {}

  Problems* problems() const { return problems_; }
  void set_problems(Problems* problems) { problems_ = problems; }
  /// A file could not be read, so a tensor's absence is no news.
  void expect_gaps() { has_gaps_ = true; }
  StoredTensor stand_in(const std::string& name, Shape shape) const;

  const QuantizationHints& hints() const { return hints_; }
  void set_hints(QuantizationHints hints) { hints_ = std::move(hints); }
  FoundQuantization& found() { return found_; }

  /// `stored_type` is the file's own name for the type.
  void add(StoredTensor tensor, std::string stored_type);
  /// Takes them out of `other`.
  void add_all(TensorSet& other);

  /// Puts it in the place of the tensor of its name, which must be there.
  void replace(StoredTensor tensor) { entries_.at(tensor.name).tensor = std::move(tensor); }

  /// Gives each tensor the name that `name_for` returns, unless another has it.
  void rename(const std::function<std::string(const std::string&)>& name_for);

  bool contains(const std::string& name) const { return entries_.contains(name); }
  /// Whether some tensor's name is `module`, a dot and more.
  bool has_module(const std::string& module) const;
  bool has_shape(const std::string& name, const Shape& shape) const;
  /// The file's own name for its type. Empty if there is no such tensor.
  std::string_view stored_type(const std::string& name) const;
  /// Taken or not.
  std::vector<StoredTensor> all() const;

  /// `type` is DType::i32, DType::f8_e4m3, DType::other for uint8, or any float type to accept them all.
  const StoredTensor& take(const std::string& name, DType type);
  const StoredTensor& take_int8(const std::string& name);
  /// A float tensor of the shape that the config gives.
  StoredTensor take_floats(const std::string& name, const std::vector<Extent>& extents);
  /// Likewise one of uint8.
  StoredTensor take_bytes(const std::string& name, const std::vector<Extent>& extents);
  /// Takes and reads a vector of 32-bit or 64-bit integers. Its faults are always thrown.
  std::vector<std::int64_t> read_integers(const std::string& name, const Extent& length);
  /// If it is there.
  void ignore(const std::string& name);
  /// For buffers that a checkpoint may hold but that are not weights.
  void ignore_ending_with(const std::string& suffix);
  /// For weights that go unused.
  void ignore_containing(const std::string& part);
  /// The first parts of names under which no tensor was taken or ignored.
  std::set<std::string> untouched_modules() const;
  void ignore_module(const std::string& module);

  /// Throws CheckpointError if a tensor was neither taken nor ignored. `model` is, say, "2-layer llama".
  void reject_leftovers(const std::string& model) const;

 private:
  struct Entry {
    StoredTensor tensor;
    std::string stored_type;
    bool taken = false;
  };

  Entry& take_entry(const std::string& name);
  /// `expected` names the types that `fits` stands for.
  static const StoredTensor& checked(const Entry& entry, bool fits, std::string_view expected);
  StoredTensor take_shaped(const std::string& name, DType type, const std::vector<Extent>& extents);

  std::string origin_;
  Problems* problems_;
  bool has_gaps_ = false;
  QuantizationHints hints_;
  FoundQuantization found_;
  std::map<std::string, Entry> entries_;
};

}  // namespace tailrace
