// Lets programs built against another version of onchip.h call this one.
#pragma once

#include <cstddef>
#include <cstring>

#include "core/error.hpp"

namespace onchip::api {

// Far above any real struct; a larger size is uninitialised memory.
inline constexpr size_t kMaxStructSize = 4096;

// A struct's size in the oldest release. A new field must begin past the padding that ended the struct before.
template <typename Struct>
inline constexpr size_t kOldestSize = sizeof(Struct);
template <>
inline constexpr size_t kOldestSize<onchip_attention_args> = offsetof(onchip_attention_args, indices);
template <>
inline constexpr size_t kOldestSize<onchip_backward_args> = offsetof(onchip_backward_args, d_score_tensors);
template <>
inline constexpr size_t kOldestSize<onchip_quantize_args> = offsetof(onchip_quantize_args, precision);
template <>
inline constexpr size_t kOldestSize<onchip_paged_args> = offsetof(onchip_paged_args, unit_scales);
template <>
inline constexpr size_t kOldestSize<onchip_append_args> = offsetof(onchip_append_args, unit_scales);

template <typename Struct>
void check_struct_size(const char* name, const Struct* value, const char* initializer) {
  if (value == nullptr) refuse({name, " is null; it must point to a struct filled by ", initializer});
  if (value->struct_size < kOldestSize<Struct> || value->struct_size > kMaxStructSize) {
    refuse(
        {name, "->struct_size is ", value->struct_size, "; it must be ", sizeof(Struct), ", as set by ", initializer});
  }
}

// The caller's struct as this version declares it. Fields that an older caller lacks are zero, that is, unused; those
// that only a newer caller has must be.
template <typename Struct>
class Arguments {
 public:
  Arguments(const char* name, const Struct* args, const char* initializer) : args_(args) {
    check_struct_size(name, args, initializer);
    const auto* bytes = reinterpret_cast<const unsigned char*>(args);
    for (size_t at = sizeof(Struct); at < args->struct_size; ++at) {
      if (bytes[at] != 0) {
        refuse({name, "->struct_size is ", args->struct_size, " and a field past byte ", sizeof(Struct),
                " is set; that needs a newer onchip than this one, ", onchip_version()});
      }
    }
    if (args->struct_size < sizeof(Struct)) {
      extended_ = {};
      std::memcpy(&extended_, bytes, args->struct_size);
      args_ = &extended_;
    }
  }
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;

  const Struct& operator*() const { return *args_; }
  const Struct* operator->() const { return args_; }

 private:
  const Struct* args_;
  Struct extended_;  // set for an older caller only
};

}  // namespace onchip::api
