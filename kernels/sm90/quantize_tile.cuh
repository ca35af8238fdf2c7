// Finds the quantiser's tile and brings it into shared memory. Each warp loads, and works on, rows of its own.
#pragma once

#include "ptx/async_copy.cuh"
#include "ptx/control.cuh"
#include "ptx/shared.cuh"
#include "sm90/quantize_params.h"

namespace onchip {

inline constexpr QuantizeTiling kTiling{kDepth, kVColumns, kBlockKeys};
inline constexpr int kWarpRows = kBlockKeys / kTiling.warps();
inline constexpr float kNaN = __builtin_bit_cast(float, 0x7fc00000);
// The part of the layout that is known when compiling.
inline constexpr QuantizedLayout kBlockLayout{.v_columns = kVColumns, .block_keys = kBlockKeys};

struct QuantizeShared {
  alignas(16) u8 tile[kTiling.tile_bytes()];
  float centre[kDepth];  // K's, rotated
  float2 sums[4];        // of each warp
  u32 largest[4];

  ONCHIP_INLINE u32 largest_in_block(u32 x) {
    x = __reduce_max_sync(ptx::kAllLanes, x);
    if (ptx::lane() == 0) largest[threadIdx.x / 32] = x;
    __syncthreads();  // all warps, once in the kernel
    for (int warp = 0; warp < kTiling.warps(); ++warp) x = greater(x, largest[warp]);
    return x;
  }

  ONCHIP_INLINE float2 sums_in_block(float2 x) {
    for (int mask = 16; mask > 0; mask /= 2) {
      x = {x.x + __shfl_xor_sync(ptx::kAllLanes, x.x, mask), x.y + __shfl_xor_sync(ptx::kAllLanes, x.y, mask)};
    }
    if (ptx::lane() == 0) sums[threadIdx.x / 32] = x;
    __syncthreads();  // likewise
    x = {};
    for (int warp = 0; warp < kTiling.warps(); ++warp) x = {x.x + sums[warp].x, x.y + sums[warp].y};
    return x;
  }
};
static_assert(sizeof(QuantizeShared) == kTiling.shared_bytes());

// One head of a block of tokens. Queries are cut into blocks, and those numbered, just as keys are.
struct QuantizeTile {
  int slot = 0;
  int head = 0;
  int sequence = -1;         // -1: none holds these tokens
  int origin = 0;            // see Sequence
  int first_token = 0;       // counted from the origin
  int missing = kBlockKeys;  // rows before the first that exists
  i64 first_in_batch = 0;    // the first token, counted through the whole batch

  template <bool kQueries>
  static ONCHIP_INLINE QuantizeTile find(const Sequences& batch, const QuantizeParams::Tensor& tensor, int number) {
    QuantizeTile tile{tensor.heads.floor(number), tensor.heads.remainder(number)};
    if (!batch.packed() && tile.slot == 0) return tile;
    const int index = batch.packed() ? holder<kQueries>(batch, tile.slot) : tensor.blocks.floor(tile.slot - 1);
    const Sequence run = as_keys<kQueries>(batch, index);
    const int block = tile.slot - static_cast<int>(kBlockLayout.first_slot(run, batch.packed()));
    if (block >= kBlockLayout.blocks(run.lengths.keys)) return tile;
    tile.sequence = index < batch.count ? index : -1;
    tile.origin = run.kv_origin;
    tile.first_token = kBlockLayout.first_key(run.lengths.keys) + block * kBlockKeys;
    tile.missing = greater(-tile.first_token, 0);
    tile.first_in_batch = i64{run.kv_origin} * (batch.packed() ? 1 : run.lengths.keys) + tile.first_token;
    return tile;
  }

  ONCHIP_INLINE bool empty() const { return missing == kBlockKeys; }

 private:
  // Indices -1 and `count` are the queries before and after all sequences.
  template <bool kQueries>
  static ONCHIP_INLINE Sequence as_keys(const Sequences& batch, int index) {
    const int piece = index < 0 ? batch.count : index < batch.count ? index : batch.count + 1;
    const Sequence s = batch.packed() ? batch.piece(piece) : batch.unpacked(index);
    return {index, 0, kQueries ? s.q_origin : s.kv_origin, {0, kQueries ? s.lengths.queries : s.lengths.keys}};
  }

  // The last run of a packed batch that begins at or before the slot.
  template <bool kQueries>
  static ONCHIP_INLINE int holder(const Sequences& batch, int slot) {
    int low = -1, high = batch.count + (kQueries ? 1 : 0);
    while (high - low > 1) {
      const int middle = low + (high - low) / 2;
      if (kBlockLayout.first_slot(as_keys<kQueries>(batch, middle), true) <= slot) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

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
