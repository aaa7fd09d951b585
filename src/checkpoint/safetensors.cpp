#include "checkpoint/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <tuple>

#include "checkpoint/advice.h"
#include "checkpoint/config.h"
#include "checkpoint/json_text.h"

namespace tailrace {
namespace {

static_assert(std::endian::native == std::endian::little, "Tensors are used in the byte order of their files");

constexpr std::uint64_t kLengthBytes = 8;

/// A tensor, and its bytes' range after the header.
struct Entry {
  StoredTensor tensor;
  std::string stored_type;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

DType type_named(const std::string& name) {
  if (name == "F32") return DType::f32;
  if (name == "F16") return DType::f16;
  if (name == "BF16") return DType::bf16;
  if (name == "F8_E4M3") return DType::f8_e4m3;
  return name == "I32" ? DType::i32 : DType::other;
}

CheckpointError cut_off(const ByteSource& source, std::uint64_t needed) {
  return CheckpointError(concat(source.name(), " is cut off: it has ", source.size(), " bytes and needs ", needed, ". ",
                                kDownloadWhole, "."));
}

std::uint64_t header_length(const ByteSource& source) {
  reject_placeholder(source);
  if (source.size() < kLengthBytes) throw cut_off(source, kLengthBytes);
  std::array<std::byte, kLengthBytes> bytes{};
  source.read(0, bytes);
  const auto length = std::bit_cast<std::uint64_t>(bytes);
  if (length == 0 || length > kMaxJsonBytes) {
    throw CheckpointError(concat(source.name(), " is not a safetensors file: it begins with a header length of ",
                                 length, ", which should be from 1 to ", kMaxJsonBytes, ". Download it again."));
  }
  if (length > source.size() - kLengthBytes) throw cut_off(source, kLengthBytes + length);
  return length;
}

/// True too if we do not know its type's size.
bool fills_its_range(const Entry& entry) {
  const bool is_wide = is_int64(entry.stored_type);
  const bool is_byte = is_uint8(entry.stored_type) || is_int8(entry.stored_type);
  if (entry.tensor.type == DType::other && !is_wide && !is_byte) return true;
  std::uint64_t needed = is_wide ? sizeof(std::int64_t) : size_of(entry.tensor.type);
  for (const std::int64_t extent : entry.tensor.shape) {
    if (__builtin_mul_overflow(needed, extent, &needed)) return false;
  }
  return needed == entry.end - entry.begin;
}

Entry read_tensor_entry(const Config& fields, StoredTensor tensor) {
  const std::vector<std::int64_t> range = fields.sizes("data_offsets");
  if (range.size() != 2 || range[0] > range[1]) fields.reject("data_offsets", "should be a start and an end, in order");
  Entry entry{std::move(tensor), fields.text("dtype"), static_cast<std::uint64_t>(range[0]),
              static_cast<std::uint64_t>(range[1])};
  entry.tensor.offset += entry.begin;
  entry.tensor.type = type_named(entry.stored_type);
  entry.tensor.shape = fields.sizes("shape");
  if (!fills_its_range(entry)) {
    throw tensor_error(entry.tensor, concat("is ", entry.stored_type, " of shape ", describe(entry.tensor.shape),
                                            ", which does not match its ", entry.end - entry.begin,
                                            " bytes. The file is damaged; download it again"));
  }
  return entry;
}

void check_layout(std::vector<Entry>& entries, const ByteSource& source, std::uint64_t data_start) {
  std::sort(entries.begin(), entries.end(), [](const Entry& left, const Entry& right) {
    return std::tie(left.begin, left.end) < std::tie(right.begin, right.end);
  });
  std::uint64_t end = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != end) {
      throw tensor_error(
          entry.tensor, concat(entry.begin < end ? "overlaps another" : "follows a gap", ": it starts at ", entry.begin,
                               " and should start at ", end, ". The file is damaged; download it again"));
    }
    end = entry.end;
  }
  const std::uint64_t needed = data_start + end;
  if (source.size() < needed) throw cut_off(source, needed);
  if (source.size() > needed) {
    throw CheckpointError(concat(source.name(), " has ", source.size(), " bytes, but its tensors end at ", needed,
                                 ". The file is damaged; download it again."));
  }
}

}  // namespace

void add_safetensors(const std::shared_ptr<const ByteSource>& source, TensorSet& tensors) {
  const std::uint64_t length = header_length(*source);
  const std::uint64_t data_start = kLengthBytes + length;
  const Config header = Config::parse(read_text(*source, kLengthBytes, length), "The header of " + source->name());
  std::vector<Entry> entries;
  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    entries.push_back(read_tensor_entry(header.object(name), {name, source, data_start, DType::other, {}}));
  }
  check_layout(entries, *source, data_start);
  for (Entry& entry : entries) tensors.add(std::move(entry.tensor), std::move(entry.stored_type));
}

}  // namespace tailrace
