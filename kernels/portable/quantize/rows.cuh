// Quantises a tile of Q or K in two passes. The first rotates 16 rows at a time, finds their peaks, and leaves them in
// shared memory as float16. The second rounds them, once a block of K knows its scale.
#pragma once

#include "portable/quantize/rounding.cuh"
#include "portable/quantize/tile.cuh"

namespace onchip {

template <bool kQueries>
class RowQuantizer {
 public:
  ONCHIP_INLINE RowQuantizer(QuantizeShared& shared, const QuantizeParams& params, int number)
      : params_(params),
        tensor_(kQueries ? params.q : params.k),
        tile_(QuantizeTile::find<kQueries>(params.sequences, tensor_, number)),
        rows_{shared} {}

  ONCHIP_INLINE void run() const {
    if (tile_.empty()) {
      ptx::wait_for_previous_kernel();
      if (!kQueries && tile_.slot == 0 && threadIdx.x == 0) key_block().scale = 1;
      return;
    }
    rows_.start_loading(tensor_, tile_);
    ptx::wait_for_previous_kernel();
    load_centres();
    rows_.finish_loading();
    __syncthreads();  // all warps: the centres are there

    Extremes peaks;
    const int first = max(rows_.first, tile_.missing / 16 * 16);
#pragma unroll 1
    for (int row = first; row < rows_.end(); row += 16) peaks.add(prepare(row));
    __syncwarp();
    if constexpr (!kQueries) peaks = rows_.shared.extremes_in_cta(peaks);
    const bool own_scales =
        kQueries || rows_.shared.mixed || recipe::keys_are_uneven({min(peaks.least, peaks.most)}, {peaks.most});
    const float gain = own_scales ? 0 : recipe::Peak{peaks.most}.gain();
    float2 sums = {};
#pragma unroll 2
    for (int row = first; row < rows_.end(); row += 8) {
      const float2 of_row = round(row + ptx::lane() / 4, gain);
      sums = {sums.x + of_row.x, sums.y + of_row.y};
    }
    if constexpr (!kQueries) {
      sums = rows_.shared.sums_in_cta(sums);
      if (threadIdx.x == 0) key_block().scale = own_scales ? 0 : recipe::fitted_scale(gain, sums.x, sums.y);
    }
  }

 private:
  static constexpr float kCentreUnit = 256;  // keeps sums of products with a centre within float16

  ONCHIP_INLINE KeyBlock& key_block() const { return params_.key_blocks[tile_.block(params_.layout)]; }

  ONCHIP_INLINE KeyScale chosen_by(int row) const { return {rows_.shared.chosen[row]}; }

