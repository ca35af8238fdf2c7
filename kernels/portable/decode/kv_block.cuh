// A block of a decode warp's keys and values in shared memory: how it gets there, and the products that read it.
#pragma once

#include "common/cache_slot.cuh"
#include "portable/decode/queries.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/global.cuh"
#include "ptx/warp_mma.cuh"

namespace onchip {

inline constexpr int kColumns = kConfig.padded(kValueDim);
inline constexpr int kBlockKeys = kConfig.block_keys();

using Scores = float[kBlockKeys / 2];

class KvBlock {
 public:
  ONCHIP_INLINE explicit KvBlock(u32 address) : address_(address) {}

  // Loads a warp's keys from `first_key` on, for each of which a lane brings the slot. Those that are not wanted
  // become zeros.
  ONCHIP_INLINE void load(const DecodeParams& params, int first_key, CacheSlot slot, int kv_head) const {
    load_rows<kHeadDim>(address_ + first_key * kSlabRowBytes, slot.in_or_nan<Element>(params.k, params.pages, kv_head));
    load_rows<kValueDim>(values() + first_key * kSlabRowBytes,
                         slot.in_or_nan<Element>(params.v, params.pages, kv_head));
    if (kTokenScales && ptx::lane() < kWarpKeys) {
      const u32 to = scales() + 8 * (first_key + ptx::lane());
      // For a page that does not exist, an INT8 key's scale must say NaN, since its bytes cannot.
      ptx::copy_word_or_zero(to, kCache == kInt8Cache ? slot.in_or_nan<float>(params.scales.k, params.pages, kv_head)
                                                      : slot.in<float>(params.scales.k, params.pages, kv_head));
      ptx::copy_word_or_zero(to + 4, slot.in<float>(params.scales.v, params.pages, kv_head));
    }
  }

  static ONCHIP_INLINE void prefetch(const DecodeParams& params, CacheSlot slot, int kv_head) {
    if (params.pages.checked(slot.page) < 0 || ptx::lane() >= kWarpKeys) return;
    const auto lines = [&](const View& cache, int dim) {
      const char* row = *slot.in<Element>(cache, params.pages, kv_head);
#pragma unroll
      for (int slab = 0; slab < kConfig.slabs(dim); ++slab) ptx::prefetch_line(row + slab * kSlabRowBytes);
    };
    lines(params.k, kHeadDim);
    lines(params.v, kValueDim);
  }

  ONCHIP_INLINE void score(Scores& scores, const DecodeQueries& queries) const {
    const int lane = ptx::lane_here();
    int high[kBlockKeys / 2] = {}, low[kBlockKeys / 2] = {};  // by the two bytes of a query, with an INT8 cache
#pragma unroll
    for (int i = 0; i < kBlockKeys / 2; ++i) scores[i] = 0;
#pragma unroll
    for (int piece = 0; piece < kConfig.row_bytes(kDepth) / 16; piece += 2) {
      u32 left[8];
      queries.read(left, kByteCache ? piece : piece / 2);
      if constexpr (kByteCache) queries.read(left + 4, piece + 1);
#pragma unroll
      for (int key = 0; key < kBlockKeys; key += 16) {
        u32 keys[4];
        ptx::load_matrices(keys, at(address_, key, lane / 16 * 8 + lane % 8, piece, lane / 8 % 2));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float* sum = scores + key / 2 + i / 2 * 4;
          if constexpr (kCache == kInt8Cache) {
            ptx::warp_multiply_add_int8((i % 2 == 0 ? high : low) + key / 2 + i / 2 * 4, left + i % 2 * 4,
                                        keys[i / 2 * 2], keys[i / 2 * 2 + 1]);
          } else if constexpr (kByteCache) {
            ptx::warp_multiply_add<kProductType>(sum, left + i % 2 * 4, ptx::e4m3_to_halves(keys[i]),
                                                 ptx::e4m3_to_halves(keys[i] >> 16));
          } else if (i % 2 == 0) {
            ptx::warp_multiply_add<kProductType>(sum, left, keys[i], keys[i + 1]);
          }
        }
      }
    }
    if constexpr (kCache == kInt8Cache) {
#pragma unroll
      for (int i = 0; i < kBlockKeys / 2; ++i) scores[i] = static_cast<float>(256 * high[i] + low[i]);
    }
  }

