// Brings the quantiser's tile into shared memory. Each warp loads, and works on, rows of its own.
#pragma once

#include "portable/quantize/find.cuh"
#include "ptx/convert.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/shared.cuh"

namespace onchip {

inline constexpr QuantizeConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kDtype = kConfig.dtype == kE4M3 ? kFloat16 : kConfig.dtype;  // in shared memory
inline constexpr int kInputBytes = kConfig.dtype == kE4M3 ? 1 : 2;
inline constexpr int kDepth = kConfig.depth;
inline constexpr int kVColumns = kConfig.v_columns;
inline constexpr int kWarpRows = 32;

// The least and the most of some numbers. It starts empty.
struct alignas(8) Extremes {
  u32 least = ~0U, most = 0;

  ONCHIP_INLINE void add(Extremes other) { *this = {min(least, other.least), max(most, other.most)}; }
};

struct QuantizeShared {
  alignas(16) u8 tile[kConfig.tile_bytes()];
  alignas(16) u16 mean[kDepth], zeros[kDepth];
  union {
    float stored_centres[kCentres][kDepth];                   // of K, rotated and rounded
    float phase_costs[kConfig.kWarps][recipe::kValuePhases];  // of V
  };
  recipe::Distances distances[recipe::kKeySamples];
  u8 chosen[kQuantizedBlockKeys];  // the lowest bits of each row's KeyScale
  float2 sums[kConfig.kWarps];     // of each warp
  Extremes extremes[2][kConfig.kWarps];

  // All warps call this, once for each `round`.
  ONCHIP_INLINE Extremes extremes_in_cta(Extremes own, int round = 0) {
    own = {__reduce_min_sync(ptx::kAllLanes, own.least), __reduce_max_sync(ptx::kAllLanes, own.most)};
    if (ptx::lane() == 0) extremes[round][threadIdx.x / 32] = own;
    __syncthreads();
    for (const Extremes& other : extremes[round]) own.add(other);
    return own;
  }

  ONCHIP_INLINE float2 sums_in_cta(float2 x) {
    for (int mask = 16; mask > 0; mask /= 2) {
      x = {x.x + __shfl_xor_sync(ptx::kAllLanes, x.x, mask), x.y + __shfl_xor_sync(ptx::kAllLanes, x.y, mask)};
    }
    if (ptx::lane() == 0) sums[threadIdx.x / 32] = x;
    __syncthreads();  // all warps, once in the kernel
    x = {};
    for (int warp = 0; warp < kConfig.kWarps; ++warp) x = {x.x + sums[warp].x, x.y + sums[warp].y};
    return x;
  }
};
static_assert(sizeof(QuantizeShared) == kConfig.shared_bytes());

// A warp's rows of a tile that is kWidth channels wide. The spare bytes after each keep its accesses off one bank.
template <int kWidth>
struct WarpRows {
  static constexpr int kPitch = 2 * kWidth + 16;

  QuantizeShared& shared;
  int first = ptx::uniform(threadIdx.x / 32) * kWarpRows;

  ONCHIP_INLINE int end() const { return first + kWarpRows; }

  template <typename T>
  ONCHIP_INLINE T& at(int row, int channel) const {
    return *reinterpret_cast<T*>(shared.tile + row * kPitch + 2 * channel);
  }

  ONCHIP_INLINE u32 address(int row, int channel) const { return ptx::shared_address(&at<u8>(row, channel)); }

  // Those of V lie in the spare bytes, eight to a row.
  ONCHIP_INLINE uint4& centres_from(int channel) const { return at<uint4>(first + channel / 8, kWidth); }

  // Missing rows, and channels past the head's dim, become zeros.
  ONCHIP_INLINE void start_loading(const View& input, int dim, const QuantizeTile& tile) const {
    if (tile.missing == 0 && dim == kWidth) {
      copy<true>(input, dim, tile);
    } else {
      copy<false>(input, dim, tile);
    }
  }

  ONCHIP_INLINE void finish_loading() const {
    ptx::wait_for_copies();
    __syncwarp();
    if constexpr (kInputBytes == 1) widen();
  }

 private:
  // Each lane takes its own row from the front, and so overwrites only what it has read.
  ONCHIP_INLINE void widen() const {
#pragma unroll
    for (int channel = 0; channel < kWidth; channel += 16) {
      const uint4 x = at<uint4>(threadIdx.x, (kWidth + channel) / 2);
      const auto widened = [](u32 a, u32 b) {
        return uint4{ptx::e4m3_to_halves(a), ptx::e4m3_to_halves(a >> 16), ptx::e4m3_to_halves(b),
                     ptx::e4m3_to_halves(b >> 16)};
      };
      at<uint4>(threadIdx.x, channel) = widened(x.x, x.y);
      at<uint4>(threadIdx.x, channel + 8) = widened(x.z, x.w);
    }
    __syncwarp();
  }

  // A copy whose size is known takes a quarter of the instructions. E4M3 goes to the second half of its row.
  template <bool kWhole>
  ONCHIP_INLINE void copy(const View& input, int dim, const QuantizeTile& tile) const {
    constexpr int kBytes = kWidth * kInputBytes, kRowLanes = (kBytes & -kBytes) / 16;
    const int lane_row = first + ptx::lane() / kRowLanes, lane_byte = ptx::lane() % kRowLanes * 16;
    const u8* from =
        input.as<u8>() + input.offset(tile.origin, tile.first_token + lane_row, tile.head) * kInputBytes + lane_byte;
    const u32 to = address(lane_row, 0) + 2 * kWidth - kBytes + lane_byte;
#pragma unroll kWhole ? kWarpRows : 1
    for (int row = 0; row < kWarpRows; row += 32 / kRowLanes) {
#pragma unroll
      for (int byte = 0; byte < kBytes; byte += 16 * kRowLanes) {
        const int bytes = lane_row + row < tile.missing ? 0 : clamped(dim * kInputBytes - lane_byte - byte, 0, 16);
        ptx::copy_up_to_16_bytes(to + row * kPitch + byte, from + byte, kWhole ? 16 : bytes);
      }
      from += 32 / kRowLanes * kInputBytes * input.token_stride;
    }
  }
};

}  // namespace onchip
