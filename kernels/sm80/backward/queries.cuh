// Adds a step's dQ to the sums in global memory. It is computed transposed, as K^T dS^T, so that the lanes of a
// reduction hold neighbouring columns.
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
  ONCHIP_INLINE QueryGradient(const BackwardShared& shared, const BackwardParams& params, const KeyTile& tile, int warp)
      : shared_(shared), params_(params), tile_(tile), warp_(warp) {}

  ONCHIP_INLINE void add(const Step& step) const {
    const int first_row = warp_ / kColumnWarps * kWarpRows;
#pragma unroll 1
    for (int unit = warp_ % kColumnWarps; unit < kUnits; unit += kTall * kColumnWarps) {
      float sum[kTall][kWarpRows / 2] = {};
      const auto keys = shared_.k.factor<Side::kLeft, SumOver::kRows, kColumnWarps>(0, unit);
      const auto d_scores = shared_.scores.factor<Side::kRight, SumOver::kColumns>(first_row, kKeys / kUnit);
      if (kConfig.centres_keys() && tile_.centred != 0) {
        multiply_add<kDtype, kKeys / kUnit>(sum, centred(keys, unit), d_scores);
      } else {
        multiply_add<kDtype, kKeys / kUnit>(sum, keys, d_scores);
      }
      send(sum, step, first_row, unit);
    }
  }

  // Under `deterministic`, one thread waits before the barrier that precedes add(), and announces after the next.
  ONCHIP_INLINE void wait_for_turn(const Step& step) const {
    const BackwardWork& work = params_.work;
    const u32 turn = kScore.mask ? ListedBackwardWork{work, params_.masks.lists}.turn(tile_, step.block)
                                 : work.turn(tile_, step.block, kKeys);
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

  ONCHIP_INLINE i64 tokens_before() const {
    return QuerySums::tokens_before(params_.work.grid.sequences, tile_.sequence);
  }

  ONCHIP_INLINE u32* counter(const Step& step) const {
    return params_.turns + step.first.head * params_.turns_per_head + tokens_before() / kRows + tile_.sequence.index +
           step.block;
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

  ONCHIP_INLINE void send(const float (&sum)[kTall][kWarpRows / 2], const Step& step, int first_row, int unit) const {
    const int lane = ptx::lane_here();
    const int row = first_row + lane % 4 * 2;
    const i64 in_sums = params_.d_q.row(tokens_before() + step.first.token, step.first.head) + row;
    const Range rows = step.rows(params_.work, tile_);
    const auto start = [&](int next) { return params_.d_q.of(in_sums + next, kDepth) + 128 * unit + lane / 4; };
    float* const starts[] = {start(0), start(1)};
    const auto add_row = [&](int n) {
#pragma unroll
      for (int line = 0; line < 2 * kTall; ++line) {
        if (line >= 2 && kUnits % (2 * kColumnWarps) != 0 && unit + kColumnWarps >= kUnits) continue;
        const int square = line / 2 * 2 * kColumnWarps + line % 2;
        ptx::add_float(starts[n % 2] + (n / 2 * 8 * kDepth + 64 * square), sum[line / 2][fragment::index(line % 2, n)]);
      }
    };
    // Whole blocks have their own code, because a predicated reduction compiles to a branch.
    if (rows.begin <= 0 && rows.end >= kRows) {
#pragma unroll
      for (int n = 0; n < kWarpRows / 4; ++n) add_row(n);
      return;
    }
#pragma unroll
    for (int n = 0; n < kWarpRows / 4; ++n) {
      if (rows.contains(row + n / 2 * 8 + n % 2)) add_row(n);
    }
  }

  const BackwardShared& shared_;
  const BackwardParams& params_;
  const KeyTile& tile_;
  const int warp_;
};

}  // namespace onchip::sm80