  // Queries take the centres of the keys at their own positions, which every mask lets them see. Both are cut into
  // blocks from the end, so those keys make one block. Queries that stand before all keys take the first key's.
  ONCHIP_INLINE void load_centres() const {
    i64 block = tile_.block(params_.layout);
    int key = threadIdx.x;
    if constexpr (kQueries) {
      block = params_.group.floor(tile_.head) * params_.layout.slots;
      const Sequence sequence = tile_.sequence < 0 ? Sequence{} : params_.sequences.at(tile_.sequence);
      const int ahead =
          sequence.lengths.position(tile_.first_token) - QuantizedLayout::first_key(sequence.lengths.keys);
      if (sequence.lengths.keys > 0) {
        block +=
            QuantizedLayout::first_slot(sequence, params_.sequences.packed()) + max(ahead, 0) / kQuantizedBlockKeys;
      }
      if (ahead < 0) key = 0;
    }
    QuantizeShared& shared = rows_.shared;
    const KeyBlock& notes = params_.key_blocks[block];
    // All loads go out before the first is used. Each takes four channels of one centre; spare threads repeat the last.
    constexpr int kRounds = ceil_div(kDepth, int{kQuantizedBlockKeys});
    const auto quad_of = [](int round) { return min<int>(round * kQuantizedBlockKeys + threadIdx.x, kDepth - 1); };
    const KeyScale chosen = notes.own[place_in_block(key)];  // K's tile may be rewriting it, but not its lowest bits
    const float own_scale = notes.centre_scales[threadIdx.x % kCentres];
    const int mixed = kQueries ? 0 : notes.mixed;
    uint2 terms[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const u32* rows = reinterpret_cast<const u32*>(params_.centre_rows(block, quad_of(round) / (kDepth / 4)));
      terms[round] = {rows[quad_of(round) % (kDepth / 4)], rows[quad_of(round) % (kDepth / 4) + kDepth / 4]};
    }
    shared.chosen[threadIdx.x] = chosen.bits;
    if (threadIdx.x == 0) shared.mixed = mixed;
    if (threadIdx.x < kCentres) shared.centre_scales[threadIdx.x] = own_scale;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int centre = quad_of(round) / (kDepth / 4), channel = quad_of(round) % (kDepth / 4) * 4;
      const float scale = kQueries ? 1 / kCentreUnit : __shfl_sync(ptx::kAllLanes, own_scale, centre);
      const u32 high = terms[round].x, low = terms[round].y;
      if (round * kQuantizedBlockKeys + threadIdx.x >= kDepth) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float2 a = ptx::unpack<kFloat16>(ptx::e4m3_to_halves(high >> 16 * i));
        const float2 b = ptx::unpack<kFloat16>(ptx::e4m3_to_halves(low >> 16 * i));
        const float2 sum = {(a.x + b.x) * scale, (a.y + b.y) * scale};
        if constexpr (kQueries) {
          shared.centres.pairs[centre][channel / 2 + i] = ptx::pack<kFloat16>(sum.x, sum.y);
        } else {
          reinterpret_cast<float2*>(shared.centres.exact[centre] + channel)[i] = sum;
        }
      }
    }
  }

  // Leaves each row's Peak in its spare bytes, and returns the bits of those that this lane's two rows have.
  ONCHIP_INLINE Extremes prepare(int first_row) const {
    constexpr float kGain = recipe::rotation_gain(kDepth);
    constexpr float kGainLeft = kQueries ? kGain : 1;  // K takes it together with its centre
    const int lane = ptx::lane();
    const u32 address = rows_.address(first_row + lane % 16, lane / 16 * 8);
    RotatedRows rotated(address);
#pragma unroll
    for (int half = 0; half < 2 && !kQueries; ++half) {
      const float* own = rows_.shared.centres.exact[chosen_by(first_row + 8 * half + lane / 4).centre()];
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const float2 centre = reinterpret_cast<const float2*>(own)[4 * octet + lane % 4];
        float* x = rotated.x[octet] + 2 * half;
        x[0] = x[0] * kGain - centre.x;
        x[1] = x[1] * kGain - centre.y;
      }
    }

    Extremes peaks;
    u32 held[2][kOctets];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half + lane / 4;
      const float magnitude = rotated.magnitude(half) * kGainLeft;
      const bool counts = recipe::is_finite(magnitude) && row >= tile_.missing;
      const float factor =
          recipe::quotient(counts ? kGainLeft * kHeldMagnitude : kNaN, recipe::Peak::of(magnitude, 0).magnitude());
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const float* x = rotated.x[octet] + 2 * half;
        held[half][octet] = ptx::pack<kFloat16>(x[0] * factor, x[1] * factor);
      }
      const recipe::Peak peak = recipe::Peak::of(magnitude, best_phase(held[half]));
      if (lane % 4 == 0) rows_.template at<recipe::Peak>(row, kDepth) = counts ? peak : recipe::Peak{};
      if (counts && magnitude > 0) peaks.add({peak.bits, peak.bits});
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; octet += 2) {
      const u32 matrices[4] = {held[0][octet], held[1][octet], held[0][octet + 1], held[1][octet + 1]};
      ptx::store_matrices(address + 16 * octet, matrices);
    }
    return peaks;
  }

  // A lane takes 16 of every 64 channels. A `block_gain` of 0 gives the row a scale of its own. For K, returns the
  // lane's share of the block's drift and squares.
  ONCHIP_INLINE float2 round(int row, float block_gain) const {
    const recipe::Peak peak = rows_.template at<recipe::Peak>(row, kDepth);
    const float top = block_gain == 0 ? peak.top() : block_gain * peak.magnitude();
    RoundedRow rounded{top * (1 / kHeldMagnitude)};
#pragma unroll
    for (int run = 0; run < RoundedRow::kRuns; ++run) {
      if (channel_of(run) < kDepth) rounded.held[run] = rows_.template at<RoundedRow::Run>(row, channel_of(run));
    }
    const float2 sums = kQueries ? rounded.round() : rounded.round_compensated();
    const i64 out_row = kQueries ? (tile_.first_in_batch + row) * tensor_.heads.value() + tile_.head
                                 : tile_.block(params_.layout) * kQuantizedBlockRows + row;
    if (block_gain == 0) {
      const float2 of_row = quad_sums(sums);
      const float scale = recipe::fitted_scale(peak.gain(), of_row.x, of_row.y);
      const float shift = kQueries ? shift_of(rounded, row, peak.gain(), scale) : 0;
      if (ptx::lane() % 4 == 0 && row >= tile_.missing) {
        if (kQueries) params_.q_scales[out_row] = {scale, shift};
        if (!kQueries) key_block().own[place_in_block(row)] = chosen_by(row).with(scale);
      }
    }
    if (row < tile_.missing) return {};
#pragma unroll
    for (int run = 0; run < RoundedRow::kRuns; ++run) {
      const u32* word = rounded.words[run];
      u8* to = tensor_.operand + out_row * kDepth + channel_of(run);
      if (channel_of(run) < kDepth) *reinterpret_cast<uint4*>(to) = {word[0], word[1], word[2], word[3]};
    }
    return recipe::is_finite(sums.x) ? sums : float2{};
  }

  // What a query's rounding takes from its product with its centre.
  ONCHIP_INLINE float shift_of(const RoundedRow& rounded, int row, float gain, float scale) const {
    const int chosen = chosen_by(row).query_centre();
    RoundedRow::Run centre[RoundedRow::kRuns] = {};
#pragma unroll
    for (int run = 0; run < RoundedRow::kRuns; ++run) {
      const u32* pairs = rows_.shared.centres.pairs[chosen] + channel_of(run) / 2;
      if (channel_of(run) < kDepth) centre[run] = *reinterpret_cast<const RoundedRow::Run*>(pairs);
    }
    const float2 products = rounded.project(centre);
    const float lost = fragment::quad_sum(products.y * (recipe::quotient(1, gain) - scale) - products.x * scale);
    return recipe::is_finite(lost) ? lost * kCentreUnit * rows_.shared.centre_scales[chosen] : 0;
  }

  static ONCHIP_INLINE int channel_of(int run) { return 64 * run + ptx::lane() % 4 * 16; }

  const QuantizeParams& params_;
  const QuantizeParams::Tensor& tensor_;
  QuantizeTile tile_;
  WarpRows<kDepth> rows_;
};

}  // namespace onchip
