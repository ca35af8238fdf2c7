// The quantiser of K and V: each CTA rounds one tile, reading it once.
#pragma once

#include "portable/quantize/keys.cuh"
#include "portable/quantize/values.cuh"
#include "ptx/global.cuh"

namespace onchip {

// V's own launch waits for K's alone, and loads its tiles before that. So K's lets it start only once the inputs are
// ready, and ends only after the centres.
ONCHIP_INLINE void follow_previous_kernel(const QuantizeParams& params) {
  if (!params.follows_keys && (!params.follows_centres || blockIdx.x == 0)) ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
}

extern "C" __global__ void __launch_bounds__(32 * kConfig.kWarps, kConfig.resident_ctas())
    onchip_quantize(const __grid_constant__ QuantizeParams params) {
  extern __shared__ QuantizeShared quantize_shared[];
  QuantizeShared& shared = quantize_shared[0];
  follow_previous_kernel(params);
  if (params.sequences.packed()) ptx::forget_loads();  // of the offsets, in place of the wait
  // K goes first, since V may wait for its centres. Mixing the two would overflow the instruction cache.
  const bool of_keys = kConfig.fits_values ? !params.follows_keys : kInputBytes == 2 && blockIdx.x < params.tiles;
  const QuantizeTile tile =
      QuantizeTile::find(params, blockIdx.x < params.tiles ? blockIdx.x : blockIdx.x - params.tiles);
  if (tile.empty() && tile.slot != 0) return;
  of_keys ? KeyQuantizer(shared, params, tile).run() : ValueQuantizer(shared, params, tile).run();
}

}  // namespace onchip
