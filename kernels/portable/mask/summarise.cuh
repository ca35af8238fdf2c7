// Writes the summary of a tensor that a mask function captures. A warp takes one group.
#pragma once

#include "common/function/operations.cuh"
#include "portable/mask/function_params.h"
#include "ptx/control.cuh"

namespace onchip {

static_assert(function::kSummaryGroup == 32);

extern "C" __global__ void __launch_bounds__(SummariseParams::kThreads)
    onchip_summarise(const __grid_constant__ SummariseParams params) {
  using namespace function;
  const Tensor& tensor = params.tensor;
  const u32 group = blockIdx.x * SummariseParams::kWarps + threadIdx.x / 32, length = tensor.sizes[params.side];
  const u32 groups_in_line = ceil_div<u32>(length, kSummaryGroup);
  u32 line = group / groups_in_line;
  i64 offset = min(group % groups_in_line * kSummaryGroup + ptx::lane(), length - 1) * tensor.strides[params.side];
#pragma unroll
  for (int side = kMostSides - 1; side >= 0; --side) {
    if (side == params.side) continue;
    const u32 size = tensor.sizes[side];
    offset += line % size * tensor.strides[side];
    line /= size;
  }
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (group >= params.groups) return;
  const i64 value = params.dtype == kBool    ? read<kBool>(tensor, offset, true)
                    : params.dtype == kInt32 ? read<kInt32>(tensor, offset, true)
                                             : read<kInt64>(tensor, offset, true);
  Interval all{value, value};
  for (int mask = 16; mask > 0; mask /= 2)
    all =
        all.joined({__shfl_xor_sync(ptx::kAllLanes, all.least, mask), __shfl_xor_sync(ptx::kAllLanes, all.most, mask)});
  if (ptx::lane() == 0) tensor.summary[group] = all;
}

}  // namespace onchip
