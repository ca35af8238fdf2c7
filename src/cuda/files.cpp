#include "cuda/files.hpp"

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

std::error_code last_system_error() { return {errno, std::generic_category()}; }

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

std::optional<std::string> read_file(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (file.number() < 0) return std::nullopt;
  std::string contents;
  char buffer[16384];
  while (true) {
    const ssize_t count = read(file.number(), buffer, sizeof buffer);
    if (count == 0) return contents;
    if (count < 0 && errno != EINTR) return std::nullopt;
    if (count > 0) contents.append(buffer, count);
  }
}

std::error_code replace_file(const std::string& path, std::string_view contents) {
  std::error_code error;
  fs::create_directories(fs::path(path).parent_path(), error);
  if (error) return error;

  std::string temporary = path + ".XXXXXX";
  const Descriptor file(mkostemp(temporary.data(), O_CLOEXEC));
  if (file.number() < 0) return last_system_error();
  // A cache filled by root while an image is built must serve the user who runs it. Not every file system has modes.
  fchmod(file.number(), 0644);
  if (!write_all(file, contents) || fsync(file.number()) != 0 || std::rename(temporary.c_str(), path.c_str()) != 0) {
    error = last_system_error();
    unlink(temporary.c_str());
  }
  return error;
}

}  // namespace onchip::cuda
