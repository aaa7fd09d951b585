#include "checkpoint/torch_file.h"

#include <algorithm>
#include <array>

#include "checkpoint/advice.h"
#include "checkpoint/field_reader.h"
#include "checkpoint/json_text.h"
#include "checkpoint/pickle.h"
#include "checkpoint/strided_source.h"
#include "checkpoint/zip_archive.h"

namespace tailrace {
namespace {

using Kind = PickleValue::Kind;
using Items = std::vector<const PickleValue*>;

constexpr std::string_view kPickleName = "data.pkl";
constexpr std::size_t kMostAxes = 64;

/// (storage, offset, shape, strides, requires_grad, hooks[, flags]).
constexpr std::string_view kTensor = "torch._utils._rebuild_tensor_v2";
/// The same with a dtype after the hooks, for types that have no storage class.
constexpr std::string_view kTensorOfNewType = "torch._utils._rebuild_tensor_v3";
/// (tensor, ...), with or without "_with_state" after the name.
constexpr std::string_view kParameter = "torch._utils._rebuild_parameter";
/// (function, class, the function's arguments, attributes).
constexpr std::string_view kTensorWithAttributes = "torch._tensor._rebuild_from_type_v2";

bool is_storage_class(std::string_view name) { return name.starts_with("torch.") && name.ends_with("Storage"); }

bool is_known_global(std::string_view name) {
  constexpr std::array<std::string_view, 6> kStarts{kParameter,  "torch.float", "torch.uint",
                                                    "torch.int", "torch.bits",  "torch.complex"};
  return name == kTensor || name == kTensorOfNewType || name == kTensorWithAttributes || name == "torch.Tensor" ||
         is_storage_class(name) ||
         std::any_of(kStarts.begin(), kStarts.end(), [&](std::string_view start) { return name.starts_with(start); });
}

DType type_of_storage(std::string_view name) {
  if (name == "torch.FloatStorage") return DType::f32;
  if (name == "torch.HalfStorage") return DType::f16;
  if (name == "torch.BFloat16Storage") return DType::bf16;
  return name == "torch.IntStorage" ? DType::i32 : DType::other;
}

void require_zip(const ByteSource& source) {
  reject_placeholder(source);
  const std::string start = read_text(source, 0, std::min<std::uint64_t>(source.size(), 32));
  if (std::string_view("PK\3\4").starts_with(std::string_view(start).substr(0, 4))) return;
  constexpr std::string_view kLegacyMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
  if (start.find(kLegacyMagic) != std::string::npos) {
    throw CheckpointError(
        concat(source.name(), " is in the format that PyTorch wrote before version 1.6. ", kSaveAsSafetensors, "."));
  }
  throw CheckpointError(
      concat(source.name(), " is not a PyTorch checkpoint: it does not begin as a ZIP file does. ",
             start.find("{\"") == 8 ? "It looks like safetensors; give it that ending." : "Download it again."));
}

/// The one folder of the archive, with its slash. It is named after the file as that was first saved.
std::string find_folder(const ZipArchive& archive, const std::string& file) {
  for (const auto& [name, entry] : archive.entries()) {
    const std::size_t length = name.find('/') + 1;
    if (std::string_view(name).substr(length) == kPickleName) return name.substr(0, length);
  }
  throw CheckpointError(concat(file, " is a ZIP file without ", kPickleName, ", so torch.save did not write it. ",
                               "If it is an archive of the model, unpack it."));
}

/// Whether all of a view's elements are among the first `available`, and its size in bytes can be counted.
bool fits(const Shape& shape, const Shape& strides, std::int64_t first, std::uint64_t available, std::size_t size) {
  if (std::count(shape.begin(), shape.end(), 0) > 0) return true;
  std::int64_t last = first;
  auto bytes = static_cast<std::int64_t>(size);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    std::int64_t reach = 0;
    if (__builtin_mul_overflow(shape[axis] - 1, strides[axis], &reach) || __builtin_add_overflow(last, reach, &last) ||
        __builtin_mul_overflow(bytes, shape[axis], &bytes)) {
      return false;
    }
  }
  return static_cast<std::uint64_t>(last) < available;
}

bool is_row_major(const Shape& shape, const Shape& strides) {
  std::int64_t expected = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; expected *= shape[axis]) {
    if (shape[axis] > 1 && strides[axis] != expected) return false;
  }
  return true;
}

class TorchFile {
 public:
  explicit TorchFile(const std::shared_ptr<const ByteSource>& source)
      : source_(source), archive_(*source), folder_(find_folder(archive_, source->name())) {}

  void add_to(TensorSet& tensors) const {
    if (archive_.entries().contains(folder_ + "byteorder") && read_entry("byteorder") != "little") {
      throw CheckpointError(concat(source_->name(), " was saved on a big-endian machine. ", kSaveAsSafetensors, "."));
    }
    const Pickle pickle(read_entry(kPickleName), source_->name(), is_known_global);
    if (pickle.root().kind != Kind::dict) throw no_state_dict("it does not hold a dict");
    const Items& items = pickle.root().items;
    for (std::size_t i = 0; i < items.size(); i += 2) {
      if (items[i]->kind != Kind::text) throw no_state_dict("one of its keys is not a string");
      add_tensor(items[i]->text, *items[i + 1], tensors);
    }
  }

