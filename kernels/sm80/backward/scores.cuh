// The first half of a backward step: S and dP, and from them P and dS, which go to shared memory.
#pragma once

#include "common/mask_bits.cuh"
#include "common/score_mod.cuh"
#include "sm80/backward/shared.cuh"

namespace onchip::sm80 {

// One warp's part of a step. The squarer that is, the less it reads of shared memory.
class StepScores {
 public:
  ONCHIP_INLINE StepScores(BackwardShared& shared, const BackwardParams& params, const KeyTile& tile, const Step& step,
                           u32 warp = warp_here())
      : shared_(shared),
        params_(params),
        tile_(tile),
        step_(step),
        first_row_(warp / kKeyWarps * kUnit * kTall),
        first_key_(warp % kKeyWarps * kWarpKeys) {}

  // The two functions run during the products for S and for dP.
  template <typename First, typename Second>
  ONCHIP_INLINE void run(int stage, bool has_max, First during_s, Second during_d_p) {
    if (kUnits < kWarps && first_row_ >= kRows) return during_s(Progress{}), during_d_p(Progress{});
    multiply<kDepth>(scores_, shared_.q[stage], shared_.k, during_s);
    if constexpr (!kHidesExponentials) multiply_values(stage, during_d_p);
#pragma unroll
    for (int m = 0; m < kTall; ++m) modify(m, stage);
    hide();
    if (has_max) subtract_max();
#pragma unroll
    for (int m = 0; m < kTall; ++m) exponentiate(m);
    if constexpr (kHidesExponentials) multiply_values(stage, during_d_p);
    const auto to = shared_.scores.writer(first_row_, first_key_ / kUnit);
#pragma unroll
    for (int m = 0; m < kTall; ++m) store(m, to);
  }

 private:
  static constexpr int kUnits = kRows / kUnit * (kKeys / kUnit);
  static constexpr int kTall = kUnits >= 4 * kWarps && kRows >= 2 * kUnit ? 2 : 1;
  static constexpr int kWarpKeys = kUnit * max(kUnits / kWarps / kTall, 1);
  static constexpr int kKeyWarps = kKeys / kWarpKeys;
  static constexpr int kCount = kWarpKeys / 2;

  // Unless dP is needed to modify the scores, its product runs beside their exponentials, and starts from -delta.
  static constexpr bool kHidesExponentials = !kScore.nonlinear() && !kScore.dropout;

  static_assert(!kReloadsValues || (kUnits >= kWarps && kStages == 1));
  static_assert(kCount <= 32, "a word has a bit for each element that dropout keeps");

  template <int kWidth, typename Left, typename Right, typename Meanwhile = Nothing>
  ONCHIP_INLINE void multiply(float (&sum)[kTall][kCount], const Left& left, const Right& right,
                              Meanwhile meanwhile = {}) const {
    multiply_add<kDtype, kWidth / kUnit>(sum, left.template factor<Side::kLeft, SumOver::kColumns>(first_row_, 0),
                                         right.template factor<Side::kRight, SumOver::kColumns>(first_key_, 0), true,
                                         meanwhile);
  }

  // With kReloadsValues, V must have arrived, and all warps must be done with it before P takes its place.
  template <typename Meanwhile>
  ONCHIP_INLINE void multiply_values(int stage, Meanwhile meanwhile) {
    if constexpr (kReloadsValues) {
      ptx::wait_for_copies();
      __syncthreads();
    }
    multiply<kConfig.v_columns()>(d_p_, shared_.d_out[stage], shared_.v, meanwhile);
    if constexpr (kReloadsValues) __syncthreads();
  }

  ONCHIP_INLINE int own_row(int m, int half) const { return first_row_ + kUnit * m + 8 * half + lane_ / 4; }
  ONCHIP_INLINE int own_column() const { return first_key_ + lane_ % 4 * 2; }

