#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/file_watch.h"

namespace tailrace {
namespace {

std::string reason(int error) { return std::generic_category().message(error); }

CheckpointError cannot_open(const std::filesystem::path& path, int error) {
  std::error_code not_a_link;
  const std::filesystem::path target = std::filesystem::read_symlink(path, not_a_link);
  if (error == ENOENT && !not_a_link) {
    return CheckpointError(concat(path.string(), " is a link to ", target.string(),
                                  ", which does not exist. Download the model again, or copy it with `cp -rL`."));
  }
  return CheckpointError(concat("Cannot open ", path.string(), ": ", reason(error), "."));
}

CheckpointError shrunk(const std::string& name, std::uint64_t size) {
  return CheckpointError(concat(name, " had ", size, " bytes when it was opened and is now shorter. ",
                                "Load the model once nothing is writing to its folder."));
}

}  // namespace

File::File(const std::filesystem::path& path) : name_(path.string()), watch_(FileWatch::of_this_thread()) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  descriptor_ = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor_ < 0) throw cannot_open(path, errno);
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    throw CheckpointError(concat("Cannot read ", name_, ": it is not a regular file."));
  }
  status_ = status;
  size_ = static_cast<std::uint64_t>(status.st_size);
  identity_ = concat(status.st_ino, ' ', size_, ' ', status.st_mtim.tv_sec, '.', status.st_mtim.tv_nsec, ' ',
                     status.st_ctim.tv_sec, '.', status.st_ctim.tv_nsec);
}

File::~File() {
  if (mapping_ != nullptr && watch_) watch_->remove(descriptor_);
  if (mapping_ != nullptr) ::munmap(mapping_, size_);
  ::close(descriptor_);
}

void File::read(std::uint64_t offset, std::span<std::byte> destination) const {
  check_range(offset, destination.size());
  while (!destination.empty()) {
    const ssize_t count = ::pread(descriptor_, destination.data(), destination.size(), static_cast<off_t>(offset));
    if (count == 0) throw shrunk(name_, size_);
    if (count < 0) {
      const int error = errno;
      if (error == EINTR) continue;
      throw CheckpointError(concat("Cannot read ", name_, " at byte ", offset, ": ", reason(error), "."));
    }
    offset += static_cast<std::uint64_t>(count);
    destination = destination.subspan(static_cast<std::size_t>(count));
  }
  struct stat now {};
  if (::fstat(descriptor_, &now) == 0 && FileWatch::differ(status_, now)) throw FileWatch::changed(name_);
}

std::span<const std::byte> File::map() const {
  if (size_ == 0) return {};
  const std::lock_guard lock(mapping_mutex_);
  if (mapping_ == nullptr) {
    // Touching a mapped page past the end of a file raises a signal.
    struct stat status {};
    if (::fstat(descriptor_, &status) == 0 && static_cast<std::uint64_t>(status.st_size) < size_) {
      throw shrunk(name_, size_);
    }
    void* mapping = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor_, 0);
    if (mapping == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr)
      const int error = errno;
      throw CheckpointError(concat("Cannot map the ", size_, " bytes of ", name_, ": ", reason(error), "."));
    }
    // A fault then reads megabytes at once, and maps them for a fraction of the work. It is only advice.
    ::madvise(mapping, size_, MADV_HUGEPAGE);
    mapping_ = mapping;
    if (watch_) watch_->add(name_, descriptor_, status_, mapping);
  }
  return {static_cast<const std::byte*>(mapping_), size_};
}

void File::release(std::uint64_t offset, std::uint64_t bytes) const {
  // A fault may have mapped this much around the bytes.
  constexpr std::uint64_t kHugePage = std::uint64_t{2} << 20U;
  const std::lock_guard lock(mapping_mutex_);
  const std::uint64_t start = offset / kHugePage * kHugePage;
  const std::uint64_t end = std::min(round_up(offset + bytes, kHugePage), size_);
  if (mapping_ != nullptr && start < end) ::madvise(static_cast<char*>(mapping_) + start, end - start, MADV_DONTNEED);
}

}  // namespace tailrace
