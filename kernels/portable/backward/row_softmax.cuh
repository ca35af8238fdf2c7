// Turns each row's LSE into its RowSoftmax. A warp takes 32 tokens of one head.
#pragma once

#include "common/element.cuh"
#include "common/fragment.cuh"
#include "common/mask_test.cuh"
#include "common/row_scan.cuh"
#include "common/score_mod.cuh"
#include "portable/backward/params.h"
#include "ptx/global.cuh"
#include "ptx/warp_mma.cuh"

namespace onchip {

inline constexpr PreprocessConfig kConfig = ONCHIP_CONFIG;
inline constexpr bool kBiased = kConfig.score.bias != 0;

using CallMask = MaskTest<kConfig.score.function.masks>;

// Runs the softmax of up to 16 rows of one sequence again. Its scores must equal the backward kernel's bit for bit, so
// it sums the same groups of 16 channels on the tensor cores, and applies the same ScoreMod. Rows with lists of
// their own keys go one by one.
class Recount {
 public:
  ONCHIP_INLINE Recount(const PreprocessParams& params, const Sequence& sequence, int head, int first_row)
      : params_(params.softmax),
        inputs_{params_.score, function_values(params)},
        sequence_(sequence),
        head_(head),
        first_row_(first_row) {}

  // Lane i gets the max of row i, and its sum of exponentials relative to that.
  ONCHIP_INLINE float2 run() {
    Range keys = params_.visibility.keys_of_any({first_row_, row(15) + 1}, sequence_.lengths);
    if constexpr (kConfig.indexed) keys = {0, params_.lists.top_k};
#pragma unroll 1
    for (int key = keys.begin; key < keys.end; key += 8) add_keys(key);
    float2 result;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float top = fragment::quad_max(top_[r]);
      const float sum = fragment::quad_sum(sum_[r] == 0 ? 0 : sum_[r] * weight(top_[r], top));
      const int source = ptx::lane() % 8 * 4;
      const float2 both = {__shfl_sync(ptx::kAllLanes, top, source), __shfl_sync(ptx::kAllLanes, sum, source)};
      if (r == 0 || ptx::lane() >= 8) result = both;
    }
    return result;
  }

 private:
  using Mod = ScoreMod<kConfig.score>;

  ONCHIP_INLINE int row(int in_warp) const {
    return kConfig.indexed ? first_row_ : min(first_row_ + in_warp, sequence_.lengths.queries - 1);
  }

  ONCHIP_INLINE int key_at(int place) const {
    return kConfig.indexed ? params_.lists.at(sequence_, first_row_, params_.group_heads.floor(head_), place) : place;
  }

  ONCHIP_INLINE float weight(float score, float top) const { return ptx::exp2((score - top) * params_.score.gain); }

  // The order of the channels within a group does not matter, so a lane reads four neighbours.
  ONCHIP_INLINE uint2 read_four(const u16* row, int first) const {
    return four_channels(row, first + ptx::lane() % 4 * 4, params_.head_dim);
  }

  ONCHIP_INLINE void add_keys(int first_key) {
    const View &q = params_.q, &k = params_.k;
    const int lane = ptx::lane_here();
    const auto query = [&](int r) { return q.as<u16>() + q.offset(sequence_.q_origin, row(lane / 4 + 8 * r), head_); };
    int own_key = min(key_at(first_key + lane / 4), sequence_.lengths.keys - 1);
    if constexpr (kConfig.indexed) own_key = max(own_key, 0);
    const u16* key = k.as<u16>() + k.offset(sequence_.kv_origin, own_key, params_.group_heads.floor(head_));
    const u16 *upper = query(0), *lower = query(1);
    const auto multiply = [&](float(&sums)[4], Range channels) {
#pragma unroll 1
      for (int first = channels.begin; first < channels.end; first += 16) {
        const uint2 a = read_four(upper, first), b = read_four(lower, first), c = read_four(key, first);
        const u32 left[4] = {a.x, b.x, a.y, b.y};
        ptx::warp_multiply_add<kConfig.dtype>(sums, left, c.x, c.y);
      }
    };
    float products[4] = {};
    multiply(products, {0, params_.head_dim / kConfig.halves});
    if constexpr (kConfig.halves > 1) {
      float second[4] = {};
      multiply(second, {params_.head_dim / 2, params_.head_dim});
      for (int i = 0; i < 4; ++i) products[i] += second[i];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int r = fragment::half(i);
      const float score = score_of(products[i], row(lane / 4 + 8 * r), key_at(first_key + lane % 4 * 2 + i % 2));
      if (score == kMinusInfinity) continue;
      const float top = fmaxf(top_[r], score);
      sum_[r] = fmaf(sum_[r], weight(top_[r], top), weight(score, top));
      top_[r] = top;
    }
  }

  ONCHIP_INLINE float score_of(float product, int row, int key) const {
    const ScoreSite site{sequence_, head_, row, key};
    const bool is_visible = params_.visibility.keys_of(row, sequence_.lengths).contains(key);
    if (!is_visible || !CallMask{params_.mask, inputs_.values, sequence_}.keeps(head_, row, key)) return kMinusInfinity;
    const i64 at = RowIndex{sequence_.index, row, head_}.in(params_.bias, key);
    const float bias = kBiased ? Elements<1>::read(params_.bias, at).x[0] : 0;
    const float score = Mod(inputs_, site, terms_)(product, bias, 0, 0).value;
    return bias == kMinusInfinity ? bias : score;
  }

