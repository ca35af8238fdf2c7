#pragma once

#include <cstdlib>
#include <string_view>

namespace onchip {

// Empty when the variable is not set.
inline std::string_view environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

inline bool environment_flag(const char* name) {
  const std::string_view value = environment(name);
  return !value.empty() && value != "0";
}

}  // namespace onchip
