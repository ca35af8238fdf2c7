// The append kernel: rotates the new tokens' Q and K, and writes K and V into their pages.
// A lane holds the same eight channels of several heads, so it reads the rotary tables once.
#pragma once

#include "common/cache_slot.cuh"
#include "common/hadamard.cuh"
#include "common/int8_cache.h"
#include "common/quantize_recipe.h"
#include "portable/append/params.h"
#include "ptx/convert.cuh"
#include "ptx/global.cuh"

namespace onchip {

inline constexpr AppendConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kRows = AppendParams::kRowsPerLane;
inline constexpr int kChannels = AppendParams::kLaneChannels;

struct NewToken {
  int batch, token;  // its coordinates in the inputs
  int sequence = batch;
  int place = -1;    // among the keys of its sequence; negative if it has none
  bool fits = true;  // the length counts all the new tokens of its sequence

  // From the stated length: a clamped one would move the new tokens onto older ones.
  ONCHIP_INLINE void find_place(const AppendParams& params) {
    const Sequences& sequences = params.sequences;
    int begin = 0, end = sequences.tokens.queries;
    if (sequences.packed()) {
      sequence = sequences.holder_of(token);
      if (sequence < 0) return;
      begin = max(begin, sequences.q_starts[sequence * sequences.q_starts_stride]);
      end = min(end, sequences.q_starts[(sequence + 1) * sequences.q_starts_stride]);
    }
    const int length = max(params.pages.stated_length(sequence), 0);
    place = length - (end - token);
    fits = length >= end - begin;
  }

  // A token that is skipped, or whose slot does not exist, has no place.
  ONCHIP_INLINE CacheSlot read_slot(const AppendParams& params) {
    const View& slots = params.slots;
    const i64 offset = slots.offset(batch, token, 0), size = params.pages.size.value();
    const i64 slot = params.wide_slots ? slots.as<i64>()[offset] : slots.as<int>()[offset];
    if (slot < 0 || slot >= params.pages.count * size) return {-1, -1};
    place = 0;
    const int page =
        slot < kMaxTokens ? params.pages.size.floor(static_cast<int>(slot)) : static_cast<int>(slot / size);
    return {page, static_cast<int>(slot - page * size)};
  }
};

ONCHIP_INLINE void widen(float (&x)[kChannels], uint4 loaded) {
  const u32 pairs[] = {loaded.x, loaded.y, loaded.z, loaded.w};
  for (int i = 0; i < kChannels; i += 2) {
    const float2 pair = ptx::unpack<kConfig.dtype>(pairs[i / 2]);
    x[i] = pair.x;
    x[i + 1] = pair.y;
  }
}

// The rotary embedding of a lane's channels: each becomes itself times a cosine, plus its partner times a signed sine.
class Rotation {
 public:
  // The warp reads a row of the tables together, and spreads it over the channels in shared memory.
  ONCHIP_INLINE Rotation(const AppendParams::Rotary& rotary, const NewToken& at, int channel)
      : rotary_(rotary), channel_(channel - rotary.offset) {
    __shared__ Factors of_warp[AppendParams::kWarps][2][32];
    auto& [cos, sin] = of_warp[threadIdx.x / 32];
    const View& positions = rotary.positions;
    const int stated = positions.present() ? positions.as<int>()[positions.offset(at.batch, at.token, 0)] : at.place;
    const int position = clamped(stated, 0, rotary.length - 1);
    const float unless_bad = position == stated ? 1 : kNaN;
#pragma unroll 2
    for (int pair = ptx::lane(); pair < rotary.pairs; pair += 32) {
      const int first = rotary.interleaved ? 2 * pair : pair;
      const int second = first + (rotary.interleaved ? 1 : rotary.pairs);
      const float c = entry(rotary.cos, position, pair) * unless_bad, s = entry(rotary.sin, position, pair);
      reinterpret_cast<float*>(cos)[first] = reinterpret_cast<float*>(cos)[second] = c;
      reinterpret_cast<float*>(sin)[first] = -s;
      reinterpret_cast<float*>(sin)[second] = s;
    }
    __syncwarp();
    cos_ = cos[static_cast<u32>(channel_) / kChannels % 32];
    sin_ = sin[static_cast<u32>(channel_) / kChannels % 32];
  }

