// Fits the phase of a block of V to its long keys, by common/quantize_recipe.h. A warp's rows are one group of keys.
#pragma once

#include "common/rounding.cuh"
#include "portable/quantize/tile.cuh"
#include "ptx/math.cuh"

namespace onchip {

static_assert(kWarpRows == kKeysInGroup && recipe::kValuePhases == 32);

// In K's tile, where each quad takes a row at a time.
class LongKeyFinder {
 public:
  // The whole warp calls this. `magnitude` is the row's largest.
  ONCHIP_INLINE void add(const HeldRow<kDepth>& held, float magnitude, int row, bool exists) {
    u32 squares = 0;
#pragma unroll
    for (int i = 0; i < kDepth / 8; ++i)
      squares = ptx::multiply_add_halves(held.pairs[i / 4][i % 4], held.pairs[i / 4][i % 4], squares);
    const float length = ptx::sqrt(fragment::quad_sum(sum_of_halves(squares))) * (magnitude / held.kMagnitude);
    if (!exists || !recipe::is_finite(length)) return;
    longest_ = max(longest_, (__float_as_uint(length) & ~kRowBits) | (row & kRowBits));
    sum_ += length;
  }

  ONCHIP_INLINE LongKey of_warp(const QuantizeTile& tile) const {
    if (tile.first_token <= 0 && tile.missing / kWarpRows == threadIdx.x / 32)
      return recipe::first_key_of_sequence(tile.missing);
    float sum = sum_;
    for (int mask = 4; mask < 32; mask *= 2) sum += __shfl_xor_sync(ptx::kAllLanes, sum, mask);
    const u32 longest = __reduce_max_sync(ptx::kAllLanes, longest_);
    return {static_cast<u8>(longest & kRowBits), recipe::weight_of_long_key(__uint_as_float(longest & ~kRowBits), sum)};
  }

 private:
  static constexpr u32 kRowBits = kWarpRows - 1;

  u32 longest_ = 0;  // a length that ends in its row's number
  float sum_ = 0;
};

// In V's tile. Each lane answers for one phase.
template <int kWidth>
class PhaseFinder {
 public:
  // K's kernel must have ended.
  ONCHIP_INLINE void load(const KeyBlock& block) {
    own_ = block.long_keys[threadIdx.x / 32];
    for (int group = 0; group < kKeyGroups; ++group) has_any_ |= block.long_keys[group].weight != 0;
  }

  // All warps call this. `gain` is that of phase 0.
  ONCHIP_INLINE int best(const WarpRows<kWidth>& rows, float gain, bool centred) const {
    if (!has_any_) return 0;
    auto& costs = rows.shared.phase_costs;
    costs[threadIdx.x / 32][ptx::lane()] = own_.weight == 0 ? 0 : own_.weight * own_cost(scaled(rows, gain, centred));
    __syncthreads();
    float cost = 0;
    for (const auto& of_warp : costs) cost += of_warp[ptx::lane()];
    return __reduce_min_sync(ptx::kAllLanes, (__float_as_uint(cost) & ~31U) | ptx::lane()) & 31;
  }

 private:
  // Every quad takes the whole row. Even 127 times 448, as cost_of() needs it, fits float16.
  ONCHIP_INLINE HeldRow<kWidth> scaled(const WarpRows<kWidth>& rows, float gain, bool centred) const {
    HeldRow<kWidth> row;
    row.read(&rows.template at<u16>(rows.first + own_.key, 0));
#pragma unroll
    for (int run = 0; run < row.kRuns; ++run) {
      const uint4 octet = centred ? rows.centres_from(octet_of(run, ptx::lane())) : uint4{};
      const u32 centres[] = {octet.x, octet.y, octet.z, octet.w};
      for (int i = 0; i < 4; ++i) {
        const float2 x = ptx::unpack<kDtype>(row.pairs[run][i]), centre = ptx::unpack<kDtype>(centres[i]);
        row.pairs[run][i] = ptx::pack<kFloat16>((x.x - centre.x) * gain, (x.y - centre.y) * gain);
      }
    }
    return row;
  }

  // A quad tries the phases of its four lanes in turn.
  static ONCHIP_INLINE float own_cost(const HeldRow<kWidth>& row) {
    float own = 0;
#pragma unroll 1
    for (int turn = 0; turn < 4; ++turn) {
      const float cost = row.cost_of(ptx::exp2(-recipe::value_phase(ptx::lane() / 4 * 4 + turn)));
      if (turn == ptx::lane() % 4) own = cost;
    }
    return own;
  }

  LongKey own_ = {};
  bool has_any_ = false;
};

}  // namespace onchip
