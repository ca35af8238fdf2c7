// One warp's rows of a forward tile: their scores, softmax and output.
#pragma once

#include "common/mask_bits.cuh"
#include "common/normalise.cuh"
#include "common/online_softmax.cuh"
#include "sm80/forward/quantized.cuh"

namespace onchip::sm80 {

class ForwardWarp {
 public:
  ONCHIP_INLINE ForwardWarp(ForwardShared& shared, const ForwardParams& params, const ForwardTile& tile)
      : shared_(shared), params_(params), tile_(tile), warp_(ptx::uniform(ptx::thread_here() / 32)) {
    const Range all = stored_rows();
    exists_ = ptx::uniform(first_row() < all.end && first_row() + kUnit * kTall > all.begin);
#pragma unroll
    for (int m = 0; m < kTall; ++m) {
      softmax_[m].reset();
      if constexpr (kScore.dropout) rows(m).start_dropout(dropout_[m]);
    }
    if constexpr (kHeld > 0) load_held();
    if constexpr (kQuantized) quantized_.begin_tile(shared, [&](int m) { return rows(m); });
  }

  // A short sequence leaves some warps without rows. They only help to load.
  ONCHIP_INLINE bool exists() const { return exists_; }

  template <typename Keys, typename Meanwhile = Nothing>
  ONCHIP_INLINE void multiply_keys(ListedBlock block, const Keys& keys, Meanwhile meanwhile = {}) {
    if constexpr (kQuantized) {
      quantized_.multiply(scores_, shared_.q.factor<Side::kLeft, SumOver::kColumns>(first_row(), 0),
                          keys.template factor<Side::kRight, SumOver::kColumns>(0, 0), shared_.notes[0],
                          key_in_block(tile_, block.id()), meanwhile);
    } else {
      multiply_plain_keys(keys, meanwhile);
    }
  }

  // Comes after a barrier, if warps share their rows. `listed` holds the block's keys under `indices`.
  template <typename Values, typename Meanwhile = Nothing>
  ONCHIP_INLINE void attend(ListedBlock block, const int* listed, const Values& values, Meanwhile meanwhile = {}) {
    const float gain = params_.score.gain;
    float offsets[kTall][2];
    add_other_half();
#pragma unroll
    for (int m = 0; m < kTall; ++m) modify(m, block.id());
    hide(block, listed);
#pragma unroll
    for (int m = 0; m < kTall; ++m) {
      float correction[2];
      if (softmax_[m].raise(scores_[m], gain, offsets[m], correction)) fragment::scale_rows(out_[m], correction);
    }
    HeldFactor<kTall, kKeys / 4> p;
#pragma unroll
    for (int m = 0; m < kTall; ++m) {
      softmax_[m].exponentiate(scores_[m], gain, offsets[m]);
      if constexpr (kScore.dropout) rows(m).drop(scores_[m], dropout_[m], block.id());
      fragment::pack<kValueType>(p.pairs[m], scores_[m]);
    }
    multiply_add<kValueType, kKeys / kUnit>(
        out_, p, values.template factor<Side::kRight, SumOver::kRows>(0, share() * kColumns / kUnit), true, meanwhile);
  }

  ONCHIP_INLINE void store(bool spoilt) {
    const float gain = kScore.natural() ? 1 : params_.score.gain;
    const Range stored = stored_rows();
#pragma unroll
    for (int m = 0; m < kTall; ++m) {
      RowSums sums;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        sums.total[r] = spoilt ? kNaN : softmax_[m].total(r);
        sums.offset[r] = softmax_[m].offset(r, gain);
        if constexpr (kQuantized) sums.offset[r] += quantized_.shift(m, r) * params_.score.inner * gain;
      }
      float factors[2];
      normalise(rows(m), sums, out_[m], factors, share() == 0 ? stored : Range{},
                [&](int row) { return address(params_.lse, params_.lse_split_stride, row, 0); });
      const auto locate = [&](int in_warp) {
        const int row = rows(m).first + in_warp;
        return RowPlace{address(params_.out, params_.out_split_stride, row, share() * kColumns), stored.contains(row)};
      };
      Staging& staging = shared_.staging(warp_);
      if (share() == 0) {
        store_rows<kDtype, min(kConfig.v_dim, kColumns), kConfig.aligned_out>(out_[m], factors, params_.out, false,
                                                                              staging, locate);
      } else if constexpr (kConfig.v_dim > kColumns) {
        store_rows<kDtype, kConfig.v_dim - kColumns, kConfig.aligned_out>(out_[m], factors, params_.out, false, staging,
                                                                          locate);
      }
    }
  }

 private:
  ONCHIP_INLINE int share() const { return kSharers > 1 ? warp_ % kSharers : 0; }
  ONCHIP_INLINE int first_row() const { return warp_ / kSharers * kUnit * kTall; }
  ONCHIP_INLINE WarpRows rows(int m) const { return {params_, tile_, first_row() + kUnit * m}; }

