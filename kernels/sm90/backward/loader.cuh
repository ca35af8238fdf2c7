// The backward kernel's loader warp: K and V once a tile; Q, dO, the facts of their rows and any bias once a step.
#pragma once

#include "sm90/backward/shared.cuh"

namespace onchip {

class BackwardLoader {
 public:
  ONCHIP_INLINE BackwardLoader(BackwardShared& shared, const BackwardParams& params)
      : shared_(shared), params_(params) {}

  ONCHIP_INLINE void run() {
    for (TilePlace place;; place.advance()) {
      const BackwardTile& tile = shared_.tiles.wait(place);
      if (tile.stride == 0) return;
      const Sequences& all = params_.work.grid.sequences;
      corner_ = key_corner(all.packed(), all, params_.work.visibility, tile.sequence, tile.kv_head, tile.first_key);
      corner_.column = first_channel();
      // The buffers of K and V come free last, so K and V are prefetched into L2 while the first rows load.
      if (ptx::elect_one()) {
        shared_.k.prefetch(params_.k, corner_, kOnce);
        if constexpr (kForKeys) shared_.v[0].prefetch(params_.v, corner_, kOnce);
      }
      const int steps = tile.blocks * params_.work.tile_heads;
      int left = steps;
      for_each_step(tile, params_, [&](int block, int head, ListedBlock listed) {
        if (left == min(steps, kLookahead) && ptx::elect_one()) shared_.tiles.request_next();
        load_rows(tile, params_.work.first_row(tile.sequence.lengths, block), head, listed);
        if (left-- == steps) load_keys(tile);
      });
      if (steps == 0) {
        load_keys(tile);
        if (ptx::elect_one()) shared_.tiles.request_next();
      }
    }
  }

 private:
  static constexpr ptx::Eviction kOnce = ptx::Eviction::kFirst;
  static constexpr int kLookahead = 2;  // steps left to load when the next tile is requested
  static constexpr int kRowsPerLane = ceil_div(kRows, 32);

  // The copy reports to `done`, which need not be the pipeline's own barrier.
  template <bool kAfterLoads = false, typename Buffer, int kStages>
  static ONCHIP_INLINE void load(Buffer& buffer, const TensorMap& map, ptx::Corner corner, Pipeline<kStages>& pipeline,
                                 Cursor<kStages> at, ptx::Barrier& done,
                                 ptx::Eviction eviction = ptx::Eviction::kNormal) {
    kAfterLoads ? pipeline.acquire_after_loads(at) : pipeline.acquire(at);
    if (ptx::elect_one()) buffer.load(map, corner, done, eviction);
  }

  template <typename Buffer>
  ONCHIP_INLINE void load_keys(const BackwardTile& tile, Buffer& buffer, const TensorMap& map, Pipeline<1>& pipeline) {
    const SpoiltKeys& spoilt = params_.masks.spoilt;
    const u32* screened = spoilt.of<kMaskFunction>(tile.sequence, tile.kv_head);
    const bool dirty = (kMasked || kBiased) && spoilt.any(screened, tile.first_key, kKeys);
    load<kReleasesKeysEarly>(buffer, map, corner_, pipeline, tile_at_, dirty ? shared_.landed : pipeline.full(tile_at_),
                             kOnce);
    if (!dirty) return;
    buffer.template clean<32>(shared_.landed, pipeline.full(tile_at_),
                              [&](int row) { return spoilt.has(screened, tile.first_key + row); });
    __syncwarp();
  }

  ONCHIP_INLINE void load_keys(const BackwardTile& tile) {
    load_keys(tile, shared_.k, params_.k, shared_.k_pipeline);
    if constexpr (kForKeys) load_keys(tile, shared_.v[0], params_.v, shared_.v_pipeline);
    tile_at_.advance();
  }

