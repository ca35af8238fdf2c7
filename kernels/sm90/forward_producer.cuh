// The forward kernel's loaders: one thread each for Q, K and V, so that none waits behind another's full ring. Q's
// also loads any bias.
#pragma once

#include "common/scaled_softmax.cuh"
#include "sm90/forward_pages.cuh"

namespace onchip {

ONCHIP_INLINE Destination destination_of(const ForwardTile& tile, const ForwardParams& params, int rows) {
  const auto offset = [&](const View& view, i64 split_stride) {
    return view.offset(tile.sequence.q_origin, tile.first_token, tile.first_head) + tile.split * split_stride;
  };
  return {params.out.as<char>() + offset(params.out, params.out_split_stride) * out_bytes(params),
          params.lse.as<char>() + offset(params.lse, params.lse_split_stride) * 4,
          {greater(-tile.first_token, 0) * params.work.packed_heads, rows}};
}

ONCHIP_INLINE void load_bias(ForwardShared& shared, const ForwardParams& params, const ForwardTile& tile, int block,
                             Cursor<kBiasStages>& at) {
  const int key = kMasked ? tile.listed[block].id() : tile.first_key + block * kKeys;
  const ptx::Corner corner{params.masks.bias_columns.of(key), tile.first_head, tile.first_token,
                           tile.sequence.q_origin};
  if constexpr (kBiasStages == 1) BlockBias::prefetch(params.masks.bias, corner, ptx::Eviction::kNormal);
  shared.bias[at.stage()].load(params.masks.bias, corner, shared.bias_pipeline.acquire(at), ptx::Eviction::kNormal,
                               params.work.tile_tokens() * params.work.packed_heads);
  at.advance();
}

ONCHIP_INLINE void load_queries(ForwardShared& shared, const ForwardParams& params) {
  const int rows = params.work.tile_tokens() * params.work.packed_heads;
  Cursor<kQueryStages> at;
  Cursor<kBiasStages> bias_at;
  for (TilePlace place;; place.advance(), at.advance()) {
    const ForwardTile& tile = shared.tiles.wait(place);
    if (tile.blocks == 0) return;
    const ptx::Corner corner{0, tile.first_head, tile.first_token, tile.sequence.q_origin};
    // Otherwise the only buffer comes free too late to hide a trip to HBM.
    if constexpr (kQueryStages == 1) shared.q[0].prefetch(params.q, corner, ptx::Eviction::kFirst);
    shared.destinations[place.stage()] = destination_of(tile, params, rows);
    if constexpr (kBiased) load_bias(shared, params, tile, 0, bias_at);
    shared.q[at.stage()].load(params.q, corner, shared.q_pipeline.acquire(at), ptx::Eviction::kFirst, rows);
#pragma unroll 1
    for (int block = 1; kBiased && block < tile.blocks; ++block) load_bias(shared, params, tile, block, bias_at);
  }
}

class NoteWriter {
 public:
  ONCHIP_INLINE void begin(const ForwardTile& tile, const ForwardParams& params) {
    block_ = first_quantized_block(tile, params);
    left_in_run_ = params.quantized.run_blocks;
    top_exponent_ = kLeastValueExponent;
  }

  ONCHIP_INLINE BlockNote next(const ForwardParams& params) {
    const u32 slot = block_++ / greater(kConfig.source.scale_keys / kKeys, 1);
    const float key_scale = ptx::load_early(params.quantized.k_scales + slot);
    const float exponent = ptx::load_early(params.quantized.v_exponents + slot);
    // After a block of far larger values, weights would be lost beside that one's reference and sums.
    const bool starts_run = left_in_run_ == 0 || exponent < top_exponent_ - 3;
    top_exponent_ = starts_run ? exponent : fmaxf(top_exponent_, exponent);
    left_in_run_ = (starts_run ? params.quantized.run_blocks : left_in_run_) - 1;
    return {kPlainScores ? key_scale * params.score.gain : key_scale, exponent + BlockScales::kTop,
            starts_run ? -ptx::exp2(-exponent) : ptx::exp2(-exponent)};
  }

 private:
  u32 block_;
  int left_in_run_;
  float top_exponent_;  // of the run's values
};

template <bool kRequests, int kWidth>
ONCHIP_INLINE void load_blocks(ForwardShared& shared, const ForwardParams& params, const TensorMap& map,
                               SharedTile<kKeys, kWidth> (&buffers)[kStages], Pipeline<kStages>& pipeline) {
  if constexpr (kConfig.source.paged) return load_pages<kRequests>(shared, params, map, buffers, pipeline);
  if (!ptx::elect_one()) return;
  ptx::Corner corner;
  const ListedBlock* listed;
  NoteWriter notes;
  for_each_block<kRequests>(
      shared,
      [&](const ForwardTile& tile) {
        corner = {0, tile.kv_head, tile.first_key, tile.sequence.kv_origin};
        listed = tile.listed;
        if constexpr (kFp8) notes.begin(tile, params);
      },
      [&](Cursor<kStages> at) {
        if constexpr (kMasked) corner.token = listed++->id();
        const BlockNote note = kFp8 ? notes.next(params) : BlockNote{};
        ptx::Barrier& full = pipeline.acquire(at);
        if constexpr (kFp8) shared.notes[at.stage()] = note;
        buffers[at.stage()].load(map, corner, full, ptx::Eviction::kNormal);
        corner.token += kKeys;
      });
}

template <bool kRequests>
ONCHIP_INLINE void load_blocks(ForwardShared& shared, const ForwardParams& params, const TensorMap&,
                               TransposedTile<kKeys, kColumns> (&buffers)[kStages], Pipeline<kStages>& pipeline) {
  if (!ptx::elect_one()) return;
  u64 block;
  for_each_block<kRequests>(
      shared, [&](const ForwardTile& tile) { block = first_quantized_block(tile, params); },
      [&](Cursor<kStages> at) {
        buffers[at.stage()].load(params.quantized.values + block++ * (kKeys * kColumns), pipeline.acquire(at));
      });
}

ONCHIP_INLINE void produce(ForwardShared& shared, const ForwardParams& params) {
  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp == 0 && (kMasked || kBiased)) {
    if constexpr (kMasked) ptx::wait_for_previous_kernel();
    return schedule<false>(shared.tiles, ArrangedForwardWork<kMasked>{params.work, params.masks.lists}, params.tickets);
  }
  if (warp == 0) return schedule<false>(shared.tiles, params.work, params.tickets);
  ptx::wait_for_previous_kernel();
  if (warp == 1 && ptx::elect_one()) load_queries(shared, params);
  if constexpr (kConfig.source.gathered) return;
  if (warp == 2) load_blocks<true>(shared, params, params.k, shared.k, shared.k_pipeline);
  if (warp == 3) load_blocks<false>(shared, params, params.v, shared.v, shared.v_pipeline);
}

}  // namespace onchip
