// Turns the sums of a finished forward tile into its LSE, and the factors of its output.
#pragma once

#include "common/fragment.cuh"
#include "common/sink.cuh"
#include "ptx/global.cuh"

namespace onchip {

// For a thread's two rows, the sum of exponentials is total * 2^offset, or in natural units total * e^offset.
struct RowSums {
  float total[2];
  float offset[2];
};

// A bias or a score function can make the offset overflow in base 2, or so large that adding log(total) to it changes
// nothing. Split-KV then needs the rounding error too, or each split would weigh the same however many keys it has.
ONCHIP_INLINE void put_natural_lse(char* to, i64 rest_bytes, float offset, float total, float base_two) {
  const bool usual = total > 0 && total < 0x1p64F;  // else the row has no key, or its sink outweighs them all
  const float log_total = ptx::log2(total) * kLn2;
  const float lse = usual ? offset + log_total : base_two * kLn2;
  ptx::put_floats(to, false, lse);
  if (rest_bytes != 0) ptx::put_floats(to + rest_bytes, false, usual ? offset - lse + log_total : 0);
}

// `rows` are ForwardRows. It writes the LSE of those among `stored`, which count from the start of the tile.
template <typename Rows, int kCount, typename Locate>
ONCHIP_INLINE void normalise(const Rows& rows, const RowSums& sums, float (&out)[kCount], float (&factors)[2],
                             Range stored, Locate lse_address) {
  constexpr bool kNatural = Rows::kKind.natural();
  const auto& params = rows.params;
  float total[2], offset[2], lse[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    total[r] = sums.total[r];
    offset[r] = kNatural ? __fmul_rn(sums.offset[r], kLog2e) : sums.offset[r];
    lse[r] = offset[r] + ptx::log2(total[r]);
  }
  if (params.sinks.present() && rows.tile.split == 0) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sink = params.sinks.template as<const float>()[rows.own_row(r).head * params.sinks.head_stride];
      add_sink(sink * kLog2e, offset[r], lse[r], total[r]);
    }
  }
  if (params.lse.present()) {
    // Two lanes of each quad write one row each.
    const int lane = ptx::lane_here();
    const int row = rows.first + lane / 4 + lane % 2 * 8;
    if (lane % 4 < 2 && stored.contains(row)) {
      const auto own = [&](const float(&both)[2]) { return lane % 2 == 0 ? both[0] : both[1]; };
      char* const address = lse_address(row);
      kNatural ? put_natural_lse(address, params.lse_rest_bytes, own(sums.offset), own(total), own(lse))
               : ptx::put_floats(address, false, own(lse) * kLn2);
    }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    factors[r] = sums.total[r] == 0 ? 0 : ptx::reciprocal(total[r]);
    if constexpr (Rows::kKind.dropout) factors[r] *= params.dropout.kept_scale;
  }
  // A row without keys is zero whatever V holds, so it cannot be left to a factor of 0.
  if (__any_sync(ptx::kAllLanes, sums.total[0] == 0 || sums.total[1] == 0)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) out[i] = sums.total[fragment::half(i)] == 0 ? 0 : out[i];
  }
}

}  // namespace onchip