 private:
  std::string read_entry(std::string_view name) const {
    const ZipRange range = archive_.locate(concat(folder_, name));
    return read_text(*source_, range.offset, range.size);
  }

  CheckpointError no_state_dict(const std::string& complaint) const {
    return CheckpointError(concat(source_->name(), " is not a plain state dict: ", complaint,
                                  ". Save the model's state_dict() alone, or call its save_pretrained()."));
  }

  void require(bool holds, const std::string& name, const char* part) const {
    if (!holds) throw damaged(source_->name(), concat("tensor `", name, "` has no valid ", part));
  }

  /// The function that makes the bare tensor, and its arguments.
  std::pair<std::string_view, const Items&> unwrap(const std::string& name, const PickleValue& value) const {
    const PickleValue* call = &value;
    if (call->kind == Kind::call && call->items[0]->text.starts_with(kParameter) && !call->items[1]->items.empty()) {
      call = call->items[1]->items[0];
    }
    if (call->kind == Kind::call) {
      const PickleValue* function = call->items[0];
      const Items* arguments = &call->items[1]->items;
      if (function->text == kTensorWithAttributes && arguments->size() == 4) {
        function = (*arguments)[0];
        arguments = &(*arguments)[2]->items;
      }
      if (function->text == kTensor || function->text == kTensorOfNewType) return {function->text, *arguments};
    }
    throw no_state_dict(concat("`", name, "` is not a tensor"));
  }

  std::int64_t size_in(const PickleValue& value, const std::string& name, const char* part) const {
    require(value.kind == Kind::integer && value.integer >= 0, name, part);
    return value.integer;
  }

  Shape sizes_in(const PickleValue& value, const std::string& name, const char* part) const {
    require(value.kind == Kind::tuple && value.items.size() <= kMostAxes, name, part);
    Shape sizes;
    for (const PickleValue* item : value.items) sizes.push_back(size_in(*item, name, part));
    return sizes;
  }

  void add_tensor(const std::string& name, const PickleValue& value, TensorSet& tensors) const {
    const auto [function, arguments] = unwrap(name, value);
    const std::size_t required = function == kTensor ? 6 : 7;
    require(arguments.size() >= required && arguments[0]->kind == Kind::persistent, name, "storage");
    if (arguments.size() > required && !arguments[required]->items.empty()) {
      throw no_state_dict(concat("`", name, "` is a negated or conjugated view"));
    }
    // ("storage", class, key, device, elements).
    const Items& id = arguments[0]->items[0]->items;
    require(id.size() == 5 && id[0]->text == "storage" && id[1]->kind == Kind::global && id[2]->kind == Kind::text,
            name, "storage");
    const PickleValue& type_name = function == kTensor ? *id[1] : *arguments[6];
    require(type_name.kind == Kind::global, name, "type");
    const std::int64_t first = size_in(*arguments[1], name, "offset");
    StoredTensor tensor{name, source_, 0, type_of_storage(type_name.text), sizes_in(*arguments[2], name, "shape")};
    const Shape strides = sizes_in(*arguments[3], name, "strides");
    require(strides.size() == tensor.shape.size(), name, "strides");
    // Of 64-bit integers only vectors are read, and StridedSource cannot gather them.
    const bool is_wide = is_int64(type_name.text) && strides.size() == 1;
    const bool is_wide_view = is_wide && !is_row_major(tensor.shape, strides);
    const bool is_byte = is_uint8(type_name.text) || is_int8(type_name.text);
    if (tensor.type != DType::other || is_byte || (is_wide && !is_wide_view)) {
      place(tensor, is_wide ? sizeof(std::int64_t) : size_of(tensor.type),
            archive_.locate(concat(folder_, "data/", id[2]->text)), first, strides);
    }
    tensors.add(std::move(tensor), is_wide_view ? concat(type_name.text, " with gaps") : type_name.text);
  }

  void place(StoredTensor& tensor, std::size_t size, const ZipRange& storage, std::int64_t first,
             const Shape& strides) const {
    const std::uint64_t available = storage.size / size;
    if (!fits(tensor.shape, strides, first, available, size)) {
      throw damaged(source_->name(),
                    concat("tensor `", tensor.name, "` of shape ", describe(tensor.shape), " and strides ",
                           describe(strides), ", from element ", first, ", overruns its storage of ", available));
    }
    if (tensor.elements() == 0) return;
    tensor.offset = storage.offset + first * size;
    if (is_row_major(tensor.shape, strides)) return;
    tensor.source = std::make_shared<StridedSource>(tensor, strides);
    tensor.offset = 0;
  }

  std::shared_ptr<const ByteSource> source_;
  ZipArchive archive_;
  std::string folder_;
};

}  // namespace

void add_torch_file(const std::shared_ptr<const ByteSource>& source, TensorSet& tensors) {
  require_zip(*source);
  TorchFile(source).add_to(tensors);
}

}  // namespace tailrace
