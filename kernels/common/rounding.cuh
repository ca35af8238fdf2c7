// Rotates a row of Q or K and rounds it to 8 bits, in registers. A quad of lanes shares a row, and each lane holds an
// octet of every run of 32 channels. The whole warp calls each of these.
#pragma once

#include "common/fragment.cuh"
#include "common/quantize_recipe.h"
#include "ptx/convert.cuh"
#include "ptx/global.cuh"
#include "ptx/halves.cuh"
#include "ptx/warp_mma.cuh"

namespace onchip {

ONCHIP_INLINE u32 both_halves(float x) { return ptx::pack<kFloat16>(x, x); }

ONCHIP_INLINE float sum_of_halves(u32 halves) {
  const float2 x = ptx::unpack<kFloat16>(halves);
  return x.x + x.y;
}

ONCHIP_INLINE float2 quad_sums(float2 x) { return {fragment::quad_sum(x.x), fragment::quad_sum(x.y)}; }

// The first channel of the lane's octet in a run.
ONCHIP_INLINE int octet_of(int run, int lane) { return 32 * run + (lane & 3) * 8; }

ONCHIP_INLINE void butterfly(float& low, float& high) {
  const float sum = low + high;
  high = low - high;
  low = sum;
}

// Visits the pairs of runs whose butterflies complete a rotation that has been done within each run.
template <int kDepth, typename Visit>
ONCHIP_INLINE void join_runs(Visit visit) {
#pragma unroll
  for (int bit = 1; bit < recipe::rotation_width(kDepth) / 32; bit *= 2) {
#pragma unroll
    for (int run = 0; run < kDepth / 32; ++run) {
      if ((run & bit) == 0) visit(run, run + bit);
    }
  }
}

// Of 16-bit numbers.
template <int kDepth>
struct PackedRow {
  static constexpr int kRuns = kDepth / 32;

  alignas(16) u32 pairs[kRuns][4];

  // From global memory. Channels past `dim`, which lie in the last run, become zeros; so does a row that does not
  // exist.
  ONCHIP_INLINE void load(const u16* row, int dim, bool exists) {
    const u16* const own = row + octet_of(0, ptx::lane_here());
    const int in_last = exists ? dim - octet_of(kRuns - 1, ptx::lane_here()) : 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      octet(run) = ptx::load_16_bytes(own + 32 * run, run < kRuns - 1 ? exists : in_last >= 8);
    if (dim % 8 == 0) return;
#pragma unroll
    for (int i = 0; i < 7; ++i) {
      if (i < in_last && in_last < 8) pairs[kRuns - 1][i / 2] |= u32{own[32 * (kRuns - 1) + i]} << i % 2 * 16;
    }
  }

  // These take a whole row in shared memory.
  ONCHIP_INLINE void read(const u16* row) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      octet(run) = *reinterpret_cast<const uint4*>(row + octet_of(run, ptx::lane()));
  }

  ONCHIP_INLINE void write(u16* row) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) *reinterpret_cast<uint4*>(row + octet_of(run, ptx::lane())) = octet(run);
  }

 private:
  ONCHIP_INLINE uint4& octet(int run) { return reinterpret_cast<uint4&>(pairs[run]); }
};

// A rotated row as float16, with a largest magnitude of kMagnitude. One that is not all finite is NaN.
template <int kDepth>
struct HeldRow : PackedRow<kDepth> {
  static constexpr float kMagnitude = 7;  // 448 but for a power of two, and sums of squares fit float16

  // The squared error of rounding the row times `phase` to E4M3, relative to that. 127 y = 128 y - y, so rounding it to
  // the 11 bits of float16 rounds y to the 4 bits of E4M3, with the same error.
  template <bool kIsOne = false>
  ONCHIP_INLINE float cost_of(float phase) const {
    u32 squares = 0;
#pragma unroll
    for (int i = 0; i < kDepth / 8; ++i) {
      const u32 x = this->pairs[i / 4][i % 4], y = kIsOne ? x : ptx::multiply_halves(x, both_halves(phase));
      const u32 error = ptx::multiply_add_halves(y, both_halves(127), ptx::multiply_halves(y, both_halves(-127)));
      squares = ptx::multiply_add_halves(error, error, squares);
    }
    return recipe::quotient(fragment::quad_sum(sum_of_halves(squares)), phase * phase);
  }

  ONCHIP_INLINE int best_phase() const {
    int best = 0;
    float least = cost_of<true>(1);
#pragma unroll
    for (int phase = 1; phase < recipe::kPhases; ++phase) {
      const float cost = cost_of(recipe::phase(phase));
      if (cost < least) best = phase, least = cost;
    }
    return best;
  }

  // The same if all quads hold one row. They then share the phases.
  ONCHIP_INLINE int best_phase_of_warp() const {
    const int phase = min(ptx::lane() / 4, recipe::kPhases - 1);
    return __reduce_min_sync(ptx::kAllLanes, (__float_as_uint(cost_of(recipe::phase(phase))) & ~3U) | phase) & 3;
  }
};

template <int kDtype, int kDepth>
struct RotatedRow {
  static constexpr int kRuns = kDepth / 32;

  float x[round_up(kRuns, 2)][8] = {};

