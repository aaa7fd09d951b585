#pragma once

#include <sys/stat.h>

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <string>

#include "base/error.h"
#include "base/mapping_guard.h"

namespace tailrace {

/// Tells whether mapped files still hold what they held when they were opened. Whatever was computed from them is sound
/// if a later `check` passes. Renaming, deleting, linking and touching a file change nothing.
/// Safe to use from many threads.
class FileWatch {
 public:
  /// While it lives, the files that its thread opens belong to a new watch.
  class Scope {
   public:
    Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    std::shared_ptr<FileWatch> outer_;
  };

  /// That of this thread's scope, or else one to which no file belongs.
  static std::shared_ptr<FileWatch> current();

  FileWatch() = default;
  FileWatch(const FileWatch&) = delete;
  FileWatch& operator=(const FileWatch&) = delete;
  ~FileWatch();

  /// Throws a CheckpointError that names the file, from the first change on. It takes a system call a file.
  void check();

 private:
  friend class File;

  struct Entry {
    Entry(const std::string& file_name, int open_file, const struct stat& when_opened, void* mapping);

    std::string name;
    int descriptor;
    struct stat status;
    MappingGuard guard;
    /// The system's number for its notices, and what they have told.
    int notices = -1;
    bool was_written = false;
    bool had_attributes_set = false;
  };

  /// Null outside any scope.
  static std::shared_ptr<FileWatch>& of_this_thread();
  static bool differ(const struct stat& before, const struct stat& after);
  static CheckpointError changed(const std::string& name);

  void add(const std::string& name, int descriptor, const struct stat& status, void* mapping);
  void remove(int descriptor);
  void read_notices();
  bool has_changed(Entry& entry);

  std::mutex mutex_;
  std::list<Entry> entries_;
  int inotify_ = -1;
  std::string failure_;
};

}  // namespace tailrace
