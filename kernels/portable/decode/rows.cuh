// A decode warp's 16 rows, which are the query heads of one KV head, token by token: their attention over some keys.
#pragma once

#include "common/mask_bits.cuh"
#include "common/online_softmax.cuh"
#include "common/score_mod.cuh"
#include "portable/decode/kv_block.cuh"

namespace onchip {

class DecodeRows {
 public:
  ONCHIP_INLINE DecodeRows(const DecodeParams& params, const Sequence& sequence, int kv_head, int first_row)
      : params_(params), sequence_(sequence), kv_head_(kv_head), first_row_(first_row) {
    unmasked_ = params.work.visibility.keys_of_all({0, sequence.lengths.queries}, sequence.lengths);
    softmax_.reset();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      queries_.load(r, params.q.as<u16>() + params.q.offset(sequence.q_origin, token(r), head(r)));
    }
  }

  // Once, before attend(). It waits for the queries to arrive.
  ONCHIP_INLINE void prepare(u32 parking) {
    if constexpr (kOffsetKeys) queries_.dot(row_offset_, params_.k_offset.at(kv_head_, 0));
    queries_.convert(row_scale_);
    if constexpr (kCache == kStaticFp8Cache) {
      for (float& scale : row_scale_) scale *= static_scale(params_.scales.k, sequence_.index, kv_head_);
    }
    queries_.park(parking);
  }

  ONCHIP_INLINE bool exist() const { return kHeadWarps == 1 || first_row_ < rows(); }

  ONCHIP_INLINE void attend(KvBlock block, int first_key) {
    Scores scores;
    block.score(scores, queries_);
    float2 scales[kBlockKeys / 4];
    if constexpr (kTokenScales) {
#pragma unroll
      for (int n = 0; n < kBlockKeys / 4; n += 2) block.read_scales(scales + n, n);
    }
    modify(scores, scales, first_key);

    float correction[2];
    if (softmax_.update(scores, params_.score.gain, correction)) {
      fragment::scale_rows(out_, correction);
      for (int r = 0; r < 2; ++r) unscaled_sum_[r] *= correction[r];
    }
    if constexpr (kTokenScales) {
      for_each_score([&](int i, int r, int n) { unscaled_sum_[r] += scores[i] * ptx::reciprocal(scales[n].y); });
    }
    u32 p[kBlockKeys / 4];
    fragment::pack<kProductType>(p, scores);
    block.add_values(out_, p);
  }

  ONCHIP_INLINE void store(int slot) const {
    const float scale = kCache == kStaticFp8Cache ? static_scale(params_.scales.v, sequence_.index, kv_head_) : 1;
    const int quad_lane = ptx::lane() % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float total = kTokenScales ? fragment::quad_sum(unscaled_sum_[r]) : softmax_.total(r);
      if (total == 0) total = 0 * out_[2 * r];  // passes on a bad page's NaN even if this row sees none of the part
      if (row(r) >= rows()) continue;
      const i64 at = params_.work.part_row(slot, kv_head_, row(r));
      float offset = softmax_.offset(r, params_.score.gain);
      if constexpr (kOffsetsRow) offset = fmaf(row_offset_[r], params_.score.gain, offset);
      if (quad_lane == 0) params_.parts.softmaxes[at] = {offset, total};
      float* to = params_.parts.sums + at * kColumns;
#pragma unroll
      for (int column = 0; column < kColumns; column += kByteCache ? 16 : 8) {
        const float* x = out_ + column / 2 + 2 * r;
        if constexpr (kByteCache) {
          reinterpret_cast<float4*>(to + column)[quad_lane] = {x[0] * scale, x[4] * scale, x[1] * scale, x[5] * scale};
        } else {
          reinterpret_cast<float2*>(to + column)[quad_lane] = {x[0], x[1]};
        }
      }
    }
  }

 private:
  static constexpr float kLeastValueScale = 0x1p-80F;
  // Where it only shifts a row, k_offset is left out of the scores: huge ones would take softmax's slow path.
  static constexpr bool kOffsetsRow = kOffsetKeys && !kConfig.score.softcap && !kConfig.score.odd_scale;

  ONCHIP_INLINE int rows() const { return sequence_.lengths.queries * params_.work.group_heads.value(); }
  ONCHIP_INLINE int row(int half) const { return first_row_ + fragment::row_in_warp(half); }

  // Rows past the last repeat it, and are not stored.
  ONCHIP_INLINE int token(int half) const { return params_.work.group_heads.floor(min(row(half), rows() - 1)); }
  ONCHIP_INLINE int head(int half) const {
    const Divisor& group = params_.work.group_heads;
    return kv_head_ * group.value() + group.remainder(min(row(half), rows() - 1));
  }

  template <typename Visit>
  static ONCHIP_INLINE void for_each_score(Visit visit) {
#pragma unroll
    for (int n = 0; n < kBlockKeys / 4; ++n) {
#pragma unroll
      for (int r = 0; r < 2; ++r) visit(fragment::index(r, n), r, n);
    }
  }

  // A token's scale of V is folded into P through the exponent, so that float16 holds the product at any magnitude.
  ONCHIP_INLINE void modify(Scores& scores, float2 (&scales)[kBlockKeys / 4], int first_key) const {
    const ScoreParams& score = params_.score;
    const ScoreInputs inputs = ScoreInputs::of(params_);
    const auto mod_of = [&](int r) {
      return ScoreMod<kConfig.score>(inputs, {sequence_, head(r), token(r), first_key + fragment::first_column()});
    };
    const ScoreMod<kConfig.score> mods[] = {mod_of(0), mod_of(1)};
    for_each_score([&](int i, int r, int n) {
      if constexpr (kByteCache) scores[i] *= kTokenScales ? row_scale_[r] * scales[n].x : row_scale_[r];
      if constexpr (kOffsetKeys && !kOffsetsRow) scores[i] += row_offset_[r];
      scores[i] = mods[r](scores[i], 0, 0, fragment::column(i)).value;
      if constexpr (kTokenScales) {
        if (r == 0) scales[n].y = ptx::max_or_nan(scales[n].y, kLeastValueScale);
        scores[i] = fmaf(ptx::log2(scales[n].y), ptx::reciprocal(score.gain), scores[i]);
      }
    });
    if constexpr (kCache == kInt8Cache) {
      // A NaN is in the score by now, where a mask can still hide it.
      for (float2& scale : scales) scale.y = fmaxf(scale.y, kLeastValueScale);
    }
    if (kConfig.score.tree && first_key + kBlockKeys > sequence_.lengths.position(0)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) hide_by_tree(scores, r, params_.tree, sequence_, token(r), first_key);
    }
    if (unmasked_.begin <= first_key && first_key + kBlockKeys <= unmasked_.end) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Range keys = params_.work.visibility.keys_of(token(r), sequence_.lengths);
      fragment::keep_columns(scores, r, {keys.begin - first_key, keys.end - first_key}, kMinusInfinity);
    }
  }

  const DecodeParams& params_;
  const Sequence& sequence_;
  const int kv_head_, first_row_;
  Range unmasked_;

  DecodeQueries queries_;
  float row_scale_[2];
  float row_offset_[2];  // q . k_offset
  float out_[kColumns / 2] = {};
  OnlineSoftmax softmax_;
  float unscaled_sum_[2] = {};  // of P without V's dynamic scales
};

}  // namespace onchip
