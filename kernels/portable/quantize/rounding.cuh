// The quantiser's arithmetic on rows of Q and K, in registers. A quad of lanes shares a row.
#pragma once

#include "common/fragment.cuh"
#include "common/quantize_recipe.h"
#include "portable/quantize/tile.cuh"
#include "ptx/convert.cuh"
#include "ptx/halves.cuh"
#include "ptx/shared.cuh"
#include "ptx/warp_mma.cuh"

namespace onchip {

inline constexpr int kOctets = kDepth / 8;

ONCHIP_INLINE u32 both_halves(float x) { return ptx::pack<kFloat16>(x, x); }

ONCHIP_INLINE float sum_of_halves(u32 halves) {
  const float2 x = ptx::unpack<kFloat16>(halves);
  return x.x + x.y;
}

ONCHIP_INLINE float2 quad_sums(float2 x) { return {fragment::quad_sum(x.x), fragment::quad_sum(x.y)}; }

// Sixteen rows, as the tensor cores leave them: x[octet][2 * half + i] is channel 8 * octet + 2 * (lane % 4) + i of row
// 8 * half + lane / 4.
struct RotatedRows {
  float x[kOctets][4] = {};

  // Leaves out the rotation's gain. The tensor cores take runs of 32 channels, exactly, and butterflies join those.
  ONCHIP_INLINE explicit RotatedRows(u32 matrix_row_address) {
    const int lane = ptx::lane_here();
    const auto entry = [&](int row) { return __popc(row & lane / 4) % 2 == 0 ? 1.0F : -1.0F; };
    const u32 hadamard8 = ptx::pack<kDtype>(entry(lane % 4 * 2), entry(lane % 4 * 2 + 1));
    const auto hadamard32 = [&](int from, int to) { return hadamard8 ^ (__popc(from & to & 3) % 2 * 0x80008000U); };
#pragma unroll
    for (int from = 0; from < kOctets; from += 2) {
      u32 a[4];
      ptx::load_matrices(a, matrix_row_address + 16 * from);
      for (int i = 0; i < 4; ++i) a[i] ^= recipe::sign_flips(from + i / 2, lane % 4);
#pragma unroll
      for (int to = from / 4 * 4; to < from / 4 * 4 + 4; ++to) {
        ptx::warp_multiply_add<kDtype>(x[to], a, hadamard32(from, to), hadamard32(from + 1, to));
      }
    }
#pragma unroll
    for (int bit = 4; bit < recipe::rotation_width(kDepth) / 8; bit *= 2) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (octet & bit) continue;
        for (int i = 0; i < 4; ++i) {
          const float low = x[octet][i], high = x[octet + bit][i];
          x[octet][i] = low + high;
          x[octet + bit][i] = low - high;
        }
      }
    }
  }

  // Not finite unless the whole row is. One such input spreads over all the channels that are rotated with it.
  ONCHIP_INLINE float magnitude(int half) const {
    float most = 0;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      most = fmaxf(most, fmaxf(fabsf(x[octet][2 * half]), fabsf(x[octet][2 * half + 1])));
    }
    most = fragment::quad_max(most);
#pragma unroll
    for (int octet = 0; octet < kOctets; octet += recipe::rotation_width(kDepth) / 8) most += 0 * x[octet][2 * half];
    return most;
  }
};

// Between the passes a row's largest magnitude is this: 448 but for a power of two, and sums of squares fit float16.
inline constexpr float kHeldMagnitude = 7;

// 129 y = 128 y + y, so rounding it to the 11 bits of float16 rounds y to the 4 bits of E4M3, with the same error.
ONCHIP_INLINE int best_phase(const u32 (&row)[kOctets]) {
  int best = 0;
  float least = 0;
#pragma unroll
  for (int phase = 0; phase < recipe::kPhases; ++phase) {
    u32 squares = 0;
#pragma unroll
    for (const u32 x : row) {
      const u32 y = phase == 0 ? x : ptx::multiply_halves(x, both_halves(recipe::phase(phase)));
      const u32 error = ptx::multiply_add_halves(y, both_halves(129), ptx::multiply_halves(y, both_halves(-129)));
      squares = ptx::multiply_add_halves(error, error, squares);
    }
    const float cost = fragment::quad_sum(sum_of_halves(squares)) * (1 / (recipe::phase(phase) * recipe::phase(phase)));
    if (phase == 0 || cost < least) {
      best = phase;
      least = cost;
    }
  }
  return best;
}

// A lane's runs of 16 channels, on their way from float16 to E4M3. Both ways return the lane's drift and squares.
struct RoundedRow {
  static constexpr int kRuns = ceil_div(kDepth, 64);

  struct alignas(16) Run {
    u32 pairs[8];
  };

  float factor;  // from `held` to `words`
  Run held[kRuns] = {};
  u32 words[kRuns][4];

  ONCHIP_INLINE float2 round() {
    round_words(factor);
    return sums([](int) { return true; });
  }

  // After round(): the products of `centre` with the rounding errors, and with the row as it was before rounding.
  ONCHIP_INLINE float2 project(const Run (&centre)[kRuns]) const {
    return sums_with([](int) { return true; }, centre);
  }

  ONCHIP_INLINE float2 round_compensated() {
    round_words(factor);
    const float2 others = sums([](int channel) { return !recipe::compensates(channel); });
    const auto compensating = [&] { return sums([](int channel) { return recipe::compensates(channel); }); };
    const float2 of_row = quad_sums({others.x, compensating().y});
    round_words(factor * recipe::compensation(of_row.x, of_row.y));
    return {others.x + compensating().x, others.y + compensating().y};
  }

 private:
  // What a second call would repeat is computed once.
  ONCHIP_INLINE void round_words(float compensating_factor) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto scaled = [&](int pair) {
        const float by = recipe::compensates(2 * pair) ? compensating_factor : factor;
        return ptx::multiply_halves(held[run].pairs[pair], both_halves(by));
      };
      for (int i = 0; i < 4; ++i) words[run][i] = ptx::halves_to_e4m3(scaled(2 * i), scaled(2 * i + 1));
    }
  }

  template <typename Takes>
  ONCHIP_INLINE float2 sums(Takes takes) const {
    const float2 unscaled = sums_with(takes, held);
    return {unscaled.x * factor, unscaled.y * factor};
  }

  template <typename Takes>
  ONCHIP_INLINE float2 sums_with(Takes takes, const Run (&other)[kRuns]) const {
    u32 errors = 0, products = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int pair = 0; pair < 8; ++pair) {
        if (!takes(2 * pair)) continue;
        const u32 x = held[run].pairs[pair], y = other[run].pairs[pair];
        const u32 stored = ptx::e4m3_to_halves(words[run][pair / 2] >> pair % 2 * 16);
        errors = ptx::multiply_add_halves(ptx::multiply_add_halves(x, both_halves(-factor), stored), y, errors);
        products = ptx::multiply_add_halves(x, y, products);
      }
    }
    return {sum_of_halves(errors), sum_of_halves(products) * factor};
  }
};

}  // namespace onchip