  ONCHIP_INLINE void load_rows(const BackwardTile& tile, int first_row, int head, ListedBlock listed) {
    const int origin = tile.sequence.q_origin;
    const ptx::Corner bias_corner{params_.masks.bias_columns.of(tile.first_key), head, first_row, origin};
    // Otherwise the only buffer comes free too late to hide a trip to HBM.
    if constexpr (kBiased && kBiasStages == 1) {
      if (ptx::elect_one()) BlockBias::prefetch(params_.masks.bias, bias_corner, ptx::Eviction::kNormal);
    }
    float shift[kRowsPerLane];
    u32 delta[kRowsPerLane];
    const i64 first = params_.delta.offset(origin, 0, head) + first_row;
    float row_max[kRowsPerLane];
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int row = 32 * i + ptx::lane();
      const bool exists = row < kRows && first_row + row >= 0;
      const RowSoftmax own = exists ? params_.softmaxes[first + row] : RowSoftmax::hidden();
      shift[i] = own.shift;
      row_max[i] = own.max;
      delta[i] = exists && kForKeys ? ptx::load_relaxed(params_.delta.as<const u32>() + first + row) : 0;
    }

    const ptx::Corner corner{first_channel(), head, first_row, origin};
    ptx::Barrier& copied = kGradientFirst ? shared_.d_out_pipeline.full(d_out_at_) : shared_.q_pipeline.full(q_at_);
    ptx::Barrier& ready = kGradientFirst ? shared_.q_pipeline.full(q_at_) : shared_.d_out_pipeline.full(d_out_at_);
    const auto load_d_out = [&] {
      load(shared_.d_out[d_out_at_.stage()], params_.d_out, corner, shared_.d_out_pipeline, d_out_at_, copied);
    };
    if constexpr (kGradientFirst) load_d_out();
    load(shared_.q[q_at_.stage()], params_.q, corner, shared_.q_pipeline, q_at_, copied);
    if constexpr (!kGradientFirst) load_d_out();

#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const u32* from = params_.delta.as<const u32>() + first + 32 * i + ptx::lane();
      while (delta[i] == kPendingDelta) delta[i] = ptx::load_relaxed(from);
    }
    bool has_max = false;
    for (const float own : row_max) has_max |= own != 0;
    has_max = __any_sync(ptx::kAllLanes, has_max);
    RowFacts& facts = shared_.facts[q_at_.stage()];
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int row = 32 * i + ptx::lane();
      if (row >= kRows) continue;
      const float own_shift = has_max ? 0 : shift[i];
      const float own_delta = shift[i] != kMinusInfinity ? __uint_as_float(delta[i]) : 0;
      if constexpr (kRowTerms) {
        facts.row_terms[row] = {{RowTerms::split(own_shift * params_.inverse_gain), RowTerms::split(-own_delta)}};
      } else {
        facts.plain[0].shift[row] = own_shift;
        facts.plain[0].delta[row] = own_delta;
      }
    }
    facts.looks_up = has_max;
    if constexpr (kRowTerms) ptx::publish_shared_writes();
    if (has_max) {
      facts.softmaxes = params_.softmaxes + params_.delta.offset(tile.sequence.q_origin, 0, head) + first_row;
      const auto is_spoilt = [&](int row) { return first_row + row >= 0 && facts.softmaxes[row].is_spoilt(); };
      copied.wait(kGradientFirst ? d_out_at_.parity() : q_at_.parity());
      shared_.q[q_at_.stage()].template clear_rows<32>(is_spoilt);
      shared_.d_out[d_out_at_.stage()].template clear_rows<32>(is_spoilt);
    }
    if constexpr (kConfig.score.dropout) {
      const u64 head_key = dropout_head_key(params_.dropout.current_seed(), tile.sequence.index, head);
      for (int row = ptx::lane(); row < kRows; row += 32) facts.dropout[row] = dropout_row(head_key, first_row + row);
    }
    if constexpr (kScore.positional()) {
      if (ptx::lane() == 0) facts.terms = ScoreMod<kScore>::read(ScoreInputs::of(params_), tile.sequence.index, head);
    }
    if (kMasked && ptx::lane() == 0) facts.listed = listed;
    __syncwarp();
    ready.arrive_as_warp();
    q_at_.advance();
    d_out_at_.advance();
    if constexpr (kBiased) {
      load<true>(shared_.bias[bias_at_.stage()], params_.masks.bias, bias_corner, shared_.bias_pipeline, bias_at_,
                 shared_.bias_pipeline.full(bias_at_));
      bias_at_.advance();
    }
  }

  BackwardShared& shared_;
  const BackwardParams& params_;
  ptx::Corner corner_;  // of the tile's keys
  Cursor<1> tile_at_;
  Cursor<kQueryStages> q_at_;
  Cursor<kGradientStages> d_out_at_;
  Cursor<kBiasStages> bias_at_;
};

}  // namespace onchip