  ONCHIP_INLINE void apply(float (&x)[kRows][kChannels], const uint4 (&loaded)[kRows]) const {
    uint4 partners[kRows];
    find_partners(partners, loaded);
    const int pairs_left = channel_ < 0 ? 0 : rotary_.pairs - channel_ / 2;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float partner[kChannels];
      widen(partner, partners[row]);
      for (int i = 0; i < kChannels; ++i) {
        const float turned = x[row][i] * cos_.x[i] + partner[i] * sin_.x[i];
        x[row][i] = i / 2 < pairs_left ? turned : x[row][i];
      }
    }
  }

 private:
  struct alignas(16) Factors {
    float x[kChannels];
  };

  static ONCHIP_INLINE float entry(const View& table, int position, int pair) {
    const i64 offset = table.offset(0, position, 0) + pair * table.dim_stride;
    return table.dtype == kFloat32 ? table.as<float>()[offset] : ptx::unpack<kConfig.dtype>(table.as<u16>()[offset]).x;
  }

  ONCHIP_INLINE int to_partner(int channel) const {
    const int pairs = rotary_.pairs;
    return channel < 0 ? 0 : channel < pairs ? pairs : channel < 2 * pairs ? -pairs : 0;
  }

  ONCHIP_INLINE void find_partners(uint4 (&partners)[kRows], const uint4 (&loaded)[kRows]) const {
    if (rotary_.interleaved) {
      const auto swapped = [](u32 pair) { return __byte_perm(pair, 0, 0x1032); };
      for (int row = 0; row < kRows; ++row) {
        partners[row] = {swapped(loaded[row].x), swapped(loaded[row].y), swapped(loaded[row].z),
                         swapped(loaded[row].w)};
      }
      return;
    }
    __shared__ uint4 copies[kRows][32 * AppendParams::kWarps];
    for (int row = 0; row < kRows; ++row) copies[row][threadIdx.x] = loaded[row];
    __syncwarp();
    if (rotary_.pairs % kChannels == 0) {
      for (int row = 0; row < kRows; ++row) partners[row] = copies[row][threadIdx.x + to_partner(channel_) / kChannels];
      return;
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const u16* own = reinterpret_cast<const u16*>(&copies[row][threadIdx.x]);
      const auto one = [&](int i) { return u32{own[i + to_partner(channel_ + i)]}; };
      const auto two = [&](int i) { return one(i) | one(i + 1) << 16; };
      partners[row] = {two(0), two(2), two(4), two(6)};
    }
  }

  const AppendParams::Rotary& rotary_;
  int channel_;        // from the first that is rotated
  Factors cos_, sin_;  // undefined outside the rotated channels
};

class LaneRows {
 public:
  // The loads go out first, and are under way while the token's place is found.
  ONCHIP_INLINE LaneRows(const AppendParams::Tensor& tensor, const NewToken& at, int warp)
      : tensor_(tensor),
        first_head_(tensor.spans.floor(warp - tensor.first_warp) * tensor.heads_per_warp() +
                    (ptx::lane() >> tensor.log2_row_lanes)),
        channel_(tensor.spans.remainder(warp - tensor.first_warp) * AppendParams::kWarpChannels +
                 (ptx::lane() & ((1 << tensor.log2_row_lanes) - 1)) * kChannels) {
    const int heads_left = channel_ < tensor.dim ? tensor.heads - first_head_ : 0;
    for (int row = 0; row < kRows; ++row) exists_[row] = row * tensor.heads_at_once() < heads_left;
    const auto from = rows_of<u16>(tensor.from, at.batch, at.token, channel_);
#pragma unroll
    for (int row = 0; row < kRows; ++row) loaded_[row] = ptx::load_16_bytes(from[row], exists_[row]);
  }

  // `rotates` is the same in the whole warp.
  ONCHIP_INLINE void prepare(const AppendParams::Rotary& rotary, const NewToken& at, bool rotates) {
    // A length too short for the new tokens drops some. The others become NaN, so that the loss cannot go unnoticed.
    for (uint4& row : loaded_) row = at.fits || at.place < 0 ? row : uint4{~0U, ~0U, ~0U, ~0U};
    const auto widen_all = [&] {
      for (int row = 0; row < kRows; ++row) widen(x_[row], loaded_[row]);
    };
    if (!rotates || (channel_ ^ rotary.offset) >= AppendParams::kWarpChannels) return widen_all();
    const Rotation rotation(rotary, at, channel_);
    widen_all();
    rotation.apply(x_, loaded_);
  }

