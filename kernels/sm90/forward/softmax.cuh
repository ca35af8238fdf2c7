// A forward consumer's softmax. All that differs between 16 bits and FP8 is here.
#pragma once

#include "common/online_softmax.cuh"
#include "common/scaled_softmax.cuh"
#include "sm90/forward/epilogue.cuh"
#include "sm90/forward/promotion.cuh"

namespace onchip {

using Scores = float[kKeys / 2];
using Products = float[kConfig.key_rows() / 2];  // the scores, and in FP8 the products with the centres
using Output = float[kColumns / 2];

class PlainSoftmax {
 public:
  static ONCHIP_INLINE void prepare(ForwardShared&, int) {}
  ONCHIP_INLINE void begin_tile(const WarpRows&) {}
  ONCHIP_INLINE void begin_block(ForwardShared&, int) {}
  ONCHIP_INLINE bool is_even() const { return true; }
  template <bool kEven>
  ONCHIP_INLINE void unscale(Products&, const WarpRows&, int) {}
  ONCHIP_INLINE void lift(Scores&, const WarpRows&, int) {}
  ONCHIP_INLINE void skip_unseen(const bool (&)[2]) {}
  ONCHIP_INLINE void start(Scores& scores, const WarpRows& rows, int) {
    softmax_.start(scores, rows.params.score.gain);
  }

  template <bool kEven>
  ONCHIP_INLINE bool update(Scores& scores, const WarpRows& rows, int, float (&correction)[2]) {
    return softmax_.update(scores, rows.params.score.gain, correction);
  }

  ONCHIP_INLINE void correct(Output& out, const float (&correction)[2], ForwardShared&, int) {
    fragment::scale_rows(out, correction);
  }

  ONCHIP_INLINE RowSums sums(const ForwardParams& params) const {
    const float gain = kScore.natural() ? 1 : params.score.gain;
    return {{softmax_.total(0), softmax_.total(1)}, {softmax_.offset(0, gain), softmax_.offset(1, gain)}};
  }

  static ONCHIP_INLINE void complete(Output&, RowSums&, const WarpRows&, ForwardShared&, int) {}

 private:
  OnlineSoftmax softmax_;
};

// At regular intervals the accumulators are promoted, and only then may the running max fall.
class Fp8Softmax {
 public:
  static ONCHIP_INLINE void prepare(ForwardShared& shared, int warp) { promoted(shared, warp).clear(); }

