// Quantises a tile of Q or K in two passes. The first rotates 16 rows at a time, finds their peaks, and leaves them in
// shared memory as float16. The second rounds them, once a block of K knows its scale. A quad of lanes shares a row.
#pragma once

#include "common/fragment.cuh"
#include "ptx/convert.cuh"
#include "ptx/halves.cuh"
#include "ptx/warp_mma.cuh"
#include "sm90/quantize_tile.cuh"

namespace onchip {

inline constexpr int kOctets = kDepth / 8;

ONCHIP_INLINE u32 both_halves(float x) { return ptx::pack<kFloat16>(x, x); }

ONCHIP_INLINE float sum_halves_in_quad(u32 halves) {
  const float2 x = ptx::unpack<kFloat16>(halves);
  return fragment::quad_sum(x.x + x.y);
}

// Sixteen rows, as the tensor cores leave them: x[octet][2 * half + i] is channel 8 * octet + 2 * (lane % 4) + i of row
// 8 * half + lane / 4.
struct RotatedRows {
  float x[kOctets][4] = {};

  // Leaves out the rotation's gain. The tensor cores take runs of 32 channels, exactly, and butterflies join those.
  ONCHIP_INLINE explicit RotatedRows(u32 matrix_row_address) {
    const int lane = ptx::lane_here();
    const auto entry = [&](int row) { return __popc(row & lane / 4) % 2 == 0 ? 1.0F : -1.0F; };
    const u32 hadamard8 = ptx::pack<kDtype>(entry(lane % 4 * 2), entry(lane % 4 * 2 + 1));
    const auto hadamard32 = [&](int from, int to) { return hadamard8 ^ (__popc(from & to & 3) % 2 * 0x80008000U); };
#pragma unroll
    for (int from = 0; from < kOctets; from += 2) {
      u32 a[4];
      ptx::load_matrices(a, matrix_row_address + 16 * from);
      for (int i = 0; i < 4; ++i) a[i] ^= recipe::sign_flips(from + i / 2, lane % 4);
#pragma unroll
      for (int to = from / 4 * 4; to < from / 4 * 4 + 4; ++to) {
        ptx::warp_multiply_add<kDtype>(x[to], a, hadamard32(from, to), hadamard32(from + 1, to));
      }
    }
#pragma unroll
    for (int bit = 4; bit < recipe::rotation_width(kDepth) / 8; bit *= 2) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        if (octet & bit) continue;
        for (int i = 0; i < 4; ++i) {
          const float low = x[octet][i], high = x[octet + bit][i];
          x[octet][i] = low + high;
          x[octet + bit][i] = low - high;
        }
      }
    }
  }

  // Not finite unless the whole row is. One such input spreads over all the channels that are rotated with it.
  ONCHIP_INLINE float magnitude(int half) const {
    float most = 0;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      most = fmaxf(most, fmaxf(fabsf(x[octet][2 * half]), fabsf(x[octet][2 * half + 1])));
    }
    most = fragment::quad_max(most);
#pragma unroll
    for (int octet = 0; octet < kOctets; octet += recipe::rotation_width(kDepth) / 8) most += 0 * x[octet][2 * half];
    return most;
  }
};

// Between the passes a row is divided by 2 to this power. That leaves it at most 7, so its sums of squares fit float16.
ONCHIP_INLINE int held_exponent(recipe::Peak peak) {
  return recipe::exponent_for(peak.magnitude(), recipe::kLeastRowExponent) + 6;
}

