// The quantiser of K and V: each CTA rounds one tile, reading it once.
#pragma once

#include "portable/quantize/keys.cuh"
#include "portable/quantize/values.cuh"

namespace onchip {

// Tiles of K take more arithmetic than those of V, so they alternate.
struct Job {
  bool of_keys;
  int tile;

  ONCHIP_INLINE Job(int number, int tiles) {
#ifdef APART
    of_keys = kInputBytes == 2 && number < tiles, tile = number - (of_keys || kInputBytes == 1 ? 0 : tiles);
#else
    of_keys = kInputBytes == 2 && number % 2 == 0, tile = number / kInputBytes;
#endif
  }
};

extern "C" __global__ void __launch_bounds__(32 * kConfig.kWarps, kConfig.resident_ctas())
    onchip_quantize(const __grid_constant__ QuantizeParams params) {
  extern __shared__ QuantizeShared quantize_shared[];
  QuantizeShared& shared = quantize_shared[0];
  ptx::let_next_kernel_start();
  if (!params.follows_centres) ptx::wait_for_previous_kernel();
  if (params.sequences.packed()) ptx::forget_loads();  // of the offsets, in place of the wait
  const Job job(blockIdx.x, params.tiles);
  const QuantizeTile tile = QuantizeTile::find(params, job.tile);
  if (tile.empty() && tile.slot != 0) return;
  // Memory would otherwise idle while the CTAs of an SM compute.
  const auto prefetch_next_wave = [&] {
#ifndef NOPREFETCH
#ifndef AHEAD
#define AHEAD 2
#endif
    const u32 later = blockIdx.x + params.ctas_in_wave * AHEAD / 4;
    if (threadIdx.x < 64 || later >= gridDim.x) return;
    const Job next(later, params.tiles);
    prefetch(next.of_keys ? params.k : params.v, next.of_keys ? params.head_dim : params.v_dim,
             QuantizeTile::find(params, next.tile));
#endif
  };
  if (job.of_keys) {
    KeyQuantizer(shared, params, tile).run(prefetch_next_wave);
  } else {
    ValueQuantizer(shared, params, tile).run(prefetch_next_wave);
  }
}

}  // namespace onchip
