// Finds a key in a paged cache.
#pragma once

#include "common/e4m3.h"
#include "common/key_source.h"
#include "common/visibility.h"
#include "ptx/control.cuh"

namespace onchip {

// NaN in every type, as long as the longest row of a cache.
struct alignas(16) NanRow {
  u32 words[128];

  ONCHIP_CONSTEXPR NanRow() : words{} {
    for (u32& word : words) word = ~0U;
  }
};
__device__ const NanRow kNanRow;

struct CacheSlot {
  int page;   // unchecked
  int token;  // -1 if the key is not wanted

  // Keys outside `wanted`, which must lie within the sequence, get page -1 and leave the table unread.
  static ONCHIP_INLINE CacheSlot of(const Pages& pages, int sequence, int key, Range wanted) {
    if (!wanted.contains(key)) return {-1, -1};
    const int index = pages.size.floor(key);
    return {pages.entry(sequence, index), key - index * pages.size.value()};
  }

  // Null if the page does not exist.
  template <typename T>
  ONCHIP_INLINE const T* in(const View& view, const Pages& pages, int head) const {
    return pages.checked(page) < 0 ? nullptr : view.as<const T>() + view.offset(page, token, head);
  }

  // The same for elements whose size is known only at run time.
  ONCHIP_INLINE const u8* bytes_in(const View& view, const Pages& pages, int head, int element_bytes) const {
    return pages.checked(page) < 0 ? nullptr : view.as<const u8>() + view.offset(page, token, head) * element_bytes;
  }

  // Like in(), but a wanted key whose page does not exist reads as NaN, so that the result cannot pass for an answer.
  template <typename T>
  ONCHIP_INLINE const void* in_or_nan(const View& view, const Pages& pages, int head) const {
    const void* missing = token < 0 ? nullptr : &kNanRow;
    return pages.checked(page) < 0 ? missing : view.as<const T>() + view.offset(page, token, head);
  }
};

ONCHIP_INLINE float static_scale(const View& scales, int sequence, int head) {
  return scales.present() ? scales.as<const float>()[scales.offset(sequence, 0, head)] : 1;
}

// The stored bits of the block scale for a column, from a token's row of scales. They are E8M0 if `exponents`.
ONCHIP_INLINE u32 block_scale_bits(const StoredRows& from, const void* row, int column, bool exponents) {
  const i64 block = (column >> from.log2_scaled_channels) * from.scales.dim_stride;
  return exponents ? static_cast<const u8*>(row)[block] : static_cast<const u32*>(row)[block];
}

ONCHIP_INLINE float block_scale(u32 bits, bool exponents) {
  return exponents ? e8m0_to_float(bits) : __uint_as_float(bits);
}

ONCHIP_INLINE const char* address_from_lane(const void* address, int lane) {
  return reinterpret_cast<const char*>(__shfl_sync(ptx::kAllLanes, reinterpret_cast<u64>(address), lane));
}

}  // namespace onchip
