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

// Creates missing folders. Other processes see the old file or all of the new one, even after a crash.
std::error_code replace_file(const std::string& path, std::string_view contents);

}  // namespace onchip::cuda
