// Rounds rows of Q to 8 bits. The quantiser and the forward kernels share this, and so give the same bits.
#pragma once

#include "common/forward_work.h"
#include "common/rounding.cuh"
#include "common/tile_shape.h"
#include "ptx/shared.cuh"

namespace onchip {

struct QueryPlace {
  const Sequence& sequence;
  bool packed;
  int kv_head;
  int token;
};

template <int kDtype, int kType, int kDepth>
class RoundedQuery : public RoundedRow<kType, kDepth> {
 public:
  QueryScale scale{};

  // place() gives a QueryPlace. It is called only if the shift counts.
  template <typename Place>
  ONCHIP_INLINE RoundedQuery(const PackedRow<kDepth>& row, const QuantizedInputs& inputs, Place place) {
    const float magnitude = RotatedRow<kDtype, kDepth>(row).hold(held_, recipe::rotation_gain(kDepth));
    const bool is_finite = recipe::is_finite(magnitude);
    const int phase = recipe::queries_try_phases(kType, kDepth) ? held_.best_phase() : 0;
    const recipe::Peak peak = recipe::Peak::of(is_finite ? magnitude : 0, phase);
    const float factor = peak.top(kType) * (1 / held_.kMagnitude);
    this->round(held_, factor);
    const float2 sums = kType == kE4M3 ? quad_sums(this->drift(held_, factor, every)) : float2{};
    scale.scale = recipe::fitted_scale(peak.gain(kType), sums.x, sums.y);
    if (inputs.shifts) scale.shift = shift(inputs, place(), factor, recipe::quotient(1, peak.gain(kType)));
    if (kType == kInt8 && !is_finite) scale.scale = kNaN;
  }

  // Into a swizzled tile in shared memory.
  template <typename Tile>
  ONCHIP_INLINE void write(Tile& tile, int row) const {
    const int lane = ptx::lane_here();
    const u32 first = swizzled(tile.slab(0), row, lane >> 1 & 1) + (lane & 1) * 8;
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      ptx::store_shared_8_bytes((first ^ run % 4 * 32) + run / 4 * Tile::kSlabBytes, this->octets[run]);
  }

 private:
  static constexpr int kRuns = kDepth / 32;
  static constexpr float kCentreUnit = 256;  // keeps sums of products with a centre within float16

  static ONCHIP_INLINE bool every(int) { return true; }

  // What the rounding takes from the row's product with the centre of the key at its position, which windows and
  // causal masks let it see. A row that stands before all keys takes the first key's.
  ONCHIP_INLINE float shift(const QuantizedInputs& inputs, QueryPlace place, float factor, float unfitted_scale) const {
    const Lengths lengths = place.sequence.lengths;
    const int key = max(min(lengths.position(place.token), lengths.keys - 1), 0);
    const u32 block = lengths.keys > 0 ? inputs.block_of(place.sequence, place.packed, place.kv_head, key) : 0;
    const int in_block = (key - QuantizedLayout::first_key(lengths.keys)) % kQuantizedBlockKeys;
    const KeyBlock& notes = inputs.key_blocks[block];
    const int chosen = notes.own[place_in_block(in_block)].query_centre();
    const u8* const rows = inputs.keys + (i64{block} * kQuantizedBlockRows + kQuantizedBlockKeys + 2 * chosen) * kDepth;
    RoundedRow<kType, kDepth> first, rest;
    first.load(rows);
    rest.load(rows + kDepth);
    PackedRow<kDepth> centre;
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) {
      const u32 sum =
          ptx::multiply_add_halves(rest.pair(i / 4, i % 4), both_halves(rest_unit(kType)), first.pair(i / 4, i % 4));
      centre.pairs[i / 4][i % 4] = ptx::multiply_halves(sum, both_halves(1 / kCentreUnit));
    }
    const float2 products = this->project(held_, factor, centre, every);
    const float lost = fragment::quad_sum(products.y * (unfitted_scale - scale.scale) - products.x * scale.scale);
    return recipe::is_finite(lost) && lengths.keys > 0 ? lost * kCentreUnit * notes.centre_scales[chosen] : 0;
  }

  HeldRow<kDepth> held_;
};

// A thread's two rows of a forward tile, from their loads to their scales. `Rows` are ForwardRows.
template <int kDtype, EightBits kBits, int kDepth>
class TileQueries {
 public:
  // Only issues the loads. Rows that do not exist are zeros, with any scale.
  template <typename Rows>
  ONCHIP_INLINE void fetch(const Rows& rows, bool has_tile = true, Range halves = {0, 2}) {
    const QuantizedInputs& inputs = rows.params.quantized;
    const ForwardTile& tile = rows.tile;
#pragma unroll
    for (int r = halves.begin; r < halves.end; ++r) {
      const Row own = rows.own_row_here(r);
      const auto at = [&](const View& view, int token) { return view.offset(tile.sequence.q_origin, token, own.head); };
      if constexpr (kRounds) {
        const bool exists = has_tile && own.token >= 0 && own.token < tile.first_token + rows.params.work.tile_tokens();
        raw_[r].load(inputs.q.template as<const u16>() + at(inputs.q, own.token), inputs.head_dim, exists);
      } else {
        const int token = clamped(own.token, 0, tile.sequence.lengths.queries - 1);
        stored_[r] =
            ptx::load_8_bytes(inputs.q_scales.template as<const QueryScale>() + at(inputs.q_scales, token), has_tile);
      }
    }
  }

  // If the kernel rounds Q, this leaves the row in the tile.
  template <typename Rows, typename Tile>
  ONCHIP_INLINE QueryScale finish(const Rows& rows, int half, Tile& tile) const {
    const QuantizedInputs& inputs = rows.params.quantized;
    if constexpr (kRounds) {
      const RoundedQuery<kDtype, kBits.type, kDepth> rounded(raw_[half], inputs, [&] {
        const bool packed = rows.params.work.grid.sequences.packed();
        return QueryPlace{rows.tile.sequence, packed, rows.tile.kv_head, rows.own_row_here(half).token};
      });
      rounded.write(tile, rows.first + ptx::lane_here() / 4 + 8 * half);
      return rounded.scale;
    } else {
      return {__uint_as_float(stored_[half].x), inputs.shifts ? __uint_as_float(stored_[half].y) : 0};
    }
  }

 private:
  static constexpr bool kRounds = kBits.source == EightBits::kRoundsQueries;

  PackedRow<kDepth> raw_[2];
  uint2 stored_[2];
};

}  // namespace onchip
