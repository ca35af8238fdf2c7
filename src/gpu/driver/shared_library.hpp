// Helps to bind the CUDA libraries, which are opened at run time.
#pragma once

#include <dlfcn.h>

#include <string>

#include "core/error.hpp"

namespace onchip::cuda {

// The base of a table of functions, each of which is initialised with find().
struct SharedLibrary {
  struct Symbol {
    void* address;

    template <typename Function>
    operator Function*() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function*>(address);
    }
  };

  [[nodiscard]] Symbol find(const char* name) const {
    void* address = dlsym(handle, name);
    if (address == nullptr) refuse({"the library has no function ", name}, ONCHIP_MISSING_DEPENDENCY);
    return {address};
  }

  void* handle;
};

// Why this thread's last dlopen failed.
inline std::string loader_error() {
  const char* error = dlerror();
  return error == nullptr ? "unknown error" : error;
}

// CUDA counts versions as 1000 * major + 10 * minor.
constexpr int cuda_version(int major, int minor) { return 1000 * major + 10 * minor; }
constexpr int major_version(int version) { return version / 1000; }

inline std::string version_text(int version) { return joined({major_version(version), ".", version % 1000 / 10}); }

}  // namespace onchip::cuda