  ONCHIP_INLINE bool lies_apart() const { return channel_ >= tensor_.stored_dim; }

  ONCHIP_INLINE void write(int batch, int token) const { write(rows_of<u16>(tensor_.to, batch, token, channel_)); }

  ONCHIP_INLINE void write_apart(const View& rope_cache, CacheSlot slot) const {
    write(rows_of<u16>(rope_cache, slot.page, slot.token, channel_ - tensor_.stored_dim));
  }

  template <typename Rows>
  ONCHIP_INLINE void write(Rows to) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const auto pair = [&](int i) { return ptx::pack<kConfig.dtype>(x_[row][i], x_[row][i + 1]); };
      if (exists_[row]) *reinterpret_cast<uint4*>(to[row]) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  ONCHIP_INLINE void read_static_scales(int sequence) {
    const auto from = rows_of<float>(tensor_.scales, sequence, 0, 0);
    for (int row = 0; row < kRows; ++row) scales_[row] = exists_[row] && tensor_.scales.present() ? *from[row] : 1;
  }

  ONCHIP_INLINE void write_dynamic_scales(CacheSlot slot) {
    float most[kRows] = {};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      for (const float x : x_[row]) most[row] = fmaxf(most[row], fabsf(x));
      if (lies_apart()) most[row] = 0;
    }
    for (int bit = 0; bit < tensor_.log2_scale_lanes; ++bit) {
      for (float& x : most) x = fmaxf(x, __shfl_xor_sync(ptx::kAllLanes, x, 1 << bit));
    }
    const int block = channel_ / kChannels >> tensor_.log2_scale_lanes;
    const bool is_first = channel_ == block * kChannels << tensor_.log2_scale_lanes && !lies_apart();
    const i64 column = block * tensor_.scales.dim_stride;
    if (kConfig.exponent_scales && tensor_.scales.dtype != kFloat32) {
      return write_exponents(rows_of<u8>(tensor_.scales, slot.page, slot.token, column), most, is_first);
    }
    const auto to = rows_of<float>(tensor_.scales, slot.page, slot.token, column);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float scale = most[row] / recipe::kLargestE4M3;
      scales_[row] = scale > 0 ? scale : 1;
      if (exists_[row] && is_first) *to[row] = scales_[row];
    }
  }

  ONCHIP_INLINE void subtract(const KeyOffset& offset) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (!exists_[row]) continue;
      const auto* from =
          reinterpret_cast<const float4*>(offset.at(first_head_ + row * tensor_.heads_at_once(), channel_));
      const float4 low = from[0], high = from[1];
      const float all[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      for (int i = 0; i < kChannels; ++i) x_[row][i] -= all[i];
    }
  }

  ONCHIP_INLINE void apply_hadamard(float gain) {
    float factors[kChannels];
    for (float& factor : factors) factor = gain;
    hadamard::flip_signs(factors, channel_ / kChannels);
#pragma unroll
    for (auto& row : x_) {
      for (int i = 0; i < kChannels; ++i) row[i] = __fmul_rn(row[i], factors[i]);  // not fused, as on the CPU
      hadamard::across_registers<1, kChannels>(row);
    }
#pragma unroll 1
    for (int distance = 1; distance * kChannels < recipe::rotation_width(tensor_.dim); distance *= 2) {
#pragma unroll
      for (auto& row : x_) hadamard::across_lanes(row, distance);
    }
  }

  ONCHIP_INLINE void write_int8_scales(CacheSlot slot) {
    u32 largest[kRows] = {};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      for (const float x : x_[row]) largest[row] = max(largest[row], int8_cache::magnitude_bits(x));
    }
    for (int bit = 0; bit < tensor_.log2_row_lanes; ++bit) {
      for (u32& x : largest) x = max(x, __shfl_xor_sync(ptx::kAllLanes, x, 1 << bit));
    }
    const auto to = rows_of<float>(tensor_.scales, slot.page, slot.token, 0);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      scales_[row] = int8_cache::scale_for(largest[row]);
      if (exists_[row] && channel_ == 0) *to[row] = scales_[row];
    }
  }

  // Divides: a reciprocal would break ties the other way now and then.
  ONCHIP_INLINE void write_bytes(CacheSlot slot) const {
    const auto to = rows_of<u8>(tensor_.to, slot.page, slot.token, channel_);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const auto y = [&](int i) { return x_[row][i] / scales_[row]; };
      const auto four = [&](int i) {
        return kConfig.int8_cache ? ptx::pack_int8(y(i), y(i + 1), y(i + 2), y(i + 3))
                                  : ptx::pack_e4m3(y(i), y(i + 1), y(i + 2), y(i + 3));
      };
      if (exists_[row]) *reinterpret_cast<uint2*>(to[row]) = {four(0), four(4)};
    }
  }

 private:
  template <typename T>
  struct Addresses {
    T* first;
    i64 step;

    ONCHIP_INLINE T* operator[](int row) const { return first + row * step; }
  };

  template <typename T>
  ONCHIP_INLINE Addresses<T> rows_of(const View& view, int batch, int token, i64 channel) const {
    return {view.as<T>() + view.offset(batch, token, first_head_) + channel,
            view.head_stride * tensor_.heads_at_once()};
  }

  ONCHIP_INLINE void write_exponents(Addresses<u8> to, const float (&most)[kRows], bool is_first) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const u32 exponent = float_to_e8m0(most[row] > 0 ? fmaxf(most[row] / recipe::kLargestE4M3, 0x1p-126F) : 1);
      scales_[row] = e8m0_to_float(exponent);
      if (exists_[row] && is_first) *to[row] = exponent;
    }
  }

  const AppendParams::Tensor& tensor_;
  int first_head_;
  int channel_;
  bool exists_[kRows];
  uint4 loaded_[kRows];
  float x_[kRows][kChannels];
  float scales_[kRows];
};

