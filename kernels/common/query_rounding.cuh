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

  ONCHIP_INLINE explicit RoundedQuery(const PackedRow<kDepth>& row) {
    const float magnitude = RotatedRow<kDtype, kDepth>(row).hold(held_, recipe::rotation_gain(kDepth));
    const bool is_finite = recipe::is_finite(magnitude);
    const int phase = recipe::queries_try_phases(kType, kDepth) ? held_.best_phase() : 0;
    peak_ = recipe::Peak::of(is_finite ? magnitude : 0, phase);
    this->round(held_, factor());
    const float2 sums = kType == kE4M3 ? quad_sums(this->drift(held_, factor(), every)) : float2{};
    scale.scale = recipe::fitted_scale(peak_.gain(kType), sums.x, sums.y);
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

  // What the rounding takes from the row's product with the centre of the key at its position, which windows and
  // causal masks let it see. A row that stands before all keys takes the first key's.
  ONCHIP_INLINE void find_shift(const QuantizedInputs& inputs, QueryPlace place) {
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
    const float2 products = this->project(held_, factor(), centre, every);
    const float unfitted_scale = recipe::quotient(1, peak_.gain(kType));
    const float lost = fragment::quad_sum(products.y * (unfitted_scale - scale.scale) - products.x * scale.scale);
    scale.shift = recipe::is_finite(lost) && lengths.keys > 0 ? lost * kCentreUnit * notes.centre_scales[chosen] : 0;
  }

 private:
  static constexpr int kRuns = kDepth / 32;
  static constexpr float kCentreUnit = 256;  // keeps sums of products with a centre within float16

  static ONCHIP_INLINE bool every(int) { return true; }
  ONCHIP_INLINE float factor() const { return peak_.top(kType) * (1 / held_.kMagnitude); }

  HeldRow<kDepth> held_;
  recipe::Peak peak_;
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

  // If the kernel rounds Q, this leaves the rows in the tile. No branch lies between them, so their latencies overlap.
  template <typename Rows, typename Tile>
  ONCHIP_INLINE void finish(const Rows& rows, Tile& tile, QueryScale (&scales)[2]) const {
    const QuantizedInputs& inputs = rows.params.quantized;
    if constexpr (kRounds) {
      using Rounded = RoundedQuery<kDtype, kBits.type, kDepth>;
      Rounded rounded[] = {Rounded(raw_[0]), Rounded(raw_[1])};
#pragma unroll
      for (int r = 0; r < 2; ++r) rounded[r].write(tile, rows.first + ptx::lane_here() / 4 + 8 * r);
      if (inputs.shifts) {
        const bool packed = rows.params.work.grid.sequences.packed();
#pragma unroll
        for (int r = 0; r < 2; ++r)
          rounded[r].find_shift(inputs, {rows.tile.sequence, packed, rows.tile.kv_head, rows.own_row_here(r).token});
      }
      for (int r = 0; r < 2; ++r) scales[r] = rounded[r].scale;
    } else {
      for (int r = 0; r < 2; ++r)
        scales[r] = {__uint_as_float(stored_[r].x), inputs.shifts ? __uint_as_float(stored_[r].y) : 0};
    }
  }

 private:
  static constexpr bool kRounds = kBits.source == EightBits::kRoundsQueries;

  PackedRow<kDepth> raw_[2];
  uint2 stored_[2];
};

}  // namespace onchip