// 129 y = 128 y + y, so rounding it to the 11 bits of float16 rounds y to the 4 bits of E4M3, with the same error.
ONCHIP_INLINE int best_phase(const u32 (&row)[kOctets]) {
  int best = 0;
  float least = 0;
#pragma unroll
  for (int phase = 0; phase < recipe::kPhases; ++phase) {
    u32 squares = 0;
#pragma unroll
    for (const u32 x : row) {
      const u32 y = phase == 0 ? x : ptx::multiply_halves(x, both_halves(recipe::phase(phase)));
      const u32 error = ptx::multiply_add_halves(y, both_halves(129), ptx::multiply_halves(y, both_halves(-129)));
      squares = ptx::multiply_add_halves(error, error, squares);
    }
    const float cost = sum_halves_in_quad(squares) * (1 / (recipe::phase(phase) * recipe::phase(phase)));
    if (phase == 0 || cost < least) {
      best = phase;
      least = cost;
    }
  }
  return best;
}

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
    if constexpr (!kQueries) {
      block_peak.bits = rows_.shared.largest_in_block(block_peak.bits);
      write_block_scale(1 / block_peak.gain());
    }
#pragma unroll 2
    for (int row = first; row < rows_.end(); row += 8) round(row + ptx::lane() / 4, block_peak);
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
      const int exponent = held_exponent(recipe::Peak::of(magnitude, 0));
      const float factor = counts ? kGainLeft * recipe::power_of_two(-exponent) : kNaN;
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

  // A lane takes 16 of every 64 channels.
  ONCHIP_INLINE void round(int row, recipe::Peak block_peak) const {
    constexpr int kRuns = ceil_div(kDepth, 64);
    const auto channel_of = [](int run) { return 64 * run + ptx::lane() % 4 * 16; };
    const Note note = rows_.template at<Note>(row, kDepth);
    const float gain = (kQueries ? note.peak : block_peak).gain();
    const float factor = gain * recipe::power_of_two(held_exponent(note.peak));

    struct alignas(16) Run {
      u32 pairs[8];
    } held[kRuns] = {};
    // Four channels, of which the last two take a factor of their own.
    const auto rounded = [&](int run, int word, float last_factor) {
      const u32* x = held[run].pairs + 2 * word;
      return ptx::halves_to_e4m3(ptx::multiply_halves(x[0], both_halves(factor)),
                                 ptx::multiply_halves(x[1], both_halves(last_factor)));
    };
    const auto compensates = [](int pair) { return !kQueries && recipe::compensates(2 * pair); };
    u32 words[kRuns][4];
    u32 drift = 0, squares = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (channel_of(run) < kDepth) held[run] = rows_.template at<Run>(row, channel_of(run));
#pragma unroll
      for (int pair = 0; pair < 8; ++pair) {
        const u32 x = held[run].pairs[pair];
        u32& word = words[run][pair / 2];
        if (pair % 2 == 0) word = rounded(run, pair / 2, factor);
        if (kQueries || compensates(pair)) squares = ptx::multiply_add_halves(x, x, squares);
        if (compensates(pair)) continue;
        const u32 stored = ptx::e4m3_to_halves(word >> pair % 2 * 16);
        drift = ptx::multiply_add_halves(ptx::multiply_add_halves(x, both_halves(-factor), stored), x, drift);
      }
    }
    const float row_drift = sum_halves_in_quad(drift);
    const float row_squares = sum_halves_in_quad(squares) * factor;
    if (row < tile_.missing) return;

    const i64 out_row = (tile_.first_in_batch + row) * tensor_.heads.value() + tile_.head;
    if (kQueries && ptx::lane() % 4 == 0) {
      const float scale = 1 / (gain * (1 + recipe::excess(row_drift, row_squares)));
      static_cast<QueryScale*>(tensor_.scales)[out_row] = {scale, note.shift};
    }
    const float compensating_factor = factor * recipe::compensation(row_drift, row_squares);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      u32* word = words[run];
      for (int i = 0; i < 4; ++i) {
        if (compensates(2 * i + 1)) word[i] = rounded(run, i, compensating_factor);
      }
      u8* to = tensor_.numbers + out_row * kDepth + channel_of(run);
      if (channel_of(run) < kDepth) *reinterpret_cast<uint4*>(to) = {word[0], word[1], word[2], word[3]};
    }
  }

  const QuantizeParams& params_;
  const QuantizeParams::Tensor& tensor_;
  QuantizeTile tile_;
  WarpRows<kDepth> rows_;
};

}  // namespace onchip
