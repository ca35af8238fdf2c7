#include "gpu/jit/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <memory>

namespace onchip::cuda {
namespace {

namespace fs = std::filesystem;

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

std::optional<std::string> read_all(const File& file) {
  std::string contents;
  char buffer[16384];
  while (const size_t count = std::fread(buffer, 1, sizeof buffer, file.get())) contents.append(buffer, count);
  return std::ferror(file.get()) == 0 ? std::optional(std::move(contents)) : std::nullopt;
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

std::optional<std::string> read_file(const std::string& path) {
  const File file(std::fopen(path.c_str(), "re"), std::fclose);
  return file ? read_all(file) : std::nullopt;
}

// Checks the open file and not its folder, so it holds even where others can add, rename and replace files.
std::optional<std::string> read_trusted_file(const std::string& path) {
  // Without O_NONBLOCK, a FIFO under this name would block the call.
  const File file(fdopen(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK), "r"), std::fclose);
  struct stat status {};
  if (!file || fstat(fileno(file.get()), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  const bool owner_is_trusted = status.st_uid == geteuid() || status.st_uid == 0;
  return owner_is_trusted && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0 ? read_all(file) : std::nullopt;
}

std::error_code replace_file(const std::string& path, std::string_view contents, Readers readers) {
  std::error_code error = create_folders(fs::path(path).parent_path(), readers);
  if (error) return error;

  std::string temporary = path + ".XXXXXX";
  const int descriptor = mkostemp(temporary.data(), O_CLOEXEC);
  if (descriptor < 0) return last_system_error();
  // The folder decides who can read. Not every file system has modes, so a failure is no error.
  fchmod(descriptor, 0644);
  const File file(fdopen(descriptor, "w"), std::fclose);
  if (!file || std::fwrite(contents.data(), 1, contents.size(), file.get()) != contents.size() ||
      std::fflush(file.get()) != 0 || fsync(descriptor) != 0 || std::rename(temporary.c_str(), path.c_str()) != 0) {
    error = last_system_error();
    unlink(temporary.c_str());
  }
  return error;
}

}  // namespace onchip::cuda
