// A block of E4M3 values in shared memory, as the quantiser laid it out, and its product with P.
#pragma once

#include "common/e4m3.h"
#include "sm90/common/shared_tile.cuh"
#include "sm90/forward/config.h"

namespace onchip {

// After the values come columns of ones, whose product is the sum of P.
template <int kColumns>
class alignas(1024) TransposedTile {
 public:
  static constexpr int kAllColumns = kColumns + kSumColumns;

  // The whole CTA calls this, once.
  ONCHIP_INLINE void write_ones() {
    if (threadIdx.x < sizeof ones_ / 4) ones_[threadIdx.x] = float_to_e4m3(1) * 0x01010101;
  }

  // One thread calls this.
  ONCHIP_INLINE void load(const char* from, ptx::Barrier& full) {
    full.arrive_expecting(sizeof values_);
    ptx::load_bytes(ptx::shared_address(values_), from, sizeof values_, full);
  }

  struct Steps {
    u32 address16;

    ONCHIP_INLINE u64 at(int key, int column) const {
      return ptx::wgmma_plain_descriptor(address16 + QuantizedLayout::in_v_block(key, column) / 16, 128,
                                         QuantizedLayout::in_v_block(0, 8));
    }

    // Only issues d = p v, plus d if `add`. One instruction takes at most 256 columns, so wide values take two.
    ONCHIP_INLINE void multiply(float (&d)[kAllColumns / 2], const u32* p, bool add) const {
      constexpr int kFirst = kColumns > 128 ? 128 : 0;
#pragma unroll
      for (int key = 0; key < kQuantizedBlockKeys; key += 32) {
        const bool adds = add || key > 0;
        if constexpr (kFirst > 0) ptx::Wgmma<kFirst>::template run<kE4M3, 0>(d, p + key / 8, at(key, 0), adds);
        ptx::Wgmma<kAllColumns - kFirst>::template run<kE4M3, 0>(d + kFirst / 2, p + key / 8, at(key, kFirst), adds);
      }
    }
  };

  template <int kCtas>
  ONCHIP_INLINE Steps operand() const {
    return {ptx::operand_address<kCtas>(values_)};
  }

 private:
  char values_[kQuantizedBlockKeys * kColumns];
  u32 ones_[kQuantizedBlockKeys * kSumColumns / 4];
};

}  // namespace onchip
