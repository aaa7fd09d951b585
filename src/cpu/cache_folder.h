#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <utility>

namespace tailrace::cpu {

/// Where packed weights are kept between runs. No trouble with the disk is an error: the caller does without.
class CacheFolder {
 public:
  /// By TAILRACE_CACHE_DIR and TAILRACE_CACHE_GB. Throws InvalidArgumentError if the latter is no size.
  static CacheFolder from_environment();

  bool is_on() const { return !folder_.empty() && most_bytes_ > 0; }
  /// Different keys may share a path, so a file must hold its key.
  std::filesystem::path path_of(const std::string& key) const;
  void mark_used(const std::string& key) const;
  /// Removes our files, the longest unused first, until one of `bytes` fits the bound. False if it cannot be written.
  bool make_room(std::uint64_t bytes) const;

 private:
  CacheFolder(std::filesystem::path folder, double most_bytes) : folder_(std::move(folder)), most_bytes_(most_bytes) {}

  std::filesystem::path folder_;
  double most_bytes_;
};

/// A file of the cache that no reader finds until it is published. Otherwise it is removed with this object.
class CacheDraft {
 public:
  CacheDraft(const CacheFolder& folder, const std::string& key, std::uint64_t bytes);
  ~CacheDraft();
  CacheDraft(const CacheDraft&) = delete;
  CacheDraft& operator=(const CacheDraft&) = delete;

  /// False once anything has failed; `append` then does nothing.
  bool is_sound() const { return is_sound_; }
  const std::string& path() const { return path_; }
  void append(std::span<const std::byte> bytes);
  void publish();

 private:
  std::filesystem::path final_path_;
  std::string path_;
  int descriptor_ = -1;
  bool is_sound_ = false;
};

}  // namespace tailrace::cpu
