#include "cpu/cache_folder.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace tailrace::cpu {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "tailrace-";
constexpr std::string_view kSuffix = ".packed";
constexpr std::string_view kDraftSuffix = ".draft";
constexpr double kDefaultGigabytes = 50;
/// A cache must not be what fills a disk.
constexpr std::uint64_t kSpareDiskBytes = std::uint64_t{1} << 30U;
/// A draft that has not grown for this long was left by a process that was killed.
constexpr std::chrono::minutes kAbandonedAfter(10);

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

fs::path chosen_folder() {
  if (const fs::path named = variable("TAILRACE_CACHE_DIR"); !named.empty()) return named;
  if (const fs::path caches = variable("XDG_CACHE_HOME"); caches.is_absolute()) return caches / "tailrace/weights";
  const fs::path home = variable("HOME");
  return home.empty() ? home : home / ".cache/tailrace/weights";
}

double chosen_gigabytes() {
  const std::string text = variable("TAILRACE_CACHE_GB");
  if (text.empty()) return kDefaultGigabytes;
  double gigabytes = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, gigabytes).ptr == end && gigabytes >= 0) return gigabytes;
  throw InvalidArgumentError(concat("TAILRACE_CACHE_GB is '", text, "'. Set it to the gigabytes of packed weights to ",
                                    "keep on disk, such as 20, or to 0 for none."));
}

struct CachedFile {
  std::chrono::system_clock::time_point used;
  std::uint64_t bytes = 0;
  fs::path path;
};

std::chrono::system_clock::time_point time_of(const timespec& time) {
  return std::chrono::system_clock::from_time_t(time.tv_sec) + std::chrono::microseconds(time.tv_nsec / 1000);
}

/// Ours alone, the longest unused first. Removes abandoned drafts on the way.
std::vector<CachedFile> list_files(const fs::path& folder) {
  std::vector<CachedFile> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kPrefix)) continue;
    // Another process may remove a file at any time.
    std::error_code gone;
    struct stat status {};
    if (::stat(entry.path().c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    const CachedFile file{std::max(time_of(status.st_atim), time_of(status.st_mtim)),
                          static_cast<std::uint64_t>(status.st_size), entry.path()};
    if (name.ends_with(kSuffix)) files.push_back(file);
    if (name.ends_with(kDraftSuffix) && time_of(status.st_mtim) < std::chrono::system_clock::now() - kAbandonedAfter) {
      fs::remove(file.path, gone);
    }
  }
  std::ranges::sort(files, {}, &CachedFile::used);
  return files;
}

}  // namespace

CacheFolder CacheFolder::from_environment() { return {chosen_folder(), chosen_gigabytes() * 1e9}; }

fs::path CacheFolder::path_of(const std::string& key) const {
  return folder_ / concat(kPrefix, std::hex, std::hash<std::string>()(key), kSuffix);
}

// A new time of modification would look like a write to other machines that have the file mapped.
void CacheFolder::mark_used(const std::string& key) const {
  const std::array<timespec, 2> accessed_now{{{0, UTIME_NOW}, {0, UTIME_OMIT}}};
  ::utimensat(AT_FDCWD, path_of(key).c_str(), accessed_now.data(), 0);
}

bool CacheFolder::make_room(std::uint64_t bytes) const {
  // Writing past this limit raises a signal.
  rlimit file_size{};
  if (static_cast<double>(bytes) > most_bytes_ || ::getrlimit(RLIMIT_FSIZE, &file_size) != 0 ||
      bytes > file_size.rlim_cur) {
    return false;
  }
  try {
    fs::create_directories(folder_);
    const std::vector<CachedFile> files = list_files(folder_);
    std::uint64_t total = bytes;
    for (const CachedFile& file : files) total += file.bytes;
    for (const CachedFile& file : files) {
      if (static_cast<double>(total) <= most_bytes_) break;
      fs::remove(file.path);
      total -= file.bytes;
    }
    return fs::space(folder_).available >= bytes + kSpareDiskBytes;
  } catch (const fs::filesystem_error&) {
    return false;
  }
}

CacheDraft::CacheDraft(const CacheFolder& folder, const std::string& key, std::uint64_t bytes)
    : final_path_(folder.path_of(key)), path_(concat(final_path_.string(), ".XXXXXX", kDraftSuffix)) {
  // Any file there has proved damaged, and should not count against the bound.
  ::unlink(final_path_.c_str());
  if (folder.make_room(bytes)) descriptor_ = ::mkostemps(path_.data(), kDraftSuffix.size(), O_CLOEXEC);
  is_sound_ = descriptor_ >= 0;
}

CacheDraft::~CacheDraft() {
  if (descriptor_ < 0) return;
  ::close(descriptor_);
  ::unlink(path_.c_str());
}

void CacheDraft::append(std::span<const std::byte> bytes) {
  while (is_sound_ && !bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count > 0) {
      bytes = bytes.subspan(static_cast<std::size_t>(count));
    } else if (count == 0 || errno != EINTR) {
      is_sound_ = false;
    }
  }
}

// It does not wait for the disk: the checksum finds out a file that a power cut left torn.
void CacheDraft::publish() { is_sound_ = ::rename(path_.c_str(), final_path_.c_str()) == 0; }

}  // namespace tailrace::cpu
