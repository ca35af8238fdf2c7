// The element-wise part of a backward step. Products are transposed here: a thread holds two keys and many queries.
#pragma once

#include "common/mask_bits.cuh"
#include "sm90/backward/shared.cuh"

namespace onchip {

using Scores = float[kRows / 2];
using RoundedScores = u32[kRows / 4];

// The facts of the two neighbouring rows that registers i and i + 1 hold.
ONCHIP_INLINE float2 row_pair(const float (&facts)[kRows], int i) {
  return *reinterpret_cast<const float2*>(facts + fragment::first_column() + fragment::column(i));
}

// A score that is not linear needs the registers of the last shifts, and takes so long that dP is done by then.
inline constexpr int kEarlyShifts = kRows / 8 - (kScore.nonlinear() ? 1 : 0);
using Shifts = float2[kEarlyShifts];

ONCHIP_INLINE void read_shifts(Shifts& shifts, const RowFacts& facts) {
  if constexpr (!kRowTerms) {
#pragma unroll
    for (int n = 0; n < kEarlyShifts; ++n) shifts[n] = row_pair(facts.plain[0].shift, 4 * n);
  }
}

// One consumer warp's 16 keys against a block of rows.
struct StepScores {
  const BackwardParams& params;
  const BackwardTile& tile;
  const RowFacts& facts;
  const Shifts& shifts;
  int first_row;
  int key_in_tile;
  int head_in_tile;
  ListedBlock listed;

  // Goes before the step's products, whose registers are then free for the mask function.
  ONCHIP_INLINE void run_mask_function(KeyBits<kRows>& bits) const {
    if (kMaskFunction && listed.lacks_bits()) bits.fetch<false>(block(ListedBlock::kNoBits), head_in_tile, key_in_tile);
  }

  ONCHIP_INLINE void fetch_mask(KeyBits<kRows>& bits) const {
    if (partial() && !listed.lacks_bits()) bits.fetch<true>(block(listed.bits_at), head_in_tile, key_in_tile);
  }

  // Turns products into P, negated where dropout strikes. For a nonlinear score it leaves P times the derivative
  // instead, and so must round P itself on the way.
  ONCHIP_INLINE void to_p(Scores& scores, RoundedScores& p, bool masked, bool looks_up, const KeyBits<kRows>& bits,
                          const BlockBias* bias) const {
    // Folded scores can have their row's max subtracted here, which spares a second copy of the exponentials' code.
    constexpr bool kPlain = kScore.folded();
    if (kPlain && looks_up) {
#pragma unroll
      for (int n = 0; n < kRows / 4; ++n) {
        const RowSoftmax row = softmax_of(scores, p, fragment::index(0, n));
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          float& score = scores[fragment::index(r, n)];
          score = fmaf(row.shift, params.inverse_gain, score - row.max);
        }
      }
    }
    if (!kPlain && looks_up) return exponentiate<true>(scores, p, true, bits, bias);
    exponentiate<false>(scores, p, masked | (kPlain & looks_up), bits, bias);
  }

  // The next two work on registers `begin` to `end`.
  ONCHIP_INLINE void round_p(RoundedScores& p, const Scores& scores, int begin, int end) const {
#pragma unroll
    for (int i = begin; i < end && !kScore.nonlinear(); i += 2) p[i / 2] = rounded(scores, i);
  }

  // dS = P (dP - delta). The scale is applied to dK and dQ instead.
  ONCHIP_INLINE void to_gradients(RoundedScores& d_scores, const Scores& p, const Scores& d_p, int begin,
                                  int end) const {
#pragma unroll
    for (int i = begin; i < end; i += 2) {
      const float2 delta = kRowTerms ? float2{} : row_pair(facts.plain[0].delta, i);
      d_scores[i / 2] = ptx::pack<kDtype>(gradient(p[i], d_p[i], delta.x), gradient(p[i + 1], d_p[i + 1], delta.y));
    }
  }

 private:
  ONCHIP_INLINE bool partial() const { return kMasked && listed.partial(); }

  ONCHIP_INLINE PartialBlock<kMaskFunction> block(int bits_at) const {
    return partial_block<kMaskFunction>(params, tile.sequence, bits_at, tile.first_head, first_row, tile.first_key);
  }

  ONCHIP_INLINE int own_key(int half) const { return tile.first_key + key_in_tile + fragment::row_in_warp(half); }

  ONCHIP_INLINE int head() const { return tile.first_head + head_in_tile; }

  ONCHIP_INLINE ScoreMod<kScore> score_mod(int half) const {
    return {ScoreInputs::of(params),
            {tile.sequence, head(), first_row + fragment::first_column(), own_key(half)},
            facts.terms};
  }

  // The RowSoftmax of register i. The load waits until the previous four scores are finished, or ptxas would hoist all
  // loads and spill.
  ONCHIP_INLINE RowSoftmax softmax_of(const Scores& scores, const RoundedScores& p, int i) const {
    const int last = i / 4 * 4 - 4;
    int order = last >= 0 ? ptx::zero_after(scores + last) : 0;
    if (kScore.nonlinear() && last >= 0) order &= p[last / 2] & p[last / 2 + 1];
    return facts.softmaxes[ptx::lane_here() % 4 * 2 + fragment::column(i) + order];
  }