  ONCHIP_INLINE void begin_tile(const WarpRows& rows) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      row_scale_[r] = ptx::load_early(&query_scale(rows, r).scale);
      if constexpr (kScore.nonlinear()) row_shift_[r] = ptx::load_early(&query_scale(rows, r).shift);
    }
  }

  ONCHIP_INLINE void begin_block(ForwardShared& shared, int stage) { block_ = shared.notes[stage]; }

  // Whether the block's keys share one scale and centre, and its values one exponent.
  ONCHIP_INLINE bool is_even() const { return !__any_sync(ptx::kAllLanes, block_.key_scale < 0); }

  // Turns E4M3 products into q.k. Folded scores skip the work: their scales and centre go into the softmax's
  // multiply-add. The row's shift moves all its scores alike, so unless they are nonlinear it is only added to the LSE.
  template <bool kEven>
  ONCHIP_INLINE void unscale(Products& products, const WarpRows& rows, int key) {
    Scores& scores = reinterpret_cast<Scores&>(products);
    float centres[2];
#pragma unroll
    for (int r = 0; r < 2; ++r)
      centres[r] = products[fragment::index(r, kKeys / 4)] + products[fragment::index(r, kKeys / 4 + 1)];
    ptx::forget<kCentres>(products + kKeys / 2);  // or ptxas serialises the next product
    if (!kEven && !is_even()) {
      if (block_.centre_scale == 0)
        restore_keys(scores, centres, rows.params.quantized.key_blocks[block_of(rows, key)]);
      if constexpr (kFolded) add_lifts(scores, rows, key);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float centre = block_.centre_scale * centres[r];
      base_[r] = kFolded ? fmaf(centre, row_scale_[r], block_.lift) : block_.lift;
      if constexpr (!kFolded) {
        const float shift = fmaf(centre, row_scale_[r], kScore.nonlinear() ? row_shift_[r] : 0);
#pragma unroll
        for (int n = 0; n < kKeys / 4; ++n) {
          float& score = scores[fragment::index(r, n)];
          score = fmaf(score, row_scale_[r] * fabsf(block_.key_scale), shift);
        }
      }
    }
  }

  // Goes between the ScoreMod and the mask.
  ONCHIP_INLINE void lift(Scores& scores, const WarpRows& rows, int key) {
    if constexpr (!kFolded) add_lifts(scores, rows, key);
  }

  // A block must leave no trace in rows that see none of it, whatever it holds.
  ONCHIP_INLINE void skip_unseen(const bool (&sees)[2]) {
    for (int r = 0; r < 2; ++r) base_[r] = sees[r] ? base_[r] : block_.lift;
    if (!__any_sync(ptx::kAllLanes, sees[0] | sees[1])) block_.unscale = 1;
  }

  ONCHIP_INLINE void start(Scores& scores, const WarpRows& rows, int key) {
    softmax_.start(scores, scales(rows.params), [&](auto add) { for_each_lift(rows, key, add); });
  }

  template <bool kEven>
  ONCHIP_INLINE bool update(Scores& scores, const WarpRows& rows, int key, float (&correction)[2]) {
    return softmax_.update(scores, scales(rows.params), correction, [&](auto add) {
      if constexpr (!kEven) for_each_lift(rows, key, add);
    });
  }

  ONCHIP_INLINE void correct(Output& out, const float (&correction)[2], ForwardShared& shared, int warp) {
    fragment::scale_rows(out, correction);
    promoted(shared, warp).scale_rows(correction);
    if (__any_sync(ptx::kAllLanes, block_.unscale < 0)) promoted(shared, warp).promote(out);
  }

  ONCHIP_INLINE RowSums sums(const ForwardParams&) const {
    return {{softmax_.total(0), softmax_.total(1)}, {softmax_.offset(0), softmax_.offset(1)}};
  }

  // Adds back the promoted sums, the row's shift, and the centre that the quantiser subtracted from V.
  static ONCHIP_INLINE void complete(Output& out, RowSums& sums, const WarpRows& rows, ForwardShared& shared,
                                     int warp) {
    const ForwardParams& params = rows.params;
    if (!kScore.nonlinear() && (params.lse.present() || params.sinks.present())) {
#pragma unroll
      for (int r = 0; r < 2; ++r) sums.offset[r] += query_scale(rows, r).shift * params.score.inner * params.score.gain;
    }
    promoted(shared, warp).add_back(out);
    if (params.quantized.v_centres == nullptr) return;
    const i64 head = i64{rows.tile.sequence.index} * params.quantized.kv_heads + rows.tile.kv_head;
    const auto* centres = reinterpret_cast<const float2*>(params.quantized.v_centres + head * kColumns);
    centres += ptx::lane_here() % 4;
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      const float2 centre = centres[i / 4 * 4];
      out[i] = fmaf(centre.x, sums.total[fragment::half(i)], out[i]);
      out[i + 1] = fmaf(centre.y, sums.total[fragment::half(i)], out[i + 1]);
    }
  }

 private:
  static ONCHIP_INLINE PromotedSums promoted(ForwardShared& shared, int warp) {
    return {shared.staging[warp], shared.pending[warp].factors};
  }

  // Rows that are never stored borrow a neighbour's.
  static ONCHIP_INLINE const QueryScale& query_scale(const WarpRows& rows, int half) {
    const Row own = rows.own_row(half);
    const Sequence& sequence = rows.tile.sequence;
    const View& scales = rows.params.quantized.q_scales;
    const int token = clamped(own.token, 0, sequence.lengths.queries - 1);
    return scales.as<const QueryScale>()[scales.offset(sequence.q_origin, token, own.head)];
  }

  static ONCHIP_INLINE u32 block_of(const WarpRows& rows, int key) {
    return quantized_block(rows.tile, rows.params, key);
  }

  // Gives each key of an uneven block its own scale and centre.
  static ONCHIP_INLINE void restore_keys(Scores& scores, const float (&centres)[2], const KeyBlock& block) {
    const int lane = ptx::lane_here() % 4;
    const float own[2] = {centres[0] * block.centre_scales[lane], centres[1] * block.centre_scales[lane]};
    const uint2* pairs = reinterpret_cast<const uint2*>(block.own + lane * (kKeys / 4));
    uint2 next = pairs[0];
#pragma unroll
    for (int first = 0; first < kKeys / 2; first += 4) {
      const KeyScale keys[] = {{next.x}, {next.y}};
      if (first + 4 < kKeys / 2) next = pairs[first / 4 + 1 + (first > 0 ? ptx::zero_after(scores + first - 4) : 0)];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float centre = __shfl_sync(ptx::kAllLanes, own[fragment::half(i)], keys[i % 2].bits, 4);
        scores[first + i] = fmaf(scores[first + i], keys[i % 2].scale(), centre);
      }
    }
  }

  // If the block's values are uneven, calls visit(i, lift) for each register of the scores. The next loads wait for
  // what that returns, or ptxas would hoist them all and spill.
  template <typename Visit>
  ONCHIP_INLINE void for_each_lift(const WarpRows& rows, int key, Visit visit) const {
    if (!__any_sync(ptx::kAllLanes, block_.unscale == BlockNote::kUnevenValues)) return;
    const u16* lifts =
        rows.params.quantized.value_blocks[block_of(rows, key)].lifts + ptx::lane_here() % 4 * (kKeys / 4);
    float results[4] = {};
#pragma unroll
    for (int first = 0; first < kKeys / 2; first += 4) {
      const float2 pair =
          ptx::unpack<kBFloat16>(reinterpret_cast<const u32*>(lifts)[first / 4 + ptx::zero_after(results)]);
#pragma unroll
      for (int i = 0; i < 4; ++i) results[i] = visit(first + i, i % 2 == 0 ? pair.x : pair.y);
    }
  }

  // Each key's own exponent of V is folded into P through its score.
  ONCHIP_INLINE void add_lifts(Scores& scores, const WarpRows& rows, int key) const {
    for_each_lift(rows, key, [&](int i, float lift) {
      return scores[i] += lift * ptx::reciprocal(gain(rows.params, fragment::half(i)));
    });
  }

  ONCHIP_INLINE float gain(const ForwardParams& params, int r) const {
    return kFolded ? row_scale_[r] * fabsf(block_.key_scale) : params.score.gain;
  }

  ONCHIP_INLINE BlockScales scales(const ForwardParams& params) const {
    return {{gain(params, 0), gain(params, 1)}, {base_[0], base_[1]}, block_.lift, block_.unscale};
  }

  ScaledSoftmax<kFolded> softmax_;
  float row_scale_[2], row_shift_[2], base_[2];
  BlockNote block_;
};

using ForwardSoftmax = IfFp8<Fp8Softmax, PlainSoftmax>;

}  // namespace onchip
