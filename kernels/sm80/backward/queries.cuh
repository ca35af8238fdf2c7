// Adds a step's dQ to the sums in global memory. It is computed transposed, as K^T dS^T, so that the lanes of a
// reduction hold neighbouring columns.
//
// Reductions in a row would hold up the loads behind them. So each part of dQ waits in registers, and leaves bit by bit
// during the next products.
#pragma once

#include "common/fragment.cuh"
#include "ptx/global.cuh"
#include "sm80/backward/shared.cuh"

namespace onchip::sm80 {

// The transpose of K less its centre; see KeyCentres.
template <int kTall, typename Keys>
struct CentredKeys {
  Keys keys;
  u32 centres[kTall][2];  // of the thread's two columns in each unit, each twice

  ONCHIP_INLINE void read(u32 (&to)[4], int outer, int step) const {
    keys.read(to, outer, step);
    for (int i = 0; i < 4; ++i)
      to[i] = ptx::finite_halves<kDtype>(ptx::subtract_halves<kDtype>(to[i], centres[outer][i % 2]));
  }
};

class QueryGradient {
 public:
  ONCHIP_INLINE QueryGradient(const BackwardShared& shared, const BackwardParams& params, const KeyTile& tile)
      : shared_(shared), params_(params), tile_(tile) {}

  // dQ has one or more parts, each with some of its columns. The first comes before dV and dK, unless it is needed
  // after them to cover a load.
  static ONCHIP_CONSTEXPR bool starts_early() { return kStages == 2 || kParts > 1; }
  static ONCHIP_CONSTEXPR int last_part() { return kParts - 1; }

  // Where a thread's even and odd rows of a part go.
  struct Target {
    float *even, *odd;
  };

  ONCHIP_INLINE Target target(const Step& step, int part) const {
    const int lane = ptx::lane_here();
    const i64 first = step.sums_row;
    const int row = static_cast<int>(first & 7) + first_row() + lane % 4 * 2;
    float* const square = params_.d_q.of(first & -8, kDepth);
    const auto start = [&](int next) {
      return square + (QuerySquares::offset(row + next, kDepth) + 128 * first_unit(part) + lane / 4);
    };
    return {start(0), start(1)};
  }

