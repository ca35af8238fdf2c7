// Brings the quantiser's tile into shared memory. Each warp loads, and works on, rows of its own.
#pragma once

#include "portable/quantize/find.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/shared.cuh"

namespace onchip {

inline constexpr QuantizeConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kDtype = kConfig.dtype;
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
  union {
    float exact[kCentres][kDepth];    // for K
    u32 pairs[kCentres][kDepth / 2];  // for Q: float16, in units of kCentreUnit times their scale
  } centres;
  u8 chosen[kQuantizedBlockKeys];  // the lowest bits of each row's KeyScale
  float centre_scales[kCentres];
  int mixed;
  float2 sums[kConfig.kWarps];  // of each warp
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

  // Missing rows, and channels past the head's dim, become zeros.
  ONCHIP_INLINE void start_loading(const QuantizeParams::Tensor& tensor, const QuantizeTile& tile) const {
    if (tile.missing == 0 && tensor.dim == kWidth) {
      copy<true>(tensor, tile);
    } else {
      copy<false>(tensor, tile);
    }
  }

  ONCHIP_INLINE void finish_loading() const {
    ptx::wait_for_copies();
    __syncwarp();
  }

 private:
  // A copy whose size is known takes a quarter of the instructions.
  template <bool kWhole>
  ONCHIP_INLINE void copy(const QuantizeParams::Tensor& tensor, const QuantizeTile& tile) const {
    constexpr int kRowLanes = (kWidth & -kWidth) / 8;
    const View& input = tensor.input;
    const int lane_row = first + ptx::lane() / kRowLanes;
    const int lane_channel = ptx::lane() % kRowLanes * 8;
    const u16* from =
        input.as<u16>() + input.offset(tile.origin, tile.first_token + lane_row, tile.head) + lane_channel;
#pragma unroll kWhole ? kWarpRows : 1
    for (int row = 0; row < kWarpRows; row += 32 / kRowLanes) {
#pragma unroll
      for (int channel = 0; channel < kWidth; channel += 8 * kRowLanes) {
        const int bytes = lane_row + row < tile.missing ? 0 : 2 * clamped(tensor.dim - lane_channel - channel, 0, 8);
        ptx::copy_up_to_16_bytes(address(lane_row + row, lane_channel + channel), from + channel, kWhole ? 16 : bytes);
      }
      from += 32 / kRowLanes * input.token_stride;
    }
  }
};

}  // namespace onchip
