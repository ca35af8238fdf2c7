// The quantiser: each CTA turns one tile of K, V or Q into E4M3, reading it once. It runs after the centres kernel.
#pragma once

#include "portable/quantize/rows.cuh"
#include "portable/quantize/values.cuh"
#include "ptx/global.cuh"

namespace onchip {

// Several CTAs share an SM, so that some load while others compute. Each thread holds depth / 2 floats.
inline constexpr int kResidentWarps = kDepth <= 64 ? 24 : kDepth <= 128 ? 16 : 12;

inline constexpr int kPrefetchDistance = 256;

// A CTA is short and starts with a trip to HBM. So each prefetches into L2 the tile of a CTA that starts a little
// later.
template <bool kQueries>
ONCHIP_INLINE void prefetch_rows(const QuantizeParams& params, const QuantizeParams::Tensor& tensor, int number) {
  const QuantizeTile tile = QuantizeTile::find<kQueries>(params.sequences, tensor, number);
  if (static_cast<int>(threadIdx.x) < tile.missing) return;
  const u16* row = tensor.input.as<u16>() +
                   tensor.input.offset(tile.origin, tile.first_token + static_cast<int>(threadIdx.x), tile.head);
#pragma unroll
  for (int channel = 0; channel < kConfig.width(); channel += 64) {
    if (channel < tensor.dim) ptx::prefetch_line(row + channel);
  }
}

ONCHIP_INLINE void prefetch_tile(const QuantizeParams& params, int number) {
  if (number >= gridDim.x) return;
  if (number >= 2 * params.kv_tiles) return prefetch_rows<true>(params, params.q, number - 2 * params.kv_tiles);
  const bool of_keys = number < params.kv_tiles;
  prefetch_rows<false>(params, of_keys ? params.k : params.v, of_keys ? number : number - params.kv_tiles);
}

extern "C" __global__ void __launch_bounds__(32 * kConfig.kWarps, kResidentWarps / kConfig.kWarps)
    onchip_quantize(const __grid_constant__ QuantizeParams params) {
  extern __shared__ QuantizeShared quantize_shared[];
  QuantizeShared& shared = quantize_shared[0];
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const int number = blockIdx.x;
  prefetch_tile(params, number + kPrefetchDistance);
  if (number < params.kv_tiles) {
    RowQuantizer<false>(shared, params, number).run();
  } else if (number < 2 * params.kv_tiles) {
    ValueQuantizer(shared, params, number - params.kv_tiles).run();
  } else {
    RowQuantizer<true>(shared, params, number - 2 * params.kv_tiles).run();
  }
}

}  // namespace onchip
