// The forward kernel's loaders of 8-bit keys and values.
#pragma once

#include "sm90/forward/shared.cuh"

namespace onchip {

// A tile's blocks among those of the quantised operands.
class BlockWalk {
 public:
  ONCHIP_INLINE void begin(const ForwardTile& tile, const ForwardParams& params) {
    tile_ = &tile;
    listed_ = tile.listed;
    next_ = quantized_block(tile, params, tile.first_key);
  }

  ONCHIP_INLINE u32 next(const ForwardParams& params) {
    return kMasked ? quantized_block(*tile_, params, listed_++->id()) : next_++;
  }

 private:
  const ForwardTile* tile_;
  const ListedBlock* listed_;
  u32 next_;
};

ONCHIP_INLINE BlockNote note_of(const ForwardParams& params, u32 block, bool promotes) {
  const QuantizedInputs& inputs = params.quantized;
  const ValueBlock values{inputs.value_blocks[block].exponent, inputs.value_blocks[block].uneven};
  const float gain = kFolded ? params.score.gain : 1;
  BlockNote note{gain, 0, values.exponent,
                 (promotes ? BlockNote::kPromotes : 0) | (params.lse.present() ? BlockNote::kSumsExactly : 0)};
  if (values.uneven) note.flags |= BlockNote::kUnevenValues | BlockNote::kPromotes | BlockNote::kSumsExactly;
  if constexpr (kBits.has_centres()) {
    const float scale = inputs.key_blocks[block].scale, centre_scale = inputs.key_blocks[block].centre_scales[kMeanKey];
    if (scale != 0) note.key_scale = scale * gain, note.centre_scale = centre_scale * gain;
    if (scale == 0) note.flags |= BlockNote::kUnevenKeys;
  }
  return note;
}

template <bool kPacked>
ONCHIP_INLINE void load_eight_bit_keys(auto& shared, const ForwardParams& params) {
  BlockWalk walk;
  ptx::Corner corner;  // in a plain tensor of K
  int until_promotion;
  const auto begin = [&](const ForwardTile& tile) {
    walk.begin(tile, params);
    corner = key_corner(kPacked, params.work.grid.sequences, params.work.visibility, tile.sequence, tile.kv_head,
                        tile.first_key);
    until_promotion = params.promotion_blocks;
  };
  for_each_block<true>(shared, begin, [&](Cursor<kStages> at) {
    const u32 block = walk.next(params);
    const BlockNote note = note_of(params, block, until_promotion == 0);
    until_promotion = (until_promotion == 0 ? params.promotion_blocks : until_promotion) - 1;
    ptx::Barrier& full = shared.k_pipeline.acquire(at);
    shared.notes[at.stage()] = note;
    shared.k[at.stage()].load(params.k, kBits.has_centres() ? ptx::Corner{0, 0, 0, static_cast<int>(block)} : corner,
                              full, ptx::Eviction::kNormal);
    corner.token += kKeys;
  });
}

ONCHIP_INLINE void load_eight_bit_values(auto& shared, const ForwardParams& params) {
  BlockWalk walk;
  for_each_block<false>(
      shared, [&](const ForwardTile& tile) { walk.begin(tile, params); },
      [&](Cursor<kStages> at) {
        const char* const block = params.quantized.values + u64{walk.next(params)} * (kKeys * kColumns);
        shared.v[at.stage()].load(block, shared.v_pipeline.acquire(at));
      });
}

}  // namespace onchip