  template <bool kLooksUp>
  ONCHIP_INLINE void exponentiate(Scores& scores, RoundedScores& p, bool masked, const KeyBits<kRows>& bits,
                                  const BlockBias* bias) const {
    constexpr bool kStaysHidden = kScore.keeps_hidden() && !kLooksUp;  // rows that do not exist may look up NaN
    // In a pass without dV, the compiler would lift the wait for dP above the exponentials; masking after them keeps it
    // below. So does it where the score function would not keep -inf.
    if (kStaysHidden && kForValues && masked) hide(scores, kMinusInfinity);
    if (kStaysHidden && kForValues && partial()) bits.hide(scores, kMinusInfinity);
    const int lane = kBiased ? ptx::lane_here() : 0;
    const ScoreMod<kScore> mods[] = {score_mod(0), score_mod(1)};
    float biases[8] = {};
    RowSoftmax rows[2];
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 2) {
      if (kBiased && i % 8 == 0) bias->read_transposed(biases, 2 * i, key_in_tile, lane);
      if (kLooksUp && i % 4 == 0) rows[0] = softmax_of(scores, p, i), rows[1] = softmax_of(scores, p, i + 1);
      float derivatives[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const Score score = mods[fragment::half(i)](scores[i + j], biases[i % 8 + j], fragment::column(i + j), 0);
        derivatives[j] = score.derivative;
        const float own_p = ptx::exp2(exponent<kLooksUp>(score.value, i + j, rows[j]));
        scores[i + j] = is_dropped(i + j) ? -own_p : own_p;
      }
      if constexpr (kScore.nonlinear()) {
        p[i / 2] = rounded(scores, i);
        scores[i] *= derivatives[0];
        scores[i + 1] *= derivatives[1];
      }
    }
    if constexpr (kScore.nonlinear()) {
      if (masked || partial()) zero_hidden(scores, p, bits);
    } else if constexpr (!kStaysHidden || !kForValues) {
      if (masked) hide(scores, 0);
      if (partial()) bits.hide(scores, 0);
    }
  }

  // For a nonlinear score, whose P is rounded already.
  ONCHIP_INLINE void zero_hidden(Scores& scores, RoundedScores& p, const KeyBits<kRows>& bits) const {
    u32 visible[2][ceil_div(kRows / 4, 32)];
#pragma unroll
    for (int r = 0; r < 2; ++r) fragment::column_bits(visible[r], visible_rows(r));
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      if (fragment::has_bit(visible[fragment::half(i)], i / 4 * 2 + i % 2) && (!kMasked || bits.keeps(i))) continue;
      scores[i] = 0;
      p[i / 2] &= i % 2 == 0 ? 0xffff0000 : 0xffff;
    }
  }

  template <bool kLooksUp>
  ONCHIP_INLINE float exponent(float score, int i, const RowSoftmax& row) const {
    if constexpr (kLooksUp) return fmaf(score - row.max, params.score.gain, row.shift);
    if constexpr (kRowTerms) return score * params.score.gain;
    const float2 shift = i / 4 < kEarlyShifts ? shifts[i / 4] : row_pair(facts.plain[0].shift, i / 4 * 4);
    return fmaf(score, params.score.gain, i % 2 == 0 ? shift.x : shift.y);
  }

  ONCHIP_INLINE bool is_dropped(int i) const {
    if constexpr (!kConfig.score.dropout) return false;
    return !dropout_keeps(facts.dropout[fragment::first_column() + fragment::column(i)], own_key(fragment::half(i)),
                          params.dropout.threshold);
  }

  static ONCHIP_INLINE u32 rounded(const Scores& p, int i) {
    return ptx::pack<kDtype, kConfig.score.dropout>(p[i], p[i + 1]);
  }

  ONCHIP_INLINE float gradient(float p, float d_p, float delta) const {
    if constexpr (kRowTerms) return p * d_p;
    if constexpr (!kConfig.score.dropout) return p * (d_p - delta);
    return p * (p > 0 ? fmaf(d_p, params.dropout.kept_scale, -delta) : delta);
  }

  ONCHIP_INLINE void hide(Scores& scores, float hidden) const {
    // A sequence's first tile may lack keys in every step, and the other tiles wait for it at each block.
    if (first_row >= max(tile.unmasked.begin, 0) && first_row + kRows <= tile.unmasked.end) {
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) scores[i] = own_key(fragment::half(i)) < 0 ? hidden : scores[i];
      return;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) fragment::keep_columns(scores, r, visible_rows(r), hidden);
  }

  // The rows that see this thread's key, counted from the block's first.
  ONCHIP_INLINE Range visible_rows(int half) const {
    Visibility visibility = params.work.visibility;
    if constexpr (!kConfig.chunked) visibility.chunk = 0;
    const int key = own_key(half);
    const Range rows = visibility.rows_of(key, tile.sequence.lengths);
    return {rows.begin - first_row, key < 0 ? 0 : rows.end - first_row};
  }
};

}  // namespace onchip