extern "C" __global__ void __launch_bounds__(32 * AppendParams::kWarps,
                                             kConfig.dtype == kBFloat16 && !kConfig.fp8_cache && !kConfig.int8_cache
                                                 ? 6
                                                 : 5) onchip_append(const __grid_constant__ AppendParams params) {
  ptx::let_next_kernel_start();
  const int number = blockIdx.x * AppendParams::kWarps + ptx::uniform(threadIdx.x / 32);
  const int token = params.token_warps.floor(number);
  const int warp = params.token_warps.remainder(number);
  const bool of_queries = warp < params.k.first_warp;
  const bool of_values = warp >= params.v.first_warp;
  NewToken at{params.tokens.floor(token), params.tokens.remainder(token)};
  ptx::wait_for_previous_kernel();
  if (number >= params.warps) return;

  LaneRows rows(of_queries ? params.q : of_values ? params.v : params.k, at, warp);
  CacheSlot slot;
  if (params.slots.present()) {
    slot = at.read_slot(params);
  } else {
    at.find_place(params);
    slot = CacheSlot::of(params.pages, at.sequence, at.place, {0, of_queries ? 0 : params.pages.capacity});
  }
  if (!of_queries && at.place < 0) return;
  if (kConfig.fp8_cache && !of_queries && !params.dynamic_scales) rows.read_static_scales(at.sequence);
  rows.prepare(params.rotary, at, params.rotary.pairs > 0 && !of_values && at.place >= 0);

  if (of_queries) return rows.write(at.batch, at.token);
  if (params.pages.checked(slot.page) < 0) return;
  if (kConfig.offset_keys && !of_values) rows.subtract(params.k_offset);
  if (kConfig.int8_cache) {
    if (!of_values) rows.apply_hadamard(params.k_gain);
    rows.write_int8_scales(slot);
    return rows.write_bytes(slot);
  }
  if (kConfig.fp8_cache && params.dynamic_scales) rows.write_dynamic_scales(slot);
  if (rows.lies_apart()) return rows.write_apart(params.rope_cache, slot);
  kConfig.fp8_cache ? rows.write_bytes(slot) : rows.write(slot.page, slot.token);
}

}  // namespace onchip
