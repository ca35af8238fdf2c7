// Helps to bind the CUDA libraries, which are opened at run time.
#pragma once

#include <dlfcn.h>

#include <string>

#include "core/error.hpp"

namespace onchip::cuda {

template <typename Function>
bool find_symbol(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}

template <typename Function>
void require_symbol(void* library, const char* name, Function*& function) {
  if (!find_symbol(library, name, function)) {
    throw Failure(ONCHIP_MISSING_DEPENDENCY, std::string("the library has no function ") + name);
  }
}

// Why this thread's last dlopen failed.
inline std::string loader_error() {
  const char* error = dlerror();
  return error == nullptr ? "unknown error" : error;
}

// CUDA counts versions as 1000 * major + 10 * minor.
constexpr int cuda_version(int major, int minor) { return 1000 * major + 10 * minor; }
constexpr int major_version(int version) { return version / 1000; }

inline std::string version_text(int version) {
  return std::to_string(major_version(version)) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace onchip::cuda