  // With a cache of bytes, each 16 columns of `out` hold the even channels and then the odd ones.
  ONCHIP_INLINE void add_values(float (&out)[kColumns / 2], const u32 (&p)[kBlockKeys / 4]) const {
    const int lane = ptx::lane_here();
#pragma unroll
    for (int key = 0; key < kBlockKeys; key += 16) {
#pragma unroll
      for (int piece = 0; piece < kConfig.row_bytes(kColumns) / 16; piece += 2) {
        u32 x[4];
        ptx::load_matrices_transposed(x, at(values(), key, lane % 16, piece, lane / 16));
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          if constexpr (kByteCache) {
#pragma unroll
            for (int odd = 0; odd < 2; ++odd) {
              ptx::warp_multiply_add<kProductType>(out + 8 * piece + 4 * (i + odd), p + key / 4, channel_of(x[i], odd),
                                                   channel_of(x[i + 1], odd));
            }
          } else {
            ptx::warp_multiply_add<kProductType>(out + 4 * piece + 2 * i, p + key / 4, x[i], x[i + 1]);
          }
        }
      }
    }
  }

  // Of K and V, for the thread's n-th and next element of a row.
  ONCHIP_INLINE void read_scales(float2* two, int n) const {
    const uint4 x = ptx::load_shared_16_bytes(scales() + 8 * (4 * n + fragment::first_column()));
    two[0] = {__uint_as_float(x.x), __uint_as_float(x.y)};
    two[1] = {__uint_as_float(x.z), __uint_as_float(x.w)};
  }

 private:
  using Element = char[kConfig.row_bytes(1)];
  static constexpr int kSlabBytes = kBlockKeys * kSlabRowBytes;

  ONCHIP_INLINE u32 values() const { return address_ + kConfig.slabs(kHeadDim) * kSlabBytes; }
  ONCHIP_INLINE u32 scales() const { return values() + kConfig.slabs(kValueDim) * kSlabBytes; }

  // From two channels of two keys, one channel of both in float16.
  static ONCHIP_INLINE u32 channel_of(u32 four, int odd) {
    if constexpr (kCache == kInt8Cache) {
      return ptx::int8_to_halves(four >> 8 * odd);
    } else {
      return ptx::e4m3_to_halves(__byte_perm(four, 0, 0x3120) >> 16 * odd);
    }
  }

  // `first_row` and `first_piece` are constants, and the rest comes from the lane.
  static ONCHIP_INLINE u32 at(u32 tile, int first_row, int row, int first_piece, int piece) {
    return swizzled(tile + first_piece / 8 * kSlabBytes + first_row * kSlabRowBytes, row, first_piece % 8 + piece);
  }

  // Eight lanes copy 128 bytes of a row.
  template <int kDim>
  static ONCHIP_INLINE void load_rows(u32 tile, const void* found) {
    constexpr int kPieces = kConfig.row_bytes(kDim) / 16;
    const int lane = ptx::lane_here();
#pragma unroll
    for (int first = 0; first < kWarpKeys; first += 4) {
      const char* row = address_from_lane(found, first + lane / 8);
#pragma unroll
      for (int slab = 0; slab < kConfig.slabs(kDim); ++slab) {
        const bool in_row = 8 * slab + 8 <= kPieces || 8 * slab + lane % 8 < kPieces;
        ptx::copy_16_bytes_or_zeros(at(tile, first / 8 * 8, first % 8 + lane / 8, 8 * slab, lane % 8),
                                    row + 16 * (lane % 8) + slab * kSlabRowBytes, in_row && row != nullptr,
                                    ptx::Eviction::kFirst);
      }
    }
  }

  u32 address_;
};

}  // namespace onchip
