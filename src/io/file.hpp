// Reading a file by mapping it, and replacing one so that it is always whole.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <system_error>
#include <utility>

#include "../base/error.hpp"

namespace marvin {

inline std::string system_message() { return std::generic_category().message(errno); }

class FileDescriptor {
 public:
  explicit FileDescriptor(int number) : number_(number) {}
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  ~FileDescriptor() { close(); }

  bool close() { return number_ < 0 || ::close(std::exchange(number_, -1)) == 0; }
  int number() const { return number_; }

 private:
  int number_;
};

class MappedFile {
 public:
  explicit MappedFile(const std::string& path) {
    // Without O_NONBLOCK, opening a pipe would wait for its writer.
    const FileDescriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat status{};
    if (file.number() < 0 || ::fstat(file.number(), &status) != 0) {
      fail("cannot open ", quote(path), ": ", system_message());
    }
    if (!S_ISREG(status.st_mode)) fail(quote(path), S_ISDIR(status.st_mode) ? " is a folder," : " is", " not a file");
    if (status.st_size == 0) fail(quote(path), " is empty");
    size_ = status.st_size;
    start_ = ::mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.number(), 0);
    if (start_ == MAP_FAILED) fail("cannot read ", quote(path), ": ", system_message());
    const std::lock_guard lock(all().mutex);
    all().names[start_] = {size_, quote(path)};
  }
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile() {
    const std::lock_guard lock(all().mutex);
    all().names.erase(start_);
    ::munmap(start_, size_);
  }

  std::string_view bytes() const { return {static_cast<const char*>(start_), size_}; }

  // The quoted name of the file that is mapped there, if any is. No thread reads a file while it holds the lock.
  static std::string_view name_at(const void* address) {
    const std::lock_guard lock(all().mutex);
    const auto file = all().names.lower_bound(address);
    if (file == all().names.end()) return {};
    const auto& [size, name] = file->second;
    return address < static_cast<const char*>(file->first) + size ? std::string_view(name) : "";
  }

 private:
  struct All {
    std::mutex mutex;
    std::map<const void*, std::pair<std::size_t, std::string>, std::greater<>> names;
  };

  static All& all() {
    static auto* const files = new All;  // Outlives global nets.
    return *files;
  }

  void* start_ = nullptr;
  std::size_t size_ = 0;
};

inline bool file_exists(const std::string& path) { return ::access(path.c_str(), F_OK) == 0; }

inline std::string folder_of(const std::string& path) {
  const std::string folder = std::filesystem::path(path).parent_path();
  return folder.empty() ? "." : folder;
}

// Two names of one file, which need not exist yet, give the same result.
inline std::string real_path(const std::string& path) {
  std::error_code error;
  const std::string real = std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  return error ? path : real;
}

// A process id would not do: containers and machines that share a folder have the same ones.
inline std::string unique_name() {
  std::random_device entropy;
  return text(std::hex, entropy(), '-', entropy());
}

// Written beside its target, which it replaces only on commit(). Dropped without that, it leaves nothing behind.
class OutputFile {
 public:
  explicit OutputFile(std::string path)
      : path_(std::move(path)), target_(real_path(path_)), draft_(draft_name(target_)), file_(create_draft()) {}
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile() { ::unlink(draft_.c_str()); }

  void write(std::string_view bytes) {
    unsent_ += bytes.size();
    while (!bytes.empty()) {
      const ssize_t written = ::write(file_.number(), bytes.data(), bytes.size());
      check(written >= 0 || errno == EINTR);
      bytes.remove_prefix(greater<ssize_t>(written, 0));
    }
    // The disk starts on it now, or finish() would wait for gigabytes. Errors show there.
    if (unsent_ >= kSentAtOnce) ::sync_file_range(file_.number(), 0, 0, SYNC_FILE_RANGE_WRITE), unsent_ = 0;
  }

  // Puts it on the disk, still under its draft's name.
  void finish() { check(file_.number() < 0 || (::fsync(file_.number()) == 0 && file_.close())); }

  void commit() {
    finish();
    check(::rename(draft_.c_str(), target_.c_str()) == 0);
    const FileDescriptor folder(::open(folder_of(target_).c_str(), O_RDONLY | O_CLOEXEC));
    ::fsync(folder.number());  // Makes the new name last. Not every file system can.
  }

  // Those that killed processes left, of the targets whose file names `is_ours` accepts.
  template <class Test>
  static void remove_drafts(const std::string& folder, const Test& is_ours) {
    std::error_code error;
    for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
      const std::string name = entry.path().filename();
      if (!name.starts_with('.') || !name.ends_with(kDraftEnding)) continue;
      if (is_ours(entry.path().stem().stem().string().substr(1))) std::filesystem::remove(entry, error);
    }
  }

 private:
  static constexpr std::string_view kDraftEnding = ".marvin-partial";
  static constexpr std::size_t kSentAtOnce = 16 << 20;

  static std::string draft_name(const std::string& target) {
    constexpr std::size_t kKept = 200;  // A name has at most 255 bytes.
    const std::string name = std::filesystem::path(target).filename();
    return text(folder_of(target), "/.", name.substr(0, kKept), '.', unique_name(), kDraftEnding);
  }

  int create_draft() const {
    std::error_code error;
    const auto status = std::filesystem::status(target_, error);
    if (exists(status) && !is_regular_file(status)) fail("cannot write ", quote(path_), ": it is not a plain file");
    std::filesystem::create_directories(folder_of(target_), error);
    if (error) fail("cannot make the folder of ", quote(path_), ": ", error.message());
    // A private file stays private when it is replaced.
    const mode_t mode = exists(status) ? static_cast<mode_t>(status.permissions()) & 0777 : 0666;
    const int number = ::open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    check(number >= 0);
    return number;
  }

  void check(bool succeeded) const {
    if (!succeeded) fail("cannot write ", quote(path_), ": ", system_message());
  }

  std::string path_;
  std::string target_;
  std::string draft_;
  FileDescriptor file_;
  std::size_t unsent_ = 0;
};

}  // namespace marvin