  // Leaves out the rotation's gain. The tensor cores take two runs at a time as if they were rows, exactly, and
  // butterflies join the runs. Within a run, mma.sync numbers the channels with their bits in another order, but that
  // leaves a Hadamard matrix as it is.
  ONCHIP_INLINE explicit RotatedRow(const PackedRow<kDepth>& row) {
    const int lane = ptx::lane_here();
    const auto entry = [&](int from) { return __popc(from & lane >> 2) % 2 == 0 ? 1.0F : -1.0F; };
    const u32 hadamard8 = ptx::pack<kDtype>(entry((lane & 3) * 2), entry((lane & 3) * 2 + 1));
    const auto hadamard32 = [&](int from, int to) { return hadamard8 ^ (__popc(from & to) % 2 * 0x80008000U); };
    const auto flipped = [&](int run, int pair) {
      return run < kRuns ? row.pairs[run][pair] ^ recipe::sign_flips(4 * run | (lane & 3), pair) : 0;
    };
#pragma unroll
    for (int run = 0; run < kRuns; run += 2) {
      float sums[4][4] = {};
#pragma unroll
      for (int from = 0; from < 4; from += 2) {
        const u32 a[] = {flipped(run, from), flipped(run + 1, from), flipped(run, from + 1),
                         flipped(run + 1, from + 1)};
        for (int to = 0; to < 4; ++to)
          ptx::warp_multiply_add<kDtype>(sums[to], a, hadamard32(from, to), hadamard32(from + 1, to));
      }
      for (int i = 0; i < 16; ++i) x[run + i / 8][i % 8] = sums[i % 8 / 2][i / 8 * 2 + i % 2];
    }
    join_runs<kDepth>([&](int low, int high) {
      for (int i = 0; i < 8; ++i) butterfly(x[low][i], x[high][i]);
    });
  }

  // Returns the largest magnitude of `gain` times the row, which is not finite unless the whole row is.
  ONCHIP_INLINE float hold(HeldRow<kDepth>& held, float gain) const {
    float most[2] = {};
#pragma unroll
    for (int i = 0; i < kDepth / 4; ++i) most[i % 2] = ptx::max_or_nan(most[i % 2], fabsf(x[i / 8][i % 8]));
    const float magnitude = fragment::quad_max_or_nan(ptx::max_or_nan(most[0], most[1])) * gain;
    const float factor = recipe::quotient(recipe::is_finite(magnitude) ? gain * held.kMagnitude : kNaN,
                                          recipe::Peak::of(magnitude, 0).magnitude());
#pragma unroll
    for (int i = 0; i < kDepth / 4; i += 2)
      held.pairs[i / 8][i % 8 / 2] = ptx::pack<kFloat16>(x[i / 8][i % 8] * factor, x[i / 8][i % 8 + 1] * factor);
    return magnitude;
  }
};

// Of E4M3 or INT8 numbers.
template <int kType, int kDepth>
struct RoundedRow {
  static constexpr int kRuns = kDepth / 32;
  using Halves = PackedRow<kDepth>;

  uint2 octets[kRuns];

  // Of the row times `factor`, or times `compensating` in the channels that compensate. What a second call would repeat
  // is computed once.
  ONCHIP_INLINE void round(const Halves& row, float factor, float compensating) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto scaled = [&](int pair) {
        const u32 x = row.pairs[run][pair], by = both_halves(recipe::compensates(2 * pair) ? compensating : factor);
        // The last bit of a float16 near 1,536 is worth 1, so its low byte is the integer.
        return kType == kInt8 ? ptx::multiply_add_halves(x, by, both_halves(1536)) : ptx::multiply_halves(x, by);
      };
      const auto four = [&](int pair) {
        return kType == kInt8 ? __byte_perm(scaled(pair), scaled(pair + 1), 0x6420)
                              : ptx::halves_to_e4m3(scaled(pair), scaled(pair + 1));
      };
      octets[run] = {four(0), four(2)};
    }
  }

  ONCHIP_INLINE void round(const Halves& row, float factor) { round(row, factor, factor); }

  // Exact, as float16.
  ONCHIP_INLINE u32 pair(int run, int index) const {
    const u32 four = index < 2 ? octets[run].x : octets[run].y;
    if constexpr (kType == kE4M3) return ptx::e4m3_to_halves(four >> index % 2 * 16);
    const u32 biased = __byte_perm(four ^ 0x80808080, 0x64, index % 2 == 0 ? 0x4140 : 0x4342);
    return ptx::subtract_halves<kFloat16>(biased, both_halves(1024 + 128));
  }

  // The stored numbers less those that were rounded.
  ONCHIP_INLINE u32 error(const Halves& row, float factor, int run, int index) const {
    return ptx::multiply_add_halves(row.pairs[run][index], both_halves(-factor), pair(run, index));
  }

  // The lane's share of the products of `other` with the errors, and with the numbers that were rounded.
  template <typename Takes>
  ONCHIP_INLINE float2 project(const Halves& row, float factor, const Halves& other, Takes takes) const {
    u32 errors = 0, products = 0;
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      if (!takes(2 * i)) continue;
      const u32 y = other.pairs[i / 4][i % 4];
      errors = ptx::multiply_add_halves(error(row, factor, i / 4, i % 4), y, errors);
      products = ptx::multiply_add_halves(row.pairs[i / 4][i % 4], y, products);
    }
    return {sum_of_halves(errors), sum_of_halves(products) * factor};
  }

  // The lane's share of the drift and the squares, over the channels that it `takes`.
  template <typename Takes>
  ONCHIP_INLINE float2 drift(const Halves& row, float factor, Takes takes) const {
    const float2 sums = project(row, factor, row, takes);
    return {sums.x * factor, sums.y * factor};
  }

  // These take a whole row in global memory.
  ONCHIP_INLINE void load(const u8* row) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      octets[run] = *reinterpret_cast<const uint2*>(row + octet_of(run, ptx::lane_here()));
  }

  ONCHIP_INLINE void store(u8* row) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) *reinterpret_cast<uint2*>(row + octet_of(run, ptx::lane())) = octets[run];
  }
};

}  // namespace onchip
