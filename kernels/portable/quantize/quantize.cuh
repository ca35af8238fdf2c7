// The quantiser: each CTA turns one tile of K, V or Q into E4M3, reading it once.
//
// The centres kernel lets it start once the inputs are ready, and a CTA waits for the centres only when it needs them.
// V goes first, since under a mask it needs none.
#pragma once

#include "portable/quantize/rows.cuh"
#include "portable/quantize/values.cuh"
#include "ptx/global.cuh"

namespace onchip {

// Several CTAs share an SM, so that some load while others compute. Each thread holds depth / 2 floats.
inline constexpr int kResidentWarps = kDepth <= 64 ? 24 : kDepth <= 128 ? 18 : 12;

extern "C" __global__ void __launch_bounds__(32 * kConfig.kWarps, kResidentWarps / kConfig.kWarps)
    onchip_quantize(const __grid_constant__ QuantizeParams params) {
  extern __shared__ QuantizeShared quantize_shared[];
  QuantizeShared& shared = quantize_shared[0];
  ptx::let_next_kernel_start();
  if (params.sequences.packed()) ptx::forget_loads();  // of the offsets, in place of the wait
  const int number = blockIdx.x;
  if (number < params.kv_tiles) {
    ValueQuantizer(shared, params, number).run();
  } else if (number < 2 * params.kv_tiles) {
    RowQuantizer<false>(shared, params, number - params.kv_tiles).run();
  } else {
    RowQuantizer<true>(shared, params, number - 2 * params.kv_tiles).run();
  }
}

}  // namespace onchip
