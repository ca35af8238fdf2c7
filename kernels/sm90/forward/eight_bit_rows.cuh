// What a forward consumer does in 8 bits between its products: it undoes the quantiser's scales and centres, takes the
// softmax, and promotes its accumulators.
#pragma once

#include "common/key_scales.cuh"
#include "common/query_rounding.cuh"
#include "common/scaled_softmax.cuh"
#include "ptx/wgmma_eight_bits.cuh"
#include "sm90/forward/epilogue.cuh"
#include "sm90/forward/promotion.cuh"

namespace onchip {

class EightBitRows {
 public:
  using Queries = TileQueries<kDtype, kBits, kConfig.depth>;

  ONCHIP_INLINE EightBitRows(ForwardShared& shared, int warp) : shared_(shared), warp_(warp) { promoted().clear(); }

  static ONCHIP_INLINE void fetch(Queries& queries, const WarpRows& rows, bool has_tile) {
    if constexpr (!kDescaled) queries.fetch(rows, has_tile, {0, kEarlyHalves});
  }

  ONCHIP_INLINE void begin_tile(Queries& queries, const WarpRows& rows, SharedTile<kRows, kDepth>& tile) {
    queries.fetch(rows, true, {kEarlyHalves, 2});
    softmax_.reset();
    QueryScale scales[2] = {};
    if constexpr (!kDescaled) queries.finish(rows, tile, scales);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if constexpr (kDescaled) {
        // A scale must be positive, or hidden keys would not stay hidden. Zero is as good as tiny.
        const float both = descale(rows, rows.params.descales.q) * descale(rows, rows.params.descales.k);
        scales[r].scale = both >= 0 ? fmaxf(both, kLeastQuantizedScale * kLeastQuantizedScale) : kNaN;
      }
      // Without the shuffle, ptxas would compute it anew for every block.
      row_scale_[r] = __shfl_sync(ptx::kAllLanes, scales[r].scale, 0, 4);
    }
    notes().shifts[ptx::lane_here()] = {scales[0].shift, scales[1].shift};
    notes().exact_sums[ptx::lane_here()] = {};
  }

  // Goes before K's stage is released.
  ONCHIP_INLINE void begin_block(int stage) {
    note_ = shared_.notes[stage];
    note_.flags = ptx::uniform(note_.flags);
  }

  // Whether the block has any of these flags, which few do.
  ONCHIP_INLINE bool has(int flags) const { return (note_.flags & flags) != 0; }

  // Goes before Q K^T. Narrow heads load the origin, since they lack issue slots more than shared memory's bandwidth.
  ONCHIP_INLINE void preset(auto& products) const {
    if constexpr (kBits.type == kInt8) {
#pragma unroll
      for (int i = 0; i < kConfig.key_rows() / 2; ++i) {
        if constexpr (kConfig.depth > 64)
          ptx::preset<__builtin_bit_cast(int, kProductOrigin)>(products[i]);
        else if (i % 4 == 0)
          ptx::preset_four(products + i, ptx::shared_address(&shared_.product_origins[0]));
      }
      ptx::pin(products);
    } else {
      ptx::forget<kConfig.score_columns() / 2>(products);
    }
  }

  // All that a usual block needs. Returns false, and leaves the scores as they are, unless the running max can stay.
  ONCHIP_INLINE bool weigh_if_steady(u32 (&p)[kConfig.p_registers()], Scores& scores, const ForwardParams& params,
                                     float& unscale) {
    find_line(scores, params);
    if (!softmax_.stays(scores, line_, note_.exponent, !is_coarse())) return false;
    unscale = ptx::exp2(-note_.exponent);
    softmax_.round(p, scores, line_);
    return true;
  }

  // The first step for any other block. Scores that only get masked keep their origin, and so their bits.
  ONCHIP_INLINE void prepare(Scores& scores, const ForwardParams& params) {
    find_line(scores, params);
    if constexpr (kProductOrigin != 0) {
      if (kFolded && !__any_sync(ptx::kAllLanes, has(BlockNote::kUnevenKeys | BlockNote::kUnevenValues) | is_coarse()))
        return;
#pragma unroll
      for (float& score : scores) score -= kProductOrigin;
      set_offsets(0);
    }
  }

