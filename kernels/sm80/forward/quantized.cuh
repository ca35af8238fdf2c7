// The forward kernel's part in INT8: it loads the quantiser's blocks, and turns their products with Q into scores.
// A block of this kernel is one of those, or half of one.
#pragma once

#include "common/key_scales.cuh"
#include "common/query_rounding.cuh"
#include "sm80/forward/shared.cuh"

namespace onchip::sm80 {

// Where a block begins within the quantiser's. That of a tile without keys lies before all of them.
ONCHIP_INLINE int key_in_block(const ForwardTile& tile, int first_key) {
  const u32 keys_before = max(first_key - QuantizedLayout::first_key(tile.sequence.lengths.keys), 0);
  return kKeys < kQuantizedBlockKeys && keys_before % kQuantizedBlockKeys >= kKeys ? kKeys : 0;
}

// Does what KeyLoader does. The whole CTA calls each method.
class QuantizedLoader {
 public:
  static constexpr bool kFindsRows = false;

  ONCHIP_INLINE QuantizedLoader(ForwardShared& shared, const ForwardParams& params, const ForwardTile& tile)
      : shared_(shared), params_(params), tile_(tile) {}

  ONCHIP_INLINE void find(int number) {
    const int key = block_of(params_, tile_, number).id();
    block_ = params_.quantized.block_of(tile_.sequence, params_.work.grid.sequences.packed(), tile_.kv_head, key);
    first_ = key_in_block(tile_, key);
  }

  // Past the last block, this loads that again.
  template <typename To>
  ONCHIP_INLINE void start_keys(To& to, bool = true) const {
    constexpr int kPairs = kConfig.depth();
    const QuantizedInputs& inputs = params_.quantized;
    const u16* const rows = reinterpret_cast<const u16*>(inputs.keys) + u64{block_} * (kQuantizedBlockRows * kPairs);
    to.template load<kThreads, kPairs>([&](int row) {
      return SourceRow{rows + (row + (row < kKeys ? first_ : kQuantizedBlockKeys - kKeys)) * kPairs,
                       row < kKeys + 2 * kCentres};
    });
    constexpr u32 kKeyPieces = sizeof(KeyBlock) / 16, kPieces = kKeyPieces + sizeof(ValueBlock) / 16;
    const u32 piece = min(ptx::thread_here(), kPieces - 1);
    const uint4* const from = piece < kKeyPieces
                                  ? reinterpret_cast<const uint4*>(inputs.key_blocks + block_) + piece
                                  : reinterpret_cast<const uint4*>(inputs.value_blocks + block_) + (piece - kKeyPieces);
    if (ptx::thread_here() < kPieces)
      ptx::copy_up_to_16_bytes(ptx::shared_address(&shared_.notes[0]) + 16 * piece, from, 16);
  }

  template <typename To>
  ONCHIP_INLINE void start_values(To& to) const {
    const u16* const rows = reinterpret_cast<const u16*>(params_.quantized.values);
    to.template load<kThreads, kColumns>(rows + (u64{block_} * kQuantizedBlockKeys + first_) * kColumns, kColumns,
                                         {0, kKeys});
  }

  template <typename To>
  ONCHIP_INLINE void finish_keys(To&) const {}
  template <typename To>
  ONCHIP_INLINE void finish_values(To&) const {}
  ONCHIP_INLINE int* listed(int) const { return nullptr; }
  ONCHIP_INLINE bool has_bad_key() const { return false; }

 private:
  ForwardShared& shared_;
  const ForwardParams& params_;
  const ForwardTile& tile_;
  u32 block_;
  int first_;
};

// A warp's rows.
class QuantizedRows {
 public:
  // rows(m) gives the m-th WarpRows.
  template <typename Rows>
  ONCHIP_INLINE void begin_tile(auto& shared, Rows rows) {
    TileQueries<kDtype, kBits, 2 * kConfig.depth()> queries[kTall];
#pragma unroll
    for (int m = 0; m < kTall; ++m) queries[m].fetch(rows(m));
#pragma unroll
    for (int m = 0; m < kTall; ++m) queries[m].finish(rows(m), shared.q, scales_[m]);
  }

  // A key whose value is not finite gets a score of NaN. The next K may overwrite the notes, so they are read here.
  template <typename Left, typename Right, typename Meanwhile>
  ONCHIP_INLINE void multiply(float (&scores)[kTall][kKeys / 2], const Left& queries, const Right& keys,
                              const BlockNotes& notes, int first, Meanwhile meanwhile) const {
    int products[kTall][kConfig.key_rows() / 2] = {};
    multiply_add<kInt8, kConfig.depth() / kUnit>(products, queries, keys, true, meanwhile);
    const float centre_scale = notes.keys.centre_scales[ptx::lane_here() % 4];
    const bool mixed = ptx::uniform(notes.keys.mixed) != 0, spoilt = ptx::uniform(notes.values.uneven) != 0;
#pragma unroll
    for (int m = 0; m < kTall; ++m) {
      float centres[2];
      for (int r = 0; r < 2; ++r)
        centres[r] = centre_product<kInt8>(products[m] + fragment::index(r, kKeys / 4)) * centre_scale;
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) scores[m][i] = static_cast<float>(products[m][i]);
      const KeyScale* const own = notes.keys.own + place_in_block(first);
      mixed ? restore_keys<true, true>(scores[m], centres, own) : restore_keys<false, false>(scores[m], centres, own);
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const QueryScale& row = scales_[m][fragment::half(i)];
        scores[m][i] = fmaf(scores[m][i], row.scale, kScore.nonlinear() ? row.shift : 0);
      }
      if (spoilt)
        for_each_lift<kKeys / 2>(notes.values.lifts + place_in_block(first),
                                 [&](int i, float lift) { return scores[m][i] += lift; });
    }
  }

  // What is still to be added to q.k. Unless the scores are nonlinear, only the LSE needs it.
  ONCHIP_INLINE float shift(int m, int r) const { return kScore.nonlinear() ? 0 : scales_[m][r].shift; }

 private:
  QueryScale scales_[kTall][2];
};

}  // namespace onchip::sm80
