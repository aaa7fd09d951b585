#include "base/file_watch.h"

#include <sys/inotify.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

namespace tailrace {
namespace {

/// A notice follows its change by a moment.
constexpr std::chrono::milliseconds kNoticeDelay(20);

bool same(const timespec& first, const timespec& second) {
  return first.tv_sec == second.tv_sec && first.tv_nsec == second.tv_nsec;
}

CheckpointError unreadable(const std::string& name) {
  return CheckpointError(concat("Part of ", name, " can no longer be read: it was cut short, or its storage failed. ",
                                "Check the file, and load the model again."));
}

}  // namespace

FileWatch::Scope::Scope() : outer_(std::exchange(of_this_thread(), std::make_shared<FileWatch>())) {}

FileWatch::Scope::~Scope() { of_this_thread() = std::move(outer_); }

FileWatch::Entry::Entry(const std::string& file_name, int open_file, const struct stat& when_opened, void* mapping)
    : name(file_name),
      descriptor(open_file),
      status(when_opened),
      guard(mapping, static_cast<std::size_t>(when_opened.st_size)) {}

std::shared_ptr<FileWatch>& FileWatch::of_this_thread() {
  thread_local std::shared_ptr<FileWatch> watch;
  return watch;
}

std::shared_ptr<FileWatch> FileWatch::current() {
  return of_this_thread() ? of_this_thread() : std::make_shared<FileWatch>();
}

FileWatch::~FileWatch() {
  if (inotify_ >= 0) ::close(inotify_);
}

bool FileWatch::differ(const struct stat& before, const struct stat& after) {
  return before.st_size != after.st_size || !same(before.st_mtim, after.st_mtim);
}

CheckpointError FileWatch::changed(const std::string& name) {
  return CheckpointError(concat(name, " was written to while the model was reading it. Load the model once nothing is ",
                                "writing there. To replace a file that is in use, write a new one and rename it."));
}

void FileWatch::add(const std::string& name, int descriptor, const struct stat& status, void* mapping) {
  const std::lock_guard lock(mutex_);
  if (inotify_ < 0) inotify_ = ::inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
  entries_.emplace_back(name, descriptor, status, mapping).notices =
      ::inotify_add_watch(inotify_, concat("/proc/self/fd/", descriptor).c_str(), IN_MODIFY | IN_ATTRIB);
}

void FileWatch::remove(int descriptor) {
  const std::lock_guard lock(mutex_);
  entries_.remove_if([&](const Entry& entry) { return entry.descriptor == descriptor; });
}

void FileWatch::read_notices() {
  std::array<char, 4096> bytes{};
  for (ssize_t count = 0; (count = ::read(inotify_, bytes.data(), bytes.size())) > 0;) {
    inotify_event notice{};
    for (ssize_t at = 0; at < count; at += static_cast<ssize_t>(sizeof notice + notice.len)) {
      std::memcpy(&notice, &bytes[at], sizeof notice);
      for (Entry& entry : entries_) {
        entry.was_written |= entry.notices == notice.wd && (notice.mask & IN_MODIFY) != 0;
        entry.had_attributes_set |= entry.notices == notice.wd && (notice.mask & IN_ATTRIB) != 0;
      }
    }
  }
}

// A write moves both times before any of its bytes can be read. But `cp -p` then sets the time of modification back,
// and `touch` moves it without writing, so the notices decide where there are any. A network's file system gives none.
bool FileWatch::has_changed(Entry& entry) {
  struct stat now {};
  if (::fstat(entry.descriptor, &now) != 0) throw unreadable(entry.name);
  if (!differ(entry.status, now) && same(entry.status.st_ctim, now.st_ctim)) return false;
  std::this_thread::sleep_for(kNoticeDelay);
  if (::fstat(entry.descriptor, &now) != 0 || now.st_size != entry.status.st_size) return true;
  const bool seems_written = differ(entry.status, now);
  read_notices();
  entry.status = now;
  const bool was_touched = std::exchange(entry.had_attributes_set, false);
  return entry.was_written || (seems_written && !was_touched);
}

void FileWatch::check() {
  const std::lock_guard lock(mutex_);
  if (!failure_.empty()) throw CheckpointError(failure_);
  if (entries_.empty()) return;
  MappingGuard::take_first_place();
  try {
    for (Entry& entry : entries_) {
      if (has_changed(entry)) throw changed(entry.name);
      if (entry.guard.has_failed()) throw unreadable(entry.name);
    }
  } catch (const CheckpointError& error) {
    failure_ = error.what();
    throw;
  }
}

}  // namespace tailrace