  // Turns products into scores, and dP into what P must be multiplied by to give dS.
  ONCHIP_INLINE void modify(int m, int stage) {
    const int key = tile_.first_key + own_column();
    const ScoreMod<kScore> mod(ScoreInputs::of(params_),
                               {tile_.sequence, step_.first.head, step_.first.token + own_row(m, 0), key});
    const float deltas[] = {shared_.deltas[own_row(m, 0)], shared_.deltas[own_row(m, 1)]};
    float bias[8] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int r = fragment::half(i);
      if constexpr (kBiased) {
        if (i % 8 == 0) shared_.bias[stage].read(bias, first_row_ + kUnit * m, first_key_ + 2 * i, lane_);
      }
      const Score score = mod(scores_[m][i], bias[i % 8], 8 * r, fragment::column(i));
      float d_p = d_p_[m][i];
      if constexpr (kScore.dropout) {
        const bool kept =
            dropout_keeps(shared_.dropout[own_row(m, r)], key + fragment::column(i), params_.dropout.threshold);
        kept_[m] |= u32{kept} << i;
        d_p = kept ? d_p * params_.dropout.kept_scale : 0;
      }
      scores_[m][i] = score.value;
      d_p_[m][i] = kScore.nonlinear() ? (d_p - deltas[r]) * score.derivative : d_p - deltas[r];
    }
  }

  ONCHIP_INLINE void hide() {
    const int key = tile_.first_key + first_key_, token = step_.first.token;
    // A function may give NaN for a row that does not exist.
    const int first_plain = kScore.function.scores ? max(tile_.unmasked.begin, 0) : tile_.unmasked.begin;
    if constexpr (kIndexed) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const bool has_key = shared_.listed[own_column() + fragment::column(i)] >= 0;
        for (auto& scores : scores_) scores[i] = has_key ? scores[i] : kMinusInfinity;
      }
    } else if (key < 0 || token < first_plain || token + kRows > tile_.unmasked.end) {
      Visibility visibility = params_.work.visibility;
      if constexpr (!kConfig.chunked) visibility.chunk = 0;
#pragma unroll
      for (int i = 0; i < 2 * kTall; ++i) {
        const int row = token + own_row(i / 2, i % 2);
        const Range keys =
            kScore.function.scores && row < 0 ? Range{} : visibility.keys_of(row, tile_.sequence.lengths);
        fragment::keep_columns(scores_[i / 2], i % 2, {keys.begin - key, keys.end - key}, kMinusInfinity);
      }
    }
    if (kScore.mask && step_.listed.partial()) {
      const auto block = partial_block<kMaskFunction>(params_, tile_.sequence, step_.listed.bits_at, tile_.first_head,
                                                      token, tile_.first_key);
#pragma unroll
      for (int m = 0; m < kTall; ++m) {
        RowBits bits;
        for (int r = 0; r < 2; ++r)
          bits.fetch(r, block, step_.first.head - tile_.first_head, own_row(m, r), first_key_);
        bits.hide(scores_[m], kMinusInfinity);
      }
    }
  }

  ONCHIP_INLINE void subtract_max() {
#pragma unroll
    for (int i = 0; i < kTall * kCount; ++i)
      scores_[i / kCount][i % kCount] -= shared_.softmaxes[own_row(i / kCount, fragment::half(i))].max;
  }

  ONCHIP_INLINE void exponentiate(int m) {
    const float shifts[] = {shared_.softmaxes[own_row(m, 0)].shift, shared_.softmaxes[own_row(m, 1)].shift};
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      scores_[m][i] = ptx::exp2(fmaf(scores_[m][i], params_.score.gain, shifts[fragment::half(i)]));
  }

  // The scale, and dropout's share in dV, are applied to the finished gradients instead.
  template <typename Writer>
  ONCHIP_INLINE void store(int m, const Writer& to) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const int r = fragment::half(i);
      float p[2], d_s[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        p[j] = scores_[m][i + j];
        // A function's derivative may be NaN at a hidden pair.
        d_s[j] = kScore.function.nonlinear && p[j] == 0 ? 0 : p[j] * d_p_[m][i + j];
        if (kScore.dropout && (kept_[m] >> (i + j) & 1) == 0) p[j] = 0;
      }
      to.put(kUnit * m + 8 * r, fragment::column(i), ptx::pack<kDtype>(p[0], p[1]));
      to.put(kUnit * m + 8 * r, kKeys + fragment::column(i), ptx::pack<kDtype>(d_s[0], d_s[1]));
    }
  }

  BackwardShared& shared_;
  const BackwardParams& params_;
  const KeyTile& tile_;
  const Step& step_;
  const int first_row_, first_key_;
  const int lane_ = ptx::lane_here();
  float scores_[kTall][kCount] = {};
  float d_p_[kTall][kCount] = {};
  u32 kept_[kTall] = {};
};

}  // namespace onchip::sm80
