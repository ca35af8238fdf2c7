// Lets programs built against another version of onchip.h call this one.
#pragma once

#include <cstddef>

#include "api/refusal.hpp"

namespace onchip::api {

// Far above any real struct; a larger size is uninitialised memory.
inline constexpr size_t kMaxStructSize = 4096;

// No struct has grown yet, so every version is at least as large as this one.
template <typename Struct>
void check_struct_size(const char* name, const Struct* value, const char* initializer) {
  if (value == nullptr) refuse({name, " is null; it must point to a struct filled by ", initializer});
  if (value->struct_size < sizeof(Struct) || value->struct_size > kMaxStructSize) {
    refuse(
        {name, "->struct_size is ", value->struct_size, "; it must be ", sizeof(Struct), ", as set by ", initializer});
  }
}

// A newer caller's struct is accepted while the fields that this version lacks are zero, that is, unused.
template <typename Struct>
const Struct& check_arguments(const char* name, const Struct* args, const char* initializer) {
  check_struct_size(name, args, initializer);
  const auto* bytes = reinterpret_cast<const unsigned char*>(args);
  for (size_t at = sizeof(Struct); at < args->struct_size; ++at) {
    if (bytes[at] != 0) {
      refuse({name, "->struct_size is ", args->struct_size, " and a field past byte ", sizeof(Struct),
              " is set; that needs a newer onchip than this one, ", onchip_version()});
    }
  }
  return *args;
}

}  // namespace onchip::api