  template <typename Keys, typename Meanwhile>
  ONCHIP_INLINE void multiply_plain_keys(const Keys& keys, Meanwhile meanwhile) {
#pragma unroll
    for (int i = 0; i < kTall * kKeys / 2; ++i) scores_[i / (kKeys / 2)][i % (kKeys / 2)] = 0;
    if constexpr (kHeld > 0) {
      multiply_add<kDtype, kHeld / kUnit>(scores_, held_, keys.template factor<Side::kRight, SumOver::kColumns>(0, 0),
                                          true, meanwhile);
    }
    multiply_add<kDtype, (kConfig.depth() - kHeld) / kUnit / kSharers>(
        scores_, shared_.q.factor<Side::kLeft, SumOver::kColumns, kSharers>(first_row(), share()),
        keys.template factor<Side::kRight, SumOver::kColumns, kSharers>(0, kHeld / kUnit + share()), true,
        [&](Progress at) {
          if constexpr (kHeld == 0) meanwhile(at);
        });
#pragma unroll
    for (int i = 0; i < kKeys / 2 && kSharers > 1; i += 4) {
      const float* x = scores_[0] + i;
      shared_.half_scores[warp_][i / 4][ptx::lane()] = {x[0], x[1], x[2], x[3]};
    }
  }

  ONCHIP_INLINE void load_held() {
    const int lane = ptx::lane_here();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const SourceRow row = query_of(params_, tile_, first_row() + lane / 4 + 8 * r, lane % 4 * 2);
#pragma unroll
      for (int i = 0; i < kHeld / 8; ++i)
        held_.pairs[0][2 * i + r] = ptx::load_constant(reinterpret_cast<const u32*>(row.start) + 4 * i, row.exists);
    }
  }

  ONCHIP_INLINE Range stored_rows() const {
    const ForwardWork& work = params_.work;
    return {max(-tile_.first_token, 0) * work.gqa_heads, work.tile_tokens() * work.gqa_heads};
  }

  ONCHIP_INLINE char* address(const View& view, i64 split_stride, int row, int column) const {
    const Row step = params_.work.row_from_first(row);
    const i64 start =
        view.offset(tile_.sequence.q_origin, tile_.first_token + step.token, tile_.first_head + step.head);
    return view.as<char>() +
           (start + tile_.split * split_stride + column * view.dim_stride) * (view.dtype == kFloat32 ? 4 : 2);
  }

  // Both warps get the same bits, because one addition does not depend on its order.
  ONCHIP_INLINE void add_other_half() {
#pragma unroll
    for (int i = 0; i < kKeys / 2 && kSharers > 1; i += 4) {
      const float4 other = shared_.half_scores[warp_ ^ 1][i / 4][ptx::lane()];
      float* x = scores_[0] + i;
      x[0] += other.x, x[1] += other.y, x[2] += other.z, x[3] += other.w;
    }
  }

  ONCHIP_INLINE void modify(int m, int first_key) {
    const auto mod_of = [&](int r) { return rows(m).score_mod(r, first_key, rows(m).head_terms(r)); };
    const ScoreMod<kScore> mods[] = {mod_of(0), mod_of(1)};
    float bias[8] = {};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if constexpr (kBiased) {
        if (i % 8 == 0) shared_.bias[0].read(bias, rows(m).first, 2 * i, ptx::lane_here());
      }
      scores_[m][i] = mods[fragment::half(i)](scores_[m][i], bias[i % 8], 0, fragment::column(i)).value;
    }
  }

  ONCHIP_INLINE void hide(ListedBlock block, const int* listed) {
    const int key = block.id();
    if constexpr (kIndexed) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const bool has_key = listed[fragment::first_column() + fragment::column(i)] >= 0;
        for (auto& scores : scores_) scores[i] = has_key ? scores[i] : kMinusInfinity;
      }
    } else if (key < tile_.unmasked.begin || key + kKeys > tile_.unmasked.end) {
#pragma unroll
      for (int m = 0; m < kTall; ++m) rows(m).mask(scores_[m], key);
    }
    if (kScore.mask && block.partial()) {
#pragma unroll
      for (int m = 0; m < kTall; ++m) {
        RowBits bits;
        rows(m).fetch_bits<false>(bits, block);
        bits.hide(scores_[m], kMinusInfinity);
      }
    }
#pragma unroll
    for (int m = 0; m < kTall; ++m) rows(m).mask_drafts(scores_[m], key);
  }

  ForwardShared& shared_;
  const ForwardParams& params_;
  const ForwardTile& tile_;
  const int warp_;
  bool exists_;

  HeldFactor<1, max(kHeld / 4, 1)> held_;
  QuantizedRows quantized_;
  float scores_[kTall][kKeys / 2];
  float out_[kTall][kColumns / 2] = {};
  OnlineSoftmax softmax_[kTall];
  DropoutRow dropout_[kTall][2];
};

}  // namespace onchip::sm80
