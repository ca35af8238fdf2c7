// Estimates the KeyCentres from a sample of the keys. A warp takes 16 channels of one KV head.
#pragma once

#include "portable/backward/row_softmax.cuh"

namespace onchip {

class CentreWriter {
 public:
  ONCHIP_INLINE CentreWriter(const PreprocessParams& params, int warp)
      : params_(params.softmax),
        values_(function_values(params)),
        job_(params.centres),
        line_(job_.warps_in_head.floor(warp)),
        channel_(job_.warps_in_head.remainder(warp) * KeyCentres::kGroupChannels + ptx::lane_here() % 4 * 4) {}

  ONCHIP_INLINE void run() {
    const Sequence sequence = params_.sequences.at(job_.kv_heads.floor(line_));
    const Lengths lengths = sequence.lengths;
    const Range keys = lengths.queries > 0 ? params_.visibility.keys_of_any({0, lengths.queries}, lengths) : Range{};
    // A longer row has a smaller dQ, and needs a better centre for the same relative error.
    const int spacing = min(ceil_div(keys.size(), 64), max(ceil_div(keys.size(), 512), 8));
    const View& k = params_.k;
    const u16* const first_row = k.as<u16>() + k.offset(sequence.kv_origin, 0, kv_head());
    const int lane = ptx::lane_here();
#pragma unroll 1
    for (int first = keys.begin + spacing / 2; first < keys.end; first += 8 * kInFlight * spacing) {
      const auto ballot = [&](int sample) {
        const int key = first + sample * spacing;
        return u64{__ballot_sync(ptx::kAllLanes, key < keys.end && is_seen(sequence, key))};
      };
      const u64 seen = (ballot(lane) | ballot(32 + lane) << 32) >> lane / 4;
      const auto row = [&](int i) {
        return first_row + min(first + (8 * i + lane / 4) * spacing, keys.end - 1) * k.token_stride;
      };
      if (channel_ + 4 <= params_.head_dim) {
        uint2 rows[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) rows[i] = *reinterpret_cast<const uint2*>(row(i) + channel_);
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) add(rows[i], seen >> 8 * i & 1);
      } else if (channel_ < params_.head_dim) {
#pragma unroll 1
        for (int i = 0; i < kInFlight; ++i) add(four_channels(row(i), channel_, params_.head_dim), seen >> 8 * i & 1);
      }
    }
    finish();
  }

 private:
  static constexpr int kInFlight = 8;

  ONCHIP_INLINE int kv_head() const { return job_.kv_heads.remainder(line_); }

  // Padding may hold anything, so a key counts only if the row at its own position, or the nearest, attends to it.
  ONCHIP_INLINE bool is_seen(const Sequence& sequence, int key) const {
    if (!kBiased && kConfig.score.function.code == 0 && params_.mask.words == nullptr) return true;
    const int row = clamped(key - sequence.lengths.position(0), 0, sequence.lengths.queries - 1);
    const int head = kv_head() * params_.group_heads.value();
    if (!CallMask{params_.mask, values_, sequence}.keeps(head, row, key)) return false;
    constexpr float kHidingScore = -1000;
    const View& view = params_.bias;
    float added = kBiased ? Elements<1>::read(view, RowIndex{sequence.index, row, head}.in(view, key)).x[0] : 0;
    if constexpr (kConfig.score.function.scores)
      added = ScoreMod<kConfig.score>({params_.score, values_}, {sequence, head, row, key})(0, added, 0, 0).value;
    return added > kHidingScore;
  }

  ONCHIP_INLINE void add(uint2 row, bool counts) {
    const u32 pairs[] = {counts ? row.x : 0, counts ? row.y : 0};
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = ptx::unpack<kConfig.dtype>(pairs[i / 2]);
      const float x = i % 2 == 0 ? pair.x : pair.y;
      sums_[i] += x;
      squares_[i] = fmaf(x, x, squares_[i]);
      largest = fmaxf(largest, fabsf(x));
    }
    if (counts) smallest_key_ = fminf(smallest_key_, largest), count_ += 1;
  }

  // A centre that is far from the keys which a row weighs would add error. So a channel gets one only if its mean
  // stands out from its spread, which outliers and NaN prevent, and none is much larger than the smallest key.
  ONCHIP_INLINE void finish() {
#pragma unroll 1
    for (int mask = 4; mask < 32; mask *= 2) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums_[i] += __shfl_xor_sync(ptx::kAllLanes, sums_[i], mask);
        squares_[i] += __shfl_xor_sync(ptx::kAllLanes, squares_[i], mask);
      }
      count_ += __shfl_xor_sync(ptx::kAllLanes, count_, mask);
      smallest_key_ = fminf(smallest_key_, __shfl_xor_sync(ptx::kAllLanes, smallest_key_, mask));
    }
    const float share = ptx::reciprocal(count_);
    // About five standard errors, and more in a small sample.
    const float least_ratio = 0.125F + share * (16 + 64 * share);
    Elements<4> centre;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float mean = sums_[i] * share, variance = fmaf(squares_[i], share, -mean * mean);
      if (mean * mean > least_ratio * variance) centre.x[i] = copysignf(fminf(fabsf(mean), 2 * smallest_key_), mean);
    }
    const bool is_used =
        __any_sync(ptx::kAllLanes, centre.x[0] != 0 || centre.x[1] != 0 || centre.x[2] != 0 || centre.x[3] != 0);
    if (ptx::lane_here() >= 4) return;
    const KeyCentres& result = job_.result;
    centre.write({result.of(line_), kConfig.dtype}, channel_);
    reinterpret_cast<char*>(result.flags)[(i64{line_} * result.width + channel_) / KeyCentres::kGroupChannels] =
        is_used;
  }

  const RowSoftmaxParams& params_;
  const function::Values& values_;
  const PreprocessParams::Centres& job_;
  const int line_;  // a KV head of a sequence
  const int channel_;
  float sums_[4] = {};
  float squares_[4] = {};
  float count_ = 0;
  float smallest_key_ = -kMinusInfinity;  // by the largest of this lane's channels
};

}  // namespace onchip
