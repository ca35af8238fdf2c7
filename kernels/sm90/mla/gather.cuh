// How a value warp of the MLA kernel fetches its 8 rows of a stage without TMA. Eight lanes read 128 bytes of a row, so
// it takes two rounds of four rows. No instruction waits for another here: beside wgmma, each that goes through the
// shared-memory pipe takes over 100 cycles.
#pragma once

#include "common/widen.cuh"
#include "sm90/mla/shared.cuh"

namespace onchip {

inline constexpr int kGatherRounds = 2;

struct GatheredRow {
  const char *v, *k;
  bool exists;  // else it becomes zeros
};

class Gather {
 public:
  static constexpr int kScaledBlocks = kValueDim / MlaConfig::kScaledChannels;

  ONCHIP_INLINE Gather(const Stage& stage, int warp)
      : first_(stage.v.slab(0) + 8 * warp * kSlabRowBytes), lane_(ptx::lane_here()) {}

  ONCHIP_INLINE int row(int round) const { return 4 * round + lane_ / 8; }

  // An ordinary head comes this way only as Q.
  ONCHIP_INLINE void copy(int round, const GatheredRow& from) const {
    if constexpr (kVInK) copy_slabs<kValueDim / kSlabColumns>(round, 0, from.v, from.exists);
    copy_k(round, from);
  }

  // There are too few registers to hold loads of E4M3, so a row is copied into its own last slabs and widened there.
  // Tokens of 656 bytes do not start on lines, and a copy that straddles two costs twice. So each slab takes one line.
  // Returns where this lane's share of the first block lies.
  ONCHIP_INLINE u32 copy_narrow(int round, const GatheredRow& from) const {
    const u32 skew = reinterpret_cast<u64>(from.v) / 16 % 8, piece = lane_ % 8;
    const u32 first = first_ + kFirstNarrowSlab * Slab::kSlabBytes + row(round) * kSlabRowBytes;
#pragma unroll
    for (int line = 0; line <= kScaledBlocks; ++line) {
      const bool in_row = line == 0 ? piece >= skew : line < kScaledBlocks || piece < skew;
      copy_piece(first + 16 * piece + line * Slab::kSlabBytes, from.v - 16 * skew + 128 * line, from.exists && in_row);
    }
    copy_k(round, from);
    return first + (skew + piece) / 8 * Slab::kSlabBytes + (skew + piece) % 8 * 16;
  }

  // Among the eight lanes of a row, lane 4 * round + block brings that scale. A block overwrites only lines that are
  // read by then.
  ONCHIP_INLINE void widen(const u32 (&narrow)[kGatherRounds], float own_scale) const {
    struct Piece {
      uint4 bytes;
      float scale;
    };
    const auto read = [&](int i) {
      const int round = i / kScaledBlocks, block = i % kScaledBlocks;
      return Piece{ptx::load_shared_16_bytes(narrow[round] + block * Slab::kSlabBytes),
                   __shfl_sync(ptx::kAllLanes, own_scale, 4 * round + block, 8)};
    };
    // The lanes of a block's second slab start with their other half, and so with other banks.
    const bool swap = lane_ % 8 >= 4;
    Piece next = read(0);
#pragma unroll
    for (int i = 0; i < kGatherRounds * kScaledBlocks; ++i) {
      const auto [x, scale] = next;
      __syncwarp();
      const u32 offset = i % kScaledBlocks * 2 * Slab::kSlabBytes;
      const u32 to = swizzled(first_ + swap * Slab::kSlabBytes, row(i / kScaledBlocks), lane_ % 4 * 2 + swap);
      store_widened<kDtype>(to + offset, swap ? x.z : x.x, swap ? x.w : x.y, scale);
      const u32 low = swap ? x.x : x.z, high = swap ? x.y : x.w;
      if (i + 1 < kGatherRounds * kScaledBlocks) next = read(i + 1);  // any sooner, it would spill
      store_widened<kDtype>((to ^ 16) + offset, low, high, scale);
    }
  }

 private:
  static constexpr int kFirstNarrowSlab = kValueDim / kSlabColumns - kScaledBlocks - 1;

  ONCHIP_INLINE void copy_piece(u32 to, const char* from, bool exists) const {
    ptx::copy_16_bytes_or_zeros(to, from + 16 * (lane_ % 8), exists, ptx::Eviction::kNormal);
  }

  template <int kSlabs>
  ONCHIP_INLINE void copy_slabs(int round, u32 offset, const char* from, bool exists) const {
    const u32 to = swizzled(first_, row(round), lane_ % 8) + offset;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      copy_piece(to + slab * Slab::kSlabBytes, from + slab * kSlabRowBytes, exists);
  }

  ONCHIP_INLINE void copy_k(int round, const GatheredRow& from) const {
    if constexpr (kKeySlabs > 0) copy_slabs<kKeySlabs>(round, sizeof(Stage::v), from.k, from.exists);
  }

  u32 first_, lane_;
};

}  // namespace onchip
