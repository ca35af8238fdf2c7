// Widens a tile of an E4M3 cache to Q's type, in place. In each slab, the 64 bytes of a row lie in its even 16-byte
// pieces, and its scale in piece 1.
#pragma once

#include "common/widen.cuh"
#include "sm90/forward/shared.cuh"

namespace onchip {

// A warpgroup calls this. Each warp takes every fourth group of 8 rows of a slab, with four lanes to a row.
template <int kWidth>
ONCHIP_INLINE void widen(SharedTile<kKeys, kWidth>& tile) {
  constexpr int kGroupBytes = 8 * kSlabRowBytes, kRowGroups = sizeof tile / kGroupBytes;
  const u32 thread = ptx::thread_here(), warp = thread / 32 % 4, row = thread % 32 / 4;
  const u32 first = tile.slab(0) + warp * kGroupBytes;
  const u32 codes_at = swizzled(first, row, thread % 4 * 2), scale_at = swizzled(first, row, 1);
  const auto has_group = [&](int i) { return i + 4 <= kRowGroups || i + warp < kRowGroups; };
  const auto scale_in = [](u32 address) { return *static_cast<const float*>(__cvta_shared_to_generic(address)); };
  uint4 codes = ptx::load_shared_16_bytes(codes_at);
  float scale = scale_in(scale_at);
#pragma unroll
  for (int i = 0; i < kRowGroups; i += 4) {
    if (!has_group(i)) break;
    const uint4 x = codes;
    const float own_scale = scale;
    if (has_group(i + 4)) {
      codes = ptx::load_shared_16_bytes(codes_at + (i + 4) * kGroupBytes);
      scale = scale_in(scale_at + (i + 4) * kGroupBytes);
    }
    __syncwarp();  // a row's lanes have read its scale
    store_widened<kDtype>(codes_at + i * kGroupBytes, x.x, x.y, own_scale);
    store_widened<kDtype>((codes_at ^ 16) + i * kGroupBytes, x.z, x.w, own_scale);
  }
}

}  // namespace onchip
