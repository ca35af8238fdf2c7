#include "gpu/jit/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>

namespace onchip::cuda {
namespace {

namespace fs = std::filesystem;

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

bool write_all(const Descriptor& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file.number(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(written);
  }
  return true;
}

std::optional<std::string> read_all(const Descriptor& file) {
  std::string contents;
  char buffer[16384];
  while (true) {
    const ssize_t count = read(file.number(), buffer, sizeof buffer);
    if (count == 0) return contents;
    if (count < 0 && errno != EINTR) return std::nullopt;
    if (count > 0) contents.append(buffer, count);
  }
}

std::error_code last_system_error() { return {errno, std::generic_category()}; }

// std::filesystem::create_directories takes no mode, and a later chmod would leave a gap.
std::error_code create_folders(const fs::path& folder, Readers readers) {
  fs::path prefix;
  for (const fs::path& part : folder) {
    prefix /= part;
    if (cuda::is_directory(prefix)) continue;
    if (mkdir(prefix.c_str(), readers == Readers::kAll ? 0755 : 0700) != 0 && errno != EEXIST)
      return last_system_error();
  }
  return {};
}

}  // namespace

bool is_directory(const std::string& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

std::vector<std::string> list_files(const std::string& directory) {
  std::vector<std::string> paths;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(directory)) {
    const bool hidden = entry.path().filename().string().starts_with('.');
    if (entry.is_regular_file() && !hidden) paths.push_back(entry.path().lexically_relative(directory).string());
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

std::vector<std::string> list_names(const std::string& directory) {
  std::vector<std::string> names;
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory, unreadable)) {
    names.push_back(entry.path().filename().string());
  }
  return names;
}

std::optional<std::string> read_file(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return file.number() < 0 ? std::nullopt : read_all(file);
}

// Checks the open file and not its folder, so it holds even where others can add, rename and replace files.
std::optional<std::string> read_trusted_file(const std::string& path) {
  // Without O_NONBLOCK, a FIFO under this name would block the call.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  struct stat status {};
  if (file.number() < 0 || fstat(file.number(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  const bool owner_is_trusted = status.st_uid == geteuid() || status.st_uid == 0;
  return owner_is_trusted && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0 ? read_all(file) : std::nullopt;
}

std::error_code replace_file(const std::string& path, std::string_view contents, Readers readers) {
  std::error_code error = create_folders(fs::path(path).parent_path(), readers);
  if (error) return error;

  std::string temporary = path + ".XXXXXX";
  const Descriptor file(mkostemp(temporary.data(), O_CLOEXEC));
  if (file.number() < 0) return last_system_error();
  // The folder decides who can read. Not every file system has modes, so a failure is no error.
  fchmod(file.number(), 0644);
  if (!write_all(file, contents) || fsync(file.number()) != 0 || std::rename(temporary.c_str(), path.c_str()) != 0) {
    error = last_system_error();
    unlink(temporary.c_str());
  }
  return error;
}

}  // namespace onchip::cuda
