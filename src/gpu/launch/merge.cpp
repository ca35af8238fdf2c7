#include "gpu/launch/forward.hpp"
#include "gpu/plan/common.hpp"

namespace onchip::cuda {

static_assert(CombineParams::kMaxViews == ONCHIP_MAX_MERGE_PARTS);

void launch_combine(int device, const CombineConfig& config, const CombineParams& params, void* stream) {
  const i64 blocks = min<i64>(ceil_div<i64>(params.rows, CombineParams::kRowsPerCta), 1 << 20);
  launch(kernel_for(device, config), static_cast<int>(blocks), CombineParams::kThreads, &params, stream);
}

void merge(const Merge& problem, void* stream) {
  supported_device(problem.device);  // even an empty call is refused on other GPUs
  CombineParams params;
  params.parts = static_cast<int>(problem.parts.size());
  params.tokens = problem.tokens;
  params.heads = problem.heads;
  params.dim = problem.dim;
  params.rows = i64{problem.batch} * problem.tokens * problem.heads;
  if (params.rows == 0) return;
  params.result = {problem.result.out, problem.result.lse};
  bool aligned = plan::has_aligned_rows(problem.result.out, problem.dim, 4);
  for (int i = 0; i < params.parts; ++i) {
    params.views[i] = {problem.parts[i].out, problem.parts[i].lse};
    aligned = aligned && plan::has_aligned_rows(problem.parts[i].out, problem.dim, 4);
  }
  const DeviceScope scope(problem.device);
  launch_combine(problem.device, CombineConfig{false, aligned ? 4 : 1}, params, stream);
}

}  // namespace onchip::cuda
