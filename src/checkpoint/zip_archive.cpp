#include "checkpoint/zip_archive.h"

#include <algorithm>

#include "checkpoint/advice.h"
#include "checkpoint/field_reader.h"
#include "checkpoint/json_text.h"

namespace tailrace {
namespace {

constexpr std::uint64_t kEndBytes = 22;
constexpr std::uint64_t kLocatorBytes = 20;
constexpr std::uint64_t kEnd64Bytes = 56;
constexpr std::uint64_t kLocalHeaderBytes = 30;
constexpr std::uint64_t kLongestComment = 0xffff;
/// Stands for a figure that is given in 64 bits elsewhere.
constexpr std::uint64_t kSeeZip64 = 0xffffffff;

struct Directory {
  std::uint64_t entries = 0;
  ZipRange range;
};

/// Reads the fields that both kinds of end record have, which are `count_size` and `offset_size` bytes long.
Directory read_end(FieldReader end, std::size_t skipped, std::size_t count_size, std::size_t offset_size) {
  end.bytes(skipped);
  Directory directory;
  directory.entries = end.number(count_size);
  directory.range.size = end.number(offset_size);
  directory.range.offset = end.number(offset_size);
  return directory;
}

std::string read_record(const ByteSource& source, const ZipRange& range, std::uint64_t limit, const char* record) {
  if (range.offset > limit || range.size > limit - range.offset) {
    throw damaged(source.name(), concat(record, " is said to take ", range.size, " bytes from byte ", range.offset,
                                        ", but must end by byte ", limit));
  }
  return read_text(source, range.offset, range.size);
}

/// `tail` is the end of the file. The result is where its end record starts, or npos.
std::size_t find_end(std::string_view tail) {
  if (tail.size() < kEndBytes) return std::string_view::npos;
  return tail.rfind("PK\5\6", tail.size() - kEndBytes);
}

Directory find_directory(const ByteSource& source) {
  const auto last_bytes = [&](std::uint64_t count) {
    count = std::min(count, source.size());
    return read_text(source, source.size() - count, count);
  };
  // Only an archive with a comment needs a search, which reads some tensors' bytes too.
  std::string tail = last_bytes(kLocatorBytes + kEndBytes);
  if (find_end(tail) != kLocatorBytes) tail = last_bytes(kLocatorBytes + kEndBytes + kLongestComment);
  const std::size_t end = find_end(tail);
  if (end == std::string_view::npos) {
    throw CheckpointError(concat(source.name(), " is cut off: its ", source.size(),
                                 " bytes do not end with a ZIP directory. ", kDownloadWhole, "."));
  }
  const auto fields = [&](std::string_view bytes) { return FieldReader(bytes, source.name(), "its ZIP end record"); };
  if (end >= kLocatorBytes) {
    FieldReader locator = fields(std::string_view(tail).substr(end - kLocatorBytes));
    if (locator.bytes(4) == "PK\6\7") {
      locator.bytes(4);
      const std::string end64 =
          read_record(source, {locator.number(8), kEnd64Bytes}, source.size(), "its ZIP64 end record");
      if (!end64.starts_with("PK\6\6")) throw damaged(source.name(), "its ZIP64 end record is missing");
      return read_end(fields(end64), 32, 8, 8);
    }
  }
  return read_end(fields(std::string_view(tail).substr(end)), 10, 2, 4);
}

/// The 64-bit figures among an entry's extra fields.
FieldReader zip64_figures(std::string_view extra, const std::string& file) {
  constexpr std::uint64_t kZip64Tag = 1;
  constexpr const char* kRecord = "a ZIP entry's extra field";
  for (FieldReader fields(extra, file, kRecord); fields.rest().size() >= 4;) {
    const std::uint64_t tag = fields.number(2);
    const std::string_view content = fields.bytes(fields.number(2));
    if (tag == kZip64Tag) return {content, file, kRecord};
  }
  return {{}, file, kRecord};
}

std::pair<std::string, ZipArchive::Entry> read_entry(FieldReader& fields, const std::string& file) {
  if (fields.bytes(4) != "PK\1\2") throw damaged(file, "its ZIP directory holds something other than entries");
  fields.bytes(4);  // Versions.
  const bool encrypted = (fields.number(2) & 1U) != 0;
  const bool compressed = fields.number(2) != 0;
  fields.bytes(8);  // Time and checksum.
  std::uint64_t stored_size = fields.number(4);
  std::uint64_t size = fields.number(4);
  const std::uint64_t name_size = fields.number(2);
  const std::uint64_t extra_size = fields.number(2);
  const std::uint64_t comment_size = fields.number(2);
  fields.bytes(8);  // Disk and attributes.
  std::uint64_t header_offset = fields.number(4);
  const std::string_view name = fields.bytes(name_size);
  FieldReader wide = zip64_figures(fields.bytes(extra_size), file);
  fields.bytes(comment_size);
  for (std::uint64_t* figure : {&size, &stored_size, &header_offset}) {
    if (*figure == kSeeZip64) *figure = wide.number(8);
  }
  const bool is_plain = !encrypted && !compressed;
  if (is_plain && size != stored_size) throw damaged(file, concat("its entry ", name, " has two sizes"));
  return {std::string(name), {header_offset, size, is_plain}};
}

}  // namespace

ZipArchive::ZipArchive(const ByteSource& source) : source_(source) {
  const Directory directory = find_directory(source);
  directory_offset_ = directory.range.offset;
  const std::string bytes = read_record(source, directory.range, source.size(), "its ZIP directory");
  FieldReader fields(bytes, source.name(), "its ZIP directory");
  for (std::uint64_t i = 0; i < directory.entries; ++i) {
    const auto [place, is_new] = entries_.insert(read_entry(fields, source.name()));
    if (!is_new) throw damaged(source.name(), concat("it has two entries named ", place->first));
  }
}

ZipRange ZipArchive::locate(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) throw damaged(source_.name(), concat("it has no entry ", name));
  const Entry& entry = found->second;
  if (!entry.is_plain) {
    throw CheckpointError(concat(source_.name(), " has a compressed or encrypted entry, ", name,
                                 ", which torch.save never writes. ", kSaveAsSafetensors, "."));
  }
  const std::string header =
      read_record(source_, {entry.header_offset, kLocalHeaderBytes}, directory_offset_, "an entry's header");
  if (!header.starts_with("PK\3\4")) throw damaged(source_.name(), concat("its entry ", name, " has no header"));
  FieldReader lengths(std::string_view(header).substr(kLocalHeaderBytes - 4), source_.name(), "an entry's header");
  const std::uint64_t offset = entry.header_offset + kLocalHeaderBytes + lengths.number(2) + lengths.number(2);
  if (offset > directory_offset_ || entry.size > directory_offset_ - offset) {
    throw damaged(source_.name(), concat("its entry ", name, " of ", entry.size, " bytes runs into its directory"));
  }
  return {offset, entry.size};
}

}  // namespace tailrace
