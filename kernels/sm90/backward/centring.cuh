// The backward kernel's part in KeyCentres.
#pragma once

#include "ptx/halves.cuh"
#include "sm90/backward/shared.cuh"

namespace onchip {

// Adds to a Work's tiles whether they are centred.
template <typename Work>
struct CentredWork {
  const Work& work;
  const KeyCentres& centres;
  const WorkGrid& grid = work.grid;

  ONCHIP_INLINE void describe(BackwardTile& tile, const WorkItem& item) const {
    work.describe(tile, item);
    const int centre = own_part_of(centres.number(tile.sequence.index, tile.kv_head));
    tile.centred = kCentres && tile.blocks > 0 && centres.is_used<kSlabs>(centre);
  }
};

// A consumer warp waits for its 16 keys and copies them. The barrier for the first dS also tells that the copy is
// whole.
ONCHIP_INLINE void write_centred_keys(BackwardShared& shared, const KeyCentres& centres, const BackwardTile& tile,
                                      int first_key, Cursor<1> at) {
  const int lane = ptx::lane_here();
  const auto* from = reinterpret_cast<const uint4*>(centres.of(centres.number(tile.sequence.index, tile.kv_head)));
  uint4 own[kSlabs];
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) own[slab] = ptx::load_16_bytes(from + 8 * slab + lane % 8, true);
  shared.k_pipeline.wait(at);
  const auto less = [](u32 a, u32 b) { return ptx::finite_halves<kDtype>(ptx::subtract_halves<kDtype>(a, b)); };
#pragma unroll 2
  for (int i = 0; i < 4; ++i) {
    const int row = first_key + 4 * i + lane / 8;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const uint4 k = ptx::load_shared_16_bytes(swizzled(shared.k.slab(slab), row, lane % 8)), c = own[slab];
      ptx::store_shared_16_bytes(swizzled(shared.centred_k[0].slab(slab), row, lane % 8),
                                 {less(k.x, c.x), less(k.y, c.y), less(k.z, c.z), less(k.w, c.w)});
    }
  }
}

// The operand of dQ's product.
ONCHIP_INLINE auto keys_for_queries(const BackwardShared& shared, bool centred) {
  if constexpr (kCentredCopy) return centred ? shared.centred_k[0].operand<kHalves>() : shared.k.operand<kHalves>();
  return shared.k.operand<kHalves>();
}

// A warpgroup adds up each row of dS, by a product with ones. That is 64 rows tall, and what it reads past the block
// only reaches rows that are dropped.
ONCHIP_INLINE void sum_rows(BackwardShared& shared, Cursor<2> step, int warp) {
  Outbox& outbox = shared.outboxes[step.stage()];
  const u64 ones = ptx::wgmma_plain_descriptor(ptx::operand_address<kHalves>(shared.row_sums[0].ones), 0);
  const auto d_scores = shared.d_scores[step.stage()].operand<kHalves>();
  float sums[ceil_div(kRows, kWarpgroupRows)][4] = {};
  ptx::wgmma_fence();
#pragma unroll
  for (int first = 0; first < kRows; first += kWarpgroupRows) {
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      ptx::Wgmma<8>::run<kDtype, 0, 0>(sums[first / kWarpgroupRows], d_scores.from_row(first).columns(i), ones, i > 0);
    }
  }
  ptx::wgmma_commit();
  outbox.ready[0].wait(step.parity());
  ptx::wgmma_wait<0>();
  // Two lanes of each quad write one row each.
  const int lane = ptx::lane_here();
#pragma unroll
  for (int first = 0; first < kRows; first += kWarpgroupRows) {
    ptx::pin(sums[first / kWarpgroupRows]);
    const float sum = lane % 2 == 0 ? sums[first / kWarpgroupRows][0] : sums[first / kWarpgroupRows][2];
    const int row = first + warp % 4 * 16 + lane / 4 + lane % 2 * 8;
    if (lane % 4 >= 2 || row >= kRows) continue;
    if constexpr (kSumBuffers == 0) ptx::put_floats(outbox.target.row_sums + row, outbox.target.add, sum);
    if constexpr (kSumBuffers > 0) shared.row_sums[0].of_step[step.stage()][row] = sum;
  }
  __syncwarp();
}

}  // namespace onchip