  const RowSoftmaxParams& params_;
  const ScoreInputs inputs_;
  const Sequence sequence_;
  const int head_, first_row_;
  const HeadTerms terms_ = Mod::read(inputs_, sequence_.index, head_);
  float top_[2] = {kMinusInfinity, kMinusInfinity};
  float sum_[2] = {};
};

// The LSE may also cover a sink, or keys that this call lacks. P over these keys must then add up to less than 1.
ONCHIP_INLINE RowSoftmax recounted(float lse, float top, float sum, const RowSoftmaxParams& params) {
  if (sum == 0) return RowSoftmax::hidden();
  const float gain = params.score.gain;
  const float gap = fmaf(top, kConfig.score.natural() ? 1 : gain * kLn2, -lse) + ptx::log2(sum) * kLn2;
  return {top, (gap < -fabsf(lse) * params.lse_error ? gap * kLog2e : 0) - ptx::log2(sum)};
}

class RowSoftmaxWriter {
 public:
  ONCHIP_INLINE RowSoftmaxWriter(const PreprocessParams& params, int warp)
      : all_(params),
        params_(params.softmax),
        line_(params_.warps_in_head.floor(warp)),
        first_token_(32 * params_.warps_in_head.remainder(warp)) {}

  ONCHIP_INLINE void prefetch() const {
    if (exists()) ptx::prefetch_line(params_.lse.as<const float>() + own_row().in(params_.lse));
  }

  ONCHIP_INLINE void run() const {
    const bool huge = exists() && write_from_lse();
#pragma unroll 1
    for (u32 pending = __ballot_sync(ptx::kAllLanes, huge); pending != 0;) pending &= ~recount(pending);
  }

 private:
  ONCHIP_INLINE bool exists() const { return own_row().token < params_.sequences.tokens.queries; }
  ONCHIP_INLINE RowIndex own_row() const {
    return {params_.heads.floor(line_), first_token_ + ptx::lane_here(), params_.heads.remainder(line_)};
  }
  ONCHIP_INLINE float read(const View& view) const { return view.as<const float>()[own_row().in(view)]; }
  ONCHIP_INLINE RowSoftmax& result() const {
    return params_.result[i64{line_} * params_.sequences.tokens.queries + own_row().token];
  }

  // Returns whether the row must be recounted instead.
  ONCHIP_INLINE bool write_from_lse() const {
    const RowIndex at = own_row();
    const float lse = read(params_.lse);
    const View &sinks = params_.sinks, &q = params_.q, &d_out = params_.d_out;
    const bool keyless = lse == kMinusInfinity ||
                         (sinks.present() && is_all_sink(lse, sinks.as<const float>()[at.head * sinks.head_stride]));
    if (keyless &&
        !(row_is_finite(q, at.in(q), params_.head_dim) && row_is_finite(d_out, at.in(d_out), params_.v_dim))) {
      result() = RowSoftmax::spoilt();
      return false;
    }
    const bool huge = fabsf(lse) >= RowSoftmax::kHugeLse && lse - lse == 0;
    result() = huge || lse == kMinusInfinity ? RowSoftmax::hidden() : RowSoftmax{0, -lse * kLog2e};
    // Padding under an additive mask seldom has a gradient, and then needs no P.
    return huge &&
           !(row_is_zero(d_out, at.in(d_out), params_.v_dim) && (!params_.d_lse.present() || read(params_.d_lse) == 0));
  }

  // Takes the first pending lane and the next of its sequence, and returns which those are.
  ONCHIP_INLINE u32 recount(u32 pending) const {
    const Sequences& all = params_.sequences;
    const int first = __ffs(pending) - 1;
    const int index = all.packed() ? all.holder_of(first_token_ + first) : params_.heads.floor(line_);
    if (index < 0) return 1U << first;
    const Sequence found = all.at(index);
    using ptx::uniform;
    const Sequence sequence{uniform(index),
                            uniform(found.q_origin),
                            uniform(found.kv_origin),
                            {uniform(found.lengths.queries), uniform(found.lengths.keys)}};
    const int first_row = first_token_ + first - (all.packed() ? sequence.q_origin : 0);
    if (!Range{0, sequence.lengths.queries}.contains(first_row)) return 1U << first;  // offsets that fall
    float2 counted = Recount(all_, sequence, params_.heads.remainder(line_), first_row).run();
    const int lane = ptx::lane_here();
    counted = {__shfl_sync(ptx::kAllLanes, counted.x, lane - first),
               __shfl_sync(ptx::kAllLanes, counted.y, lane - first)};
    const u32 taken =
        pending & ptx::bit_run(first, min(sequence.lengths.queries - first_row, kConfig.indexed ? 1 : 16));
    if (taken >> lane & 1) result() = recounted(read(params_.lse), counted.x, counted.y, params_);
    return taken;
  }

  const PreprocessParams& all_;
  const RowSoftmaxParams& params_;
  const int line_;  // a head of a batch entry
  const int first_token_;
};

}  // namespace onchip