  // For multiply_add: sends these eighths of the part that waits. That is zeros before the first step.
  template <int kFrom = 0, int kTo = 8>
  ONCHIP_INLINE auto sending(Target to) const {
    return [this, to](Progress at) {
      constexpr int kLines = 2 * kTall, kAll = kLines * kWarpRows / 4, kFirst = kAll * kFrom / 8;
      constexpr int kCount = kAll * kTo / 8 - kFirst;
      if constexpr (kCount > 0) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          if (i * at.steps / kCount != at.step) continue;
          const int n = (kFirst + i) / kLines, line = (kFirst + i) % kLines;
          const int across = line / 2 * 2 * kColumnWarps + line % 2;
          ptx::add_float((n % 2 == 0 ? to.even : to.odd) + (n / 2 * 8 * kDepth + 64 * across),
                         waiting_[line / 2][fragment::index(line % 2, n)]);
        }
      }
    };
  }

  ONCHIP_INLINE void compute_first(const Step& step) { multiply(step, 0, Nothing{}); }

  // The first part must have left.
  ONCHIP_INLINE void compute_rest(const Step& step) {
    if constexpr (kParts > 1) multiply(step, 1, Nothing{});
#pragma unroll 1
    for (int part = 2; part < kParts; ++part) multiply(step, part, sending(target(step, part - 1)));
  }

  // Under `deterministic`, one thread waits before the barrier that precedes dQ, and announces after
  // one that follows the last reduction.
  ONCHIP_INLINE void wait_for_turn(const Step& step) const {
    const BackwardWork& work = params_.work;
    const u32 turn = kScore.mask ? ListedBackwardWork<>{work, params_.masks.lists}.turn(tile_, step.listed.id())
                                 : work.turn(tile_, step.listed.id(), kKeys);
    while (ptx::load_acquire(counter(step)) < turn) {
    }
  }

  ONCHIP_INLINE void announce(const Step& step) const { ptx::increment_release(counter(step)); }

 private:
  static constexpr int kUnits = kDepth / kUnit;
  // Shorter parts leave fewer warps without columns.
  static constexpr int kWarpRows =
      kRows == kUnit || (kUnits % (kWarps * 2 * kUnit / kRows) != 0 && kRows < 128) ? kUnit : 2 * kUnit;
  static constexpr int kColumnWarps = kWarps * kWarpRows / kRows;
  // A unit past the last is computed only where it lies in the same slab.
  static constexpr int kTall = kUnits % (2 * kColumnWarps) == 0 || (kColumnWarps == 2 && kUnits % 4 == 3) ? 2 : 1;
  static constexpr int kParts = ceil_div(kUnits, kTall* kColumnWarps);

  ONCHIP_INLINE int first_row() const { return warp_here() / kColumnWarps * kWarpRows; }
  ONCHIP_INLINE int first_unit(int part) const { return warp_here() % kColumnWarps + part * kTall * kColumnWarps; }

  ONCHIP_INLINE i64 tokens_before() const {
    return QuerySums::tokens_before(params_.work.grid.sequences, tile_.sequence);
  }

  ONCHIP_INLINE u32* counter(const Step& step) const {
    return params_.turns + step.first.head * params_.turns_per_head + tokens_before() / kRows + tile_.sequence.index +
           step.listed.id();
  }

  template <typename Keys>
  ONCHIP_INLINE CentredKeys<kTall, Keys> centred(const Keys& keys, int unit) const {
    const KeyCentres& all = params_.centres;
    const u16* const own =
        all.of(all.number(tile_.sequence.index, tile_.kv_head)) + unit * kUnit + ptx::lane_here() / 4;
    CentredKeys<kTall, Keys> result{keys};
#pragma unroll
    for (int i = 0; i < 2 * kTall; ++i)
      result.centres[i / 2][i % 2] = own[i / 2 * kColumnWarps * kUnit + i % 2 * 8] * 0x10001U;
    return result;
  }

  template <typename Meanwhile>
  ONCHIP_INLINE void multiply(const Step& step, int part, Meanwhile meanwhile) {
    constexpr bool kEven = kUnits % (kTall * kColumnWarps) == 0;
    const int unit = first_unit(part);
    float sum[kTall][kWarpRows / 2] = {};
    const auto keys = shared_.k.factor<Side::kLeft, SumOver::kRows, kColumnWarps>(0, unit);
    const auto d_scores = shared_.scores.factor<Side::kRight, SumOver::kColumns>(first_row(), kKeys / kUnit);
    if (!kEven && unit >= kUnits) {
      meanwhile(Progress{});
    } else if (kConfig.centres_keys() && tile_.centred != 0) {
      multiply_add<kDtype, kKeys / kUnit>(sum, centred(keys, unit), d_scores, true, meanwhile);
    } else {
      multiply_add<kDtype, kKeys / kUnit>(sum, keys, d_scores, true, meanwhile);
    }
    // What does not exist lies over other rows, and may be NaN.
    const Range rows = step.rows(params_.work, tile_);
    const bool lacks_unit = !kEven && kTall > 1 && unit + kColumnWarps >= kUnits;
    if (rows.begin > 0 || rows.end < kRows || lacks_unit) {
      const int row = first_row() + ptx::lane_here() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kTall * kWarpRows / 2; ++i) {
        const int m = i / (kWarpRows / 2), own = i % (kWarpRows / 2);
        if (!rows.contains(row + fragment::column(own)) || (m > 0 && lacks_unit)) sum[m][own] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kTall * kWarpRows / 2; ++i)
      waiting_[i / (kWarpRows / 2)][i % (kWarpRows / 2)] = sum[i / (kWarpRows / 2)][i % (kWarpRows / 2)];
  }

  const BackwardShared& shared_;
  const BackwardParams& params_;
  const KeyTile& tile_;
  float waiting_[kTall][kWarpRows / 2] = {};
};

}  // namespace onchip::sm80
