// How a forward consumer turns scores into weights and keeps their sums: all that differs between 16 bits and FP8.
#pragma once

#include "common/long_sums.cuh"
#include "common/online_softmax.cuh"
#include "common/scaled_softmax.cuh"
#include "sm90/forward_epilogue.cuh"

namespace onchip {

using Scores = float[kKeys / 2];
using Output = float[kColumns / 2];

class PlainWeigher {
 public:
  using Sums = RowSums;

  ONCHIP_INLINE void begin_tile(const WarpRows&) {}
  ONCHIP_INLINE void begin_block(const ForwardShared&, int) {}
  ONCHIP_INLINE void unscale(Scores&) const {}
  ONCHIP_INLINE void start(Scores& scores, const ForwardParams& params) { softmax_.start(scores, params.score.gain); }

  ONCHIP_INLINE bool update(Scores& scores, const ForwardParams& params, float (&correction)[2]) {
    return softmax_.update(scores, params.score.gain, correction);
  }

  ONCHIP_INLINE void correct(Output& out, const float (&correction)[2], Staging*) {
    fragment::scale_rows(out, correction);
  }

  ONCHIP_INLINE Sums sums(const ForwardParams& params) const {
    const float gain = kBiased ? 1 : params.score.gain;
    return {{softmax_.total(0), softmax_.total(1)}, {softmax_.offset(0, gain), softmax_.offset(1, gain)}};
  }

  static ONCHIP_INLINE void complete(Output&, Sums&, const WarpRows&, const Staging*) {}

 private:
  OnlineSoftmax softmax_;
};

// Blocks come in runs. At the start of each, the sums so far are set aside and the reference may fall.
class Fp8Weigher {
 public:
  struct Sums : RowSums {
    LongSums aside;
  };

  ONCHIP_INLINE void begin_tile(const WarpRows& rows) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      row_scale_[r] = ptx::load_early(&query_scale(rows, r).scale);
      if constexpr (kConfig.score.softcap) row_shift_[r] = ptx::load_early(&query_scale(rows, r).shift);
    }
    aside_.clear();
  }

  ONCHIP_INLINE void begin_block(const ForwardShared& shared, int stage) { block_ = shared.notes[stage]; }

  // Plain scores leave their scales to the softmax's multiply-add, and any but capped ones their shift to the LSE.
  ONCHIP_INLINE void unscale(Scores& scores) const {
    if constexpr (!kPlainScores) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const int r = fragment::half(i);
        scores[i] = fmaf(scores[i], row_scale_[r] * block_.key_scale, kConfig.score.softcap ? row_shift_[r] : 0);
      }
    }
  }

  ONCHIP_INLINE void start(Scores& scores, const ForwardParams& params) { softmax_.start(scores, scales(params)); }

  ONCHIP_INLINE bool update(Scores& scores, const ForwardParams& params, float (&correction)[2]) {
    return softmax_.update(scores, scales(params), correction);
  }

  ONCHIP_INLINE void correct(Output& out, const float (&correction)[2], Staging* store) {
    fragment::scale_rows(out, correction);
    aside_.scale_rows(correction);
    if (__any_sync(ptx::kAllLanes, block_.unscale < 0)) aside_.set_aside(out, store);
  }

  ONCHIP_INLINE Sums sums(const ForwardParams&) const {
    return {{{softmax_.total(0), softmax_.total(1)}, {softmax_.offset(0), softmax_.offset(1)}}, aside_};
  }

  // Gives back what was set aside, and the centres that the quantiser took out of K and V.
  static ONCHIP_INLINE void complete(Output& out, Sums& sums, const WarpRows& rows, const Staging* store) {
    const ForwardParams& params = rows.params;
    if (!kConfig.score.softcap && (params.lse.present() || params.sinks.present())) {
#pragma unroll
      for (int r = 0; r < 2; ++r) sums.offset[r] += query_scale(rows, r).shift * params.score.inner * params.score.gain;
    }
    sums.aside.take_back(out, store);
    if (params.quantized.layout.sequences == 0) return;
    const i64 head = i64{rows.tile.sequence.index} * params.quantized.layout.kv_heads + rows.tile.kv_head;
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
  // Rows that are never stored borrow a neighbour's.
  static ONCHIP_INLINE const QueryScale& query_scale(const WarpRows& rows, int half) {
    const Row own = rows.own_row(half);
    const Sequence& sequence = rows.tile.sequence;
    const View& scales = rows.params.quantized.q_scales;
    const int token = clamped(own.token, 0, sequence.lengths.queries - 1);
    return scales.as<const QueryScale>()[scales.offset(sequence.q_origin, token, own.head)];
  }

  ONCHIP_INLINE BlockScales scales(const ForwardParams& params) const {
    const auto gain = [&](int r) { return kPlainScores ? row_scale_[r] * block_.key_scale : params.score.gain; };
    return {{gain(0), gain(1)}, block_.lift, block_.unscale};
  }

  ScaledSoftmax<kPlainScores> softmax_;
  LongSums aside_;
  float row_scale_[2], row_shift_[2];
  BlockNote block_;
};

using Weigher = IfFp8<Fp8Weigher, PlainWeigher>;

}  // namespace onchip
