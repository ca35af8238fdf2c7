// Classes the tiles of a mask function as empty, partial or full. A CTA takes a run of tiles with the same rows.
#pragma once

#include "common/element.cuh"
#include "portable/mask/function_params.h"
#include "portable/mask/patch_content.cuh"

namespace onchip {

extern "C" __global__ void __launch_bounds__(ClassifyParams::kThreads, 2)
    onchip_classify_tiles(const __grid_constant__ WithFunctions<ClassifyParams> argument) {
  __shared__ PatchClassifier<ClassifyParams::kThreads> classifier;
  const ClassifyParams& params = argument.params;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const PreparedMask none;
  for (i64 run = blockIdx.x; run < params.runs(); run += gridDim.x) {
    const RowIndex band = RowIndex::of(run / params.runs_in_band(), params.bands(), params.heads);
    const int first = run % params.runs_in_band() * ClassifyParams::kRunTiles, tile = first + threadIdx.x;
    const int batch = band.batch, row = band.token * params.tile_rows;
    const Sequence sequence{batch, batch, batch, params.lengths};
    const bool exists = threadIdx.x < ClassifyParams::kRunTiles && tile < params.tiles_in_band();
    const int rows = min(params.tile_rows, params.lengths.queries);
    const MaskContent content = classifier.run({none, argument.values, sequence}, exists, rows, [&](int thread) {
      const int key = (first + thread) * params.tile_keys;
      return MaskPatch{0, {band.head, band.head + 1}, {row, row + rows}, {key, key + params.tile_keys}};
    });
    if (!exists) continue;
    params.any_kept.as<bool>()[band.in(params.any_kept, tile)] = content.kept;
    params.all_kept.as<bool>()[band.in(params.all_kept, tile)] = !content.hidden;
  }
}

}  // namespace onchip
