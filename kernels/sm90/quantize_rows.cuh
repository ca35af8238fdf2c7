// Quantises a tile of Q or K in two passes. The first rotates 16 rows at a time, finds their peaks, and leaves them in
// shared memory as float16. The second rounds them, once a block of K knows its scale.
#pragma once

#include "sm90/quantize_rounding.cuh"
#include "sm90/quantize_tile.cuh"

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
      if (!kQueries && tile_.slot == 0) write_block_scale(1);
      return;
    }
    rows_.start_loading(tensor_, tile_);
    load_centre();
    rows_.finish_loading();
    __syncthreads();  // all warps: the centre is there

    recipe::Peak block_peak;
    const int first = greater(rows_.first, tile_.missing / 16 * 16);
#pragma unroll 1
    for (int row = first; row < rows_.end(); row += 16) block_peak.bits = greater(block_peak.bits, prepare(row).bits);
    __syncwarp();
    const float gain = kQueries ? 0 : recipe::Peak{rows_.shared.largest_in_block(block_peak.bits)}.gain();
    float2 sums = {};
#pragma unroll 2
    for (int row = first; row < rows_.end(); row += 8) {
      const float2 of_row = round(row + ptx::lane() / 4, gain);
      sums = {sums.x + of_row.x, sums.y + of_row.y};
    }
    if constexpr (!kQueries) {
      sums = rows_.shared.sums_in_block(sums);
      write_block_scale(recipe::fitted_scale(gain, sums.x, sums.y));
    }
  }

 private:
  // What the first pass leaves in a row's spare bytes.
  struct alignas(8) Note {
    recipe::Peak peak;
    float shift;
  };

  ONCHIP_INLINE void write_block_scale(float scale) const {
    if (threadIdx.x == 0) static_cast<float*>(tensor_.scales)[tile_.head * params_.layout.slots + tile_.slot] = scale;
  }

  ONCHIP_INLINE void load_centre() const {
    const int kv_head = kQueries ? params_.group.floor(tile_.head) : tile_.head;
    const float* centre = params_.k.centres + (i64{tile_.sequence} * params_.layout.kv_heads + kv_head) * kDepth;
    const int channel = 4 * threadIdx.x;
    if (channel >= kDepth) return;
    ptx::copy_up_to_16_bytes(ptx::shared_address(rows_.shared.centre + channel), centre + channel,
                             tile_.sequence < 0 ? 0 : 16);
  }

  // Returns the larger peak of this lane's two rows.
  ONCHIP_INLINE recipe::Peak prepare(int first_row) const {
    constexpr float kGain = recipe::rotation_gain(kDepth);
    constexpr float kGainLeft = kQueries ? kGain : 1;  // K takes it together with its centre
    const int lane = ptx::lane();
    const u32 address = rows_.address(first_row + lane % 16, lane / 16 * 8);
    RotatedRows rotated(address);
    float shifts[2] = {};
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const float2 centre = reinterpret_cast<const float2*>(rows_.shared.centre)[4 * octet + lane % 4];
      for (int i = 0; i < 4; ++i) {
        float& x = rotated.x[octet][i];
        const float c = i % 2 == 0 ? centre.x : centre.y;
        if constexpr (kQueries) {
          shifts[i / 2] += x * c;
        } else {
          x = x * kGain - c;
        }
      }
    }

    recipe::Peak larger;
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
      const Note note{recipe::Peak::of(magnitude, best_phase(held[half])),
                      kQueries ? fragment::quad_sum(shifts[half]) * kGain : 0};
      if (lane % 4 == 0) rows_.template at<Note>(row, kDepth) = counts ? note : Note{};
      if (counts) larger.bits = greater(larger.bits, note.peak.bits);
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; octet += 2) {
      const u32 matrices[4] = {held[0][octet], held[1][octet], held[0][octet + 1], held[1][octet + 1]};
      ptx::store_matrices(address + 16 * octet, matrices);
    }
    return larger;
  }

  // A lane takes 16 of every 64 channels. For K, returns its share of the block's drift and squares.
  ONCHIP_INLINE float2 round(int row, float block_gain) const {
    const Note note = rows_.template at<Note>(row, kDepth);
    const float top = kQueries ? note.peak.top() : block_gain * note.peak.magnitude();
    RoundedRow rounded{top * (1 / kHeldMagnitude)};
#pragma unroll
    for (int run = 0; run < RoundedRow::kRuns; ++run) {
      if (channel_of(run) < kDepth) rounded.held[run] = rows_.template at<RoundedRow::Run>(row, channel_of(run));
    }
    const float2 sums = kQueries ? rounded.round() : rounded.round_compensated();
    const float2 of_row = kQueries ? quad_sums(sums) : float2{};
    if (row < tile_.missing) return {};

    const i64 out_row = (tile_.first_in_batch + row) * tensor_.heads.value() + tile_.head;
    if (kQueries && ptx::lane() % 4 == 0) {
      const float scale = recipe::fitted_scale(note.peak.gain(), of_row.x, of_row.y);
      static_cast<QueryScale*>(tensor_.scales)[out_row] = {scale, note.shift};
    }
#pragma unroll
    for (int run = 0; run < RoundedRow::kRuns; ++run) {
      const u32* word = rounded.words[run];
      u8* to = tensor_.numbers + out_row * kDepth + channel_of(run);
      if (channel_of(run) < kDepth) *reinterpret_cast<uint4*>(to) = {word[0], word[1], word[2], word[3]};
    }
    return recipe::is_finite(sums.x) ? sums : float2{};
  }

  static ONCHIP_INLINE int channel_of(int run) { return 64 * run + ptx::lane() % 4 * 16; }

  const QuantizeParams& params_;
  const QuantizeParams::Tensor& tensor_;
  QuantizeTile tile_;
  WarpRows<kDepth> rows_;
};

}  // namespace onchip
