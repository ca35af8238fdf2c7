// Writes a finished backward tile's dK and dV, and gives its K and V back to the loader.
#pragma once

#include "sm90/backward/shared.cuh"

namespace onchip {

// One consumer warp's 16 keys.
struct KeyEpilogue {
  static constexpr bool kStagesInScores = !kConfig.tiling.own_staging && kLockstep && kRows >= 64;
  static constexpr bool kStagesInValues = !kConfig.tiling.own_staging && !kStagesInScores;

  BackwardShared& shared;
  const BackwardParams& params;
  const BackwardTile& tile;
  int warp;
  int idle_d_scores;

  ONCHIP_INLINE void run(const float (&d_k)[kDepth / 2], const float (&d_v)[kColumns / 2], Cursor<1> at) const {
    if constexpr (!kReleasesKeysEarly) shared.k_pipeline.release(at);
    if constexpr (kForKeys && !kStagesInValues) shared.v_pipeline.release(at);
    if constexpr (kForValues) {
      store<kConfig.v_dim>(d_v, kConfig.score.dropout ? params.dropout.kept_scale : 1.F, params.d_v,
                           params.d_v_split_stride);
    }
    if constexpr (kForKeys) store<kConfig.head_dim>(d_k, params.scale, params.d_k, params.d_k_split_stride);
    // The warps of a group all arrive and wait, since the next dS crosses all their parts of the buffer.
    if constexpr (kStagesInScores) ptx::named_sync<kWarpgroupThreads>(3 + warp / 4);
    if constexpr (kStagesInValues) {
      ptx::publish_shared_writes();
      __syncwarp();
      shared.v_pipeline.release(at);
    }
  }

 private:
  template <int kDim, int kCount>
  ONCHIP_INLINE void store(const float (&sum)[kCount], float factor, const View& to, i64 split_stride) const {
    if (!to.present()) return;
    const int bytes = to.dtype == kFloat32 ? 4 : 2;
    const int first_key = tile.first_key + 16 * warp;
    const i64 in_split = to.offset(tile.sequence.kv_origin, first_key, tile.kv_head) + first_channel() * to.dim_stride;
    char* const first = to.as<char>() + (in_split + tile.split * split_stride) * bytes;
    store_rows<kDtype, kDim, kConfig.aligned_out>(
        sum, {factor, factor}, to, params.accumulate, staging(), [&](int row) {
          return RowPlace{first + row * (to.token_stride * bytes), first_key + row >= 0};
        });
  }

  // A part of the group's own slab of dS, or the 16 rows of V that only this warp reads.
  ONCHIP_INLINE Staging& staging() const {
    if constexpr (kStagesInScores) {
      return reinterpret_cast<Staging*>(&shared.d_scores[idle_d_scores])[warp / 4 * (kRows / 16) + warp % 4];
    }
    return kStagesInValues ? reinterpret_cast<Staging*>(&shared.v[0])[warp]
                           : shared.staging[warp * kConfig.staging_buffers()];
  }
};

}  // namespace onchip