  // Gives uneven keys their scales and centres, and turns scores that are not folded into q.k. The row's shift moves
  // all its scores alike, so unless they are nonlinear it is only added to the LSE.
  ONCHIP_INLINE void unscale(Scores& scores, const WarpRows& rows, int key) const {
    if (kBits.has_centres() && has(BlockNote::kUnevenKeys)) {
      const KeyBlock& block = rows.params.quantized.key_blocks[quantized_block(rows.tile, rows.params, key)];
      const float scale = block.centre_scales[ptx::lane_here() % 4];
      restore_keys<true, true>(scores, {centres_[0] * scale, centres_[1] * scale}, block.own);
    }
    if constexpr (!kFolded) {
      const float2 shifts = kScore.nonlinear() ? notes().shifts[ptx::lane_here()] : float2{};
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const int r = fragment::half(i);
        const float shift = fmaf(note_.centre_scale * centres_[r], row_scale_[r], r == 0 ? shifts.x : shifts.y);
        scores[i] = fmaf(scores[i], row_scale_[r] * note_.key_scale, shift);
      }
    }
  }

  // Folds each key's own exponent of V into P through its score. Goes between the ScoreMod and the mask.
  ONCHIP_INLINE void lift(Scores& scores, const WarpRows& rows, int key) const {
    if (!has(BlockNote::kUnevenValues)) return;
    for_each_lift<kKeys / 2>(lifts(rows, key), [&](int i, float lift) {
      return scores[i] += lift * ptx::reciprocal(line_.gain[fragment::half(i)]);
    });
  }

  // Turns scores into P, and returns what the tensor cores' sum of that is to be multiplied by.
  ONCHIP_INLINE float weigh(u32 (&p)[kConfig.p_registers()], Scores& scores, Sums& sums, const WarpRows& rows,
                            int key) {
    const Softmax::Block block{note_.exponent, has(BlockNote::kPromotes), has(BlockNote::kUnevenValues)};
    bool promotes = false;
    softmax_.follow(scores, line_, block, [&](const float(&correction)[2], bool fell) {
      float2& exact = notes().exact_sums[ptx::lane_here()];
      exact = {exact.x * correction[0], exact.y * correction[1]};
      promoted().scale_rows(correction);
      fragment::scale_rows(values_of(sums), correction);
      promotes = fell;
    });
    if (has(BlockNote::kSumsExactly)) sum_exactly(scores, rows, key);
    softmax_.round(p, scores, line_);
    if (promotes) promoted().promote(values_of(sums));  // only now are there registers for it
    return has(BlockNote::kUnevenValues) ? 0 : ptx::exp2(-note_.exponent);
  }

  // Each block's sum starts from zero, because each has a scale of its own.
  ONCHIP_INLINE void add_sum_of_p(Sums& sums, float unscale) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float& sum = sums[fragment::index(r, kColumns / 4)];
      softmax_.add(r, sum, unscale);
      sum *= 0;  // for a constant, ptxas would serialise the products
    }
  }

  // Adds back the promoted sums, the row's shift and the centre of V, and writes the results.
  ONCHIP_INLINE void finish(Sums& sums, const ForwardParams& params, TilePlace place) {
    const WarpRows rows{params, shared_.tiles.slot(place), 16 * warp_};
    Output& out = values_of(sums);
    promoted().add_back(out);
    RowSums weights{{softmax_.total(0), softmax_.total(1)}, {softmax_.offset(0), softmax_.offset(1)}};
    if (!kScore.nonlinear() && params.quantized.shifts) {
      const float2 shifts = notes().shifts[ptx::lane_here()];
      for (int r = 0; r < 2; ++r)
        weights.offset[r] += (r == 0 ? shifts.x : shifts.y) * params.score.inner * params.score.gain;
    }
    if (params.quantized.v_centres != nullptr) add_centres(out, weights, rows);
    const Destination to = shared_.destinations[place.stage()];
    float factors[2];
    if (params.lse.present()) {
      const float2 own = notes().exact_sums[ptx::lane_here()];
      RowSums exact = weights;
      for (int r = 0; r < 2; ++r) exact.total[r] = fragment::quad_sum(r == 0 ? own.x : own.y) + 0 * weights.total[r];
      float no_output[4];
      normalise(rows, exact, no_output, factors, to.rows, lse_address(shared_, to));
    }
    normalise(rows, weights, out, factors, {}, lse_address(shared_, to));
    if constexpr (kDescaled) {
      for (float& factor : factors) factor *= descale(rows, params.descales.v);
    }
    store_output(shared_, rows, to, warp_, out, factors);
  }

 private:
  using Softmax = ScaledSoftmax<kFolded && kBits.has_centres()>;
  static constexpr bool kDescaled = kBits.source == EightBits::kDescaled;
  // Of a thread's two rows of Q, those fetched before the last tile is written. Two wide ones would not fit beside it.
  static constexpr int kEarlyHalves = kRoundsQueries && kConfig.depth > 128 ? 1 : 2;

  static ONCHIP_INLINE Output& values_of(Sums& sums) { return reinterpret_cast<Output&>(sums); }

  ONCHIP_INLINE WarpNotes& notes() const { return shared_.warp_notes[warp_]; }
  ONCHIP_INLINE PromotedSums promoted() const { return {shared_.staging[warp_], notes().pending_factors}; }

  // The line that takes the scores to P. Folded scores need no more: their scales and centre are part of it. The
  // products with the centres follow the scores.
  ONCHIP_INLINE void find_line(const float* products, const ForwardParams& params) {
    for (int r = 0; r < 2; ++r) {
      if constexpr (kBits.has_centres()) {
        const float* const own = products + fragment::index(r, kKeys / 4);
        const float two[] = {own[0] - kProductOrigin, own[1] - kProductOrigin};
        centres_[r] = centre_product<kBits.type>(two);
      }
      line_.gain[r] = kFolded ? row_scale_[r] * note_.key_scale : params.score.gain;
    }
    set_offsets(kProductOrigin);
  }

  ONCHIP_INLINE void set_offsets(float origin) {
    for (int r = 0; r < 2; ++r) {
      line_.offset[r] =
          kFolded ? fmaf(note_.centre_scale * centres_[r], row_scale_[r], note_.exponent) : note_.exponent;
      if (kFolded && origin != 0) line_.offset[r] = fmaf(line_.gain[r], -origin, line_.offset[r]);
    }
  }

  // With the origin in the line, its offset is off by a few times its gain, and may overflow where no score does.
  ONCHIP_INLINE bool is_coarse() const { return kProductOrigin != 0 && fmaxf(line_.gain[0], line_.gain[1]) > 0x1p-6F; }

  static ONCHIP_INLINE const u16* lifts(const WarpRows& rows, int key) {
    return rows.params.quantized.value_blocks[quantized_block(rows.tile, rows.params, key)].lifts;
  }

  static ONCHIP_INLINE float descale(const WarpRows& rows, const View& descales) {
    return descales.as<const float>()[descales.offset(rows.tile.sequence.index, 0, rows.tile.kv_head)];
  }

  // The LSE is of P before its rounding. So is the row's sum over uneven values, whose P has no common scale.
  ONCHIP_INLINE void sum_exactly(const Scores& scores, const WarpRows& rows, int key) {
    float sums[2] = {};
    const auto add = [&](int i, float lift) {
      const int r = fragment::half(i);
      return sums[r] += ptx::exp2(fmaf(scores[i], line_.gain[r], line_.offset[r] - note_.exponent) - lift);
    };
    if (has(BlockNote::kUnevenValues)) {
      for_each_lift<kKeys / 2>(lifts(rows, key), [&](int i, float lift) { return add(i, fmaxf(lift, 0)); });
      for (int r = 0; r < 2; ++r) softmax_.add(r, fragment::quad_sum(sums[r]));
    } else {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) add(i, 0);
    }
    float2& exact = notes().exact_sums[ptx::lane_here()];
    exact = {exact.x + sums[0], exact.y + sums[1]};
  }

  static ONCHIP_INLINE void add_centres(Output& out, const RowSums& weights, const WarpRows& rows) {
    const QuantizedInputs& inputs = rows.params.quantized;
    const i64 head = i64{rows.tile.sequence.index} * inputs.kv_heads + rows.tile.kv_head;
    const auto* centres = reinterpret_cast<const float2*>(inputs.v_centres + head * kColumns) + ptx::lane_here() % 4;
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      const float2 centre = centres[i / 4 * 4];
      out[i] = fmaf(centre.x, weights.total[fragment::half(i)], out[i]);
      out[i + 1] = fmaf(centre.y, weights.total[fragment::half(i)], out[i + 1]);
    }
  }

  ForwardShared& shared_;
  const int warp_;
  Softmax softmax_;
  float row_scale_[2];
  BlockNote note_;
  float centres_[2] = {};  // the rows' products with the lane's centre
  ScoreLine line_;
};

}  // namespace onchip
