// The few file operations that the kernel cache and the kernel sources need.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

namespace onchip::cuda {

bool is_directory(const std::string& path);

// The paths, from `directory` and sorted, of the files under it that are not hidden.
std::vector<std::string> list_files(const std::string& directory);

std::optional<std::string> read_file(const std::string& path);

// Reads a regular file that only this user or root can have written. Any other file counts as absent.
std::optional<std::string> read_trusted_file(const std::string& path);

// Who may read the folders that replace_file creates. Only their owner may write to them, whatever the umask.
enum class Readers { kOwner, kAll };

// Creates missing folders. Other processes see the old file or all of the new one, even after a crash.
std::error_code replace_file(const std::string& path, std::string_view contents, Readers readers = Readers::kOwner);

}  // namespace onchip::cuda
