// The forward kernel's loaders: one thread each for Q, K and V, so that none waits behind another's full ring. Q's
// also loads any bias.
#pragma once

#include "common/element.cuh"
#include "sm90/forward/eight_bit_loaders.cuh"
#include "sm90/forward/pages.cuh"

namespace onchip {

ONCHIP_INLINE Destination destination_of(const ForwardTile& tile, const ForwardParams& params, int rows) {
  const auto offset = [&](const View& view, i64 split_stride) {
    return view.offset(tile.sequence.q_origin, tile.first_token, tile.first_head) + tile.split * split_stride;
  };
  const i64 out = offset(params.out, params.out_split_stride) + first_channel() * params.out.dim_stride;
  return {params.out.as<char>() + out * out_bytes(params),
          params.lse.as<char>() + offset(params.lse, params.lse_split_stride) * 4,
          {max(-tile.first_token, 0) * params.work.gqa_heads, rows}};
}

// For a sequence whose offsets are out of range: fills its rows with NaN, and leaves the consumers none to write.
ONCHIP_INLINE void spoil_rows(ForwardShared& shared, const ForwardParams& params, Destination& to) {
#pragma unroll 1
  for (; to.rows.size() > 0; ++to.rows.begin) {
    View out = params.out, lse = params.lse;
    out.data = to.out + shared.row_offsets[to.rows.begin].out;
    lse.data = to.lse + shared.row_offsets[to.rows.begin].lse;
    spoil_row(out, lse, {}, kConfig.v_dim);
  }
}

ONCHIP_INLINE void load_bias(ForwardShared& shared, const ForwardParams& params, const ForwardTile& tile, int block,
                             Cursor<kBiasStages>& at) {
  const int key = kMasked ? params.masks.lists.at<kMaskFunction>(tile.listed, block, tile.first_key, kKeys).id()
                          : tile.first_key + block * kKeys;
  const ptx::Corner corner{params.masks.bias_columns.of(key), tile.first_head, tile.first_token,
                           tile.sequence.q_origin};
  if constexpr (kBiasStages == 1) BlockBias::prefetch(params.masks.bias, corner, ptx::Eviction::kNormal);
  shared.bias[at.stage()].load(params.masks.bias, corner, shared.bias_pipeline.acquire_after_loads(at),
                               ptx::Eviction::kNormal, params.work.tile_tokens() * params.work.gqa_heads);
  at.advance();
}

template <bool kPacked>
ONCHIP_INLINE void load_queries(ForwardShared& shared, const ForwardParams& params) {
  const int rows = params.work.tile_tokens() * params.work.gqa_heads;
  Cursor<kQueryStages> at;
  Cursor<kBiasStages> bias_at;
  for (TilePlace place;; place.advance(), at.advance()) {
    const ForwardTile& tile = shared.tiles.wait(place);
    if (tile.blocks == 0) return;
    const ptx::Corner corner{first_channel(), tile.first_head, tile.first_token, tile.sequence.q_origin};
    // Otherwise the only buffer comes free too late to hide a trip to HBM. Consumers that round Q load it themselves.
    if constexpr (kQueryStages == 1 || kRoundsQueries)
      SharedTile<kRows, kRoundsQueries ? kConfig.depth : kDepth>::prefetch(params.q, corner, ptx::Eviction::kFirst);
    if constexpr (kBiased) load_bias(shared, params, tile, 0, bias_at);
    // The copy goes first, because short tiles wait for it. The stage is full only once this thread arrives.
    ptx::Barrier& full = shared.q_pipeline.acquire(at);
    if constexpr (!kRoundsQueries) shared.q[at.stage()].load_rows(params.q, corner, 0, full, ptx::Eviction::kFirst);
    shared.destinations[place.stage()] = destination_of(tile, params, rows);
    const Sequences& all = params.work.grid.sequences;
    if (kPacked && all.count > 0 && !all.is_sound(tile.sequence.index)) {
      spoil_rows(shared, params, shared.destinations[place.stage()]);
    }
    kRoundsQueries ? full.arrive() : full.arrive_expecting(tile_bytes(rows, kDepth));
#pragma unroll 1
    for (int block = 1; kBiased && block < tile.blocks; ++block) load_bias(shared, params, tile, block, bias_at);
  }
}

template <bool kRequests, bool kPacked, int kWidth>
ONCHIP_INLINE void load_blocks(ForwardShared& shared, const ForwardParams& params, const TensorMap& map,
                               SharedTile<kKeys, kWidth> (&buffers)[kStages], Pipeline<kStages>& pipeline) {
  if constexpr (kConfig.source.paged()) return load_pages<kRequests>(shared, params, map, buffers, pipeline);
  if (!ptx::elect_one()) return;
  ptx::Corner corner;  // of key 0
  int key;
  const ForwardTile* current;
  ListReader list;
  const u32* screened;
  const SpoiltKeys& spoilt = params.masks.spoilt;
  const auto begin = [&](const ForwardTile& tile) {
    corner = key_corner(kPacked && (!kMaskFunction || params.work.grid.sequences.packed()), params.work.grid.sequences,
                        params.work.visibility, tile.sequence, tile.kv_head, 0);
    key = tile.first_key;
    current = &tile;
    list.begin(tile, tile.lacks_bits);
    screened = spoilt.of<kPacked>(tile.sequence, tile.kv_head);
  };
  for_each_block<kRequests>(shared, begin, [&](Cursor<kStages> at) {
    bool hides_keys = kBiased;
    if constexpr (kMasked) {
      const ListedBlock block = list.read(params, *current);
      const Range unmasked = current->unmasked;
      key = block.id();
      hides_keys |= block.partial() || key < unmasked.begin || key + kKeys > unmasked.end;
    }
    const bool dirty = hides_keys && spoilt.any(screened, key, kKeys);
    ptx::Barrier& full = pipeline.acquire(at);
    buffers[at.stage()].load(map, {first_channel(), corner.head, corner.token + key, corner.origin},
                             dirty ? shared.landed[kRequests] : full, ptx::Eviction::kNormal);
    if (dirty)
      buffers[at.stage()].template clean<1>(shared.landed[kRequests], full,
                                            [&](int row) { return spoilt.has(screened, key + row); });
    key += kKeys;
  });
}

template <bool kPacked>
ONCHIP_INLINE void load(auto& shared, const ForwardParams& params, int warp) {
  if (warp == 1 && ptx::elect_one()) load_queries<kPacked>(shared, params);
  if constexpr (kConfig.source.gathered()) return;
  if constexpr (kEightBits) {
    if (warp == 2 && ptx::elect_one()) load_eight_bit_keys<kPacked>(shared, params);
    if (warp == 3 && ptx::elect_one()) load_eight_bit_values(shared, params);
  } else {
    if (warp == 2) load_blocks<true, kPacked>(shared, params, params.k, shared.k, shared.k_pipeline);
    if (warp == 3) load_blocks<false, kPacked>(shared, params, params.v, shared.v, shared.v_pipeline);
  }
}

ONCHIP_INLINE void produce(ForwardShared& shared, const ForwardParams& params) {
  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp == 0 && (kMasked || kBiased)) {
    if constexpr (kMasked) ptx::wait_for_previous_kernel();
    return schedule<false>(shared.tiles,
                           ArrangedForwardWork<kMasked, kMaskFunction, kBiased>{params.work, params.masks.lists},
                           params.tickets);
  }
  if (warp == 0) return schedule<false>(shared.tiles, params.work, params.tickets);
  ptx::wait_for_previous_kernel();
  // A packed batch has loaders of its own, because even jumping over its code costs short tiles up to 5%.
  // Under a mask function they serve both kinds, which is quicker to compile.
  const bool packed =
      kMaskFunction || (!kMasked && !kBiased && !kConfig.source.paged() && params.work.grid.sequences.packed());
  packed ? load<true>(shared, params, warp) : load<false>(shared, params, warp);
}

}  // namespace onchip
