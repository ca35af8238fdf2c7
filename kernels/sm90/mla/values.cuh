// A value warpgroup of the MLA kernel. It adds up P V for half of V's channels, and stores them. While it waits for the
// next P, it fills the stage that it has just freed.
#pragma once

#include "common/store.cuh"
#include "sm90/common/shared_tile.cuh"
#include "sm90/mla/loader.cuh"

namespace onchip {

class ValueGroup {
 public:
  ONCHIP_INLINE ValueGroup(MlaShared& shared, const MlaParams& params)
      : shared_(shared),
        params_(params),
        warp_(ptx::uniform(threadIdx.x / 32 - 4)),
        half_(warp_ / 4),
        first_row_(warp_ % 4 * kWarpRows) {}

  // One flat loop, so that most of the loader's code stands only once. The first rounds fill the ring.
  ONCHIP_INLINE void run() {
    MlaLoader loader(shared_, params_, warp_);
    free_factors();
    int steps_left = 0;
#pragma unroll 1
    for (int number = 1 - kStages;;) {
      loader.start_stage();
      if (steps_left > 0) {
        issue_product(--steps_left == 0);
        loader.finish_stage();
        ptx::wgmma_wait<0>();
        ptx::pin(out_);
        if (steps_left == 0) store(shared_.part(number++));
      } else {
        loader.finish_stage();
        if (number < 0) {
          ++number;
          continue;
        }
        if (!shared_.has_part(number)) break;
        wait_for_stage();  // that of Q
        steps_left = ptx::uniform(shared_.part(number).steps());
      }
      ptx::arrive_in_cluster<kCluster>(shared_.empty[at_.stage()]);
      at_.advance();
    }
  }

 private:
  static ONCHIP_INLINE void free_factors() { ptx::named_arrive<MlaConfig::kThreads>(kFactorBarrier); }

  ONCHIP_INLINE void read_rows(float (&own)[2], const float (&all)[kMlaRows]) const {
    const int row = first_row_ + ptx::lane_here() / 4;
    own[0] = all[row], own[1] = all[row + 8];
  }

  ONCHIP_INLINE void wait_for_stage() const { shared_.scored[at_.stage()].wait(at_.parity()); }

  ONCHIP_INLINE void issue_product(bool is_last) {
    const Stage& stage = shared_.stages[at_.stage()];
    const auto p = operand_at(&stage.k), values = operand_at(&stage.v).from_slab(half_ * kHalfSlabs);
    wait_for_stage();
    float correction[2];
    read_rows(correction, shared_.corrections);
    if (__any_sync(ptx::kAllLanes, correction[0] != 1 || correction[1] != 1)) fragment::scale_rows(out_, correction);
    if (!is_last) free_factors();
    ptx::pin(out_);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kMlaKeys / 16; ++i)
      ptx::Wgmma<kHalfColumns>::run<kDtype, 0, 1>(out_, p.columns(i), values.rows(i), true);
    ptx::wgmma_commit();
  }

  ONCHIP_INLINE RowPlace locate(const LoadedPart& part, int in_warp) const {
    const View& out = params_.results.out;
    const int row = first_row_ + in_warp, column = half_ * kHalfColumns;
    char* const start =
        part.partial_row >= 0
            ? reinterpret_cast<char*>(params_.partials.sums + i64{part.own_partial_row(row)} * kValueDim + column)
            : out.as<char>() + part.row(params_.work, row).in(out, column) * (out.dtype == kFloat32 ? 4 : 2);
    return {start, row < part.own_rows.size()};
  }

  ONCHIP_INLINE void store(const LoadedPart& part) {
    const MlaResults& results = params_.results;
    // After this, every warp has also read the values that store_through_stage overwrites.
    ptx::named_sync<MlaConfig::kThreads>(kNormaliserBarrier);
    float factors[2];
    read_rows(factors, shared_.normalisers);
    free_factors();
    // A row without keys is zero whatever V holds, so it cannot be left to a factor of 0.
    if (__any_sync(ptx::kAllLanes, factors[0] == 0 || factors[1] == 0)) {
#pragma unroll
      for (int i = 0; i < kHalfColumns / 2; ++i) out_[i] = factors[fragment::half(i)] == 0 ? 0 : out_[i];
    }
    const bool is_partial = ptx::uniform(part.partial_row) >= 0;
    const auto place = [&](int in_warp) { return locate(part, in_warp); };
    if (!is_partial && results.aligned_out && results.out.dtype != kFloat32) {
      store_through_stage(part, factors);
    } else if (is_partial || results.aligned_out) {
      for_each_pair<kHalfColumns>(out_, factors, sizeof(float), place, [](char* to, float left, float right, bool) {
        ptx::put_floats(to, false, left, right);
      });
    } else {
      store_rows<kDtype, kHalfColumns, false>(out_, factors, results.out, false,
                                              reinterpret_cast<Staging&>(shared_.stages), place);
    }
    __syncwarp();
#pragma unroll
    for (float& x : out_) x = 0;
  }

  // There is no room for a staging buffer, and there are no registers for store_lines. So the rows take the place of
  // the last block's values, and leave from there as whole lines.
  ONCHIP_INLINE void store_through_stage(const LoadedPart& part, const float (&factors)[2]) const {
    constexpr int kRowLanes = kHalfColumns / 8, kRounds = kWarpRows * kRowLanes / 32;
    const u32 first = shared_.stages[at_.stage()].v.slab(half_ * kHalfSlabs) + first_row_ * kSlabRowBytes;
    const u32 lane = ptx::lane_here(), piece = lane % kRowLanes;
#pragma unroll
    for (int step = 0; step < kHalfColumns / 16; ++step) {
      const float* x = out_ + 8 * step;
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = ptx::pack<kDtype>(x[2 * i] * factors[i % 2], x[2 * i + 1] * factors[i % 2]);
      ptx::store_matrices(swizzled(first + step / 4 * Slab::kSlabBytes, lane % 16, step % 4 * 2 + lane / 16), pairs);
    }
    __syncwarp();
    uint4 pieces[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      const int row = (32 * i + lane) / kRowLanes;
      pieces[i] = ptx::load_shared_16_bytes(swizzled(first + piece / 8 * Slab::kSlabBytes, row, piece % 8));
    }
    const RowPlace own = locate(part, lane % kWarpRows);
    const char* starts[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      starts[i] = address_from_lane(own.exists ? own.start : nullptr, (32 * i + lane) / kRowLanes);
    ptx::publish_shared_writes();
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      ptx::stream_16_bytes(const_cast<char*>(starts[i]) + 16 * piece, pieces[i], starts[i] != nullptr);
  }

  MlaShared& shared_;
  const MlaParams& params_;
  const int warp_, half_, first_row_;
  Cursor<kStages> at_;
  float out_[kHalfColumns / 2] = {};
};

}  // namespace onchip
