// Chooses the splits, the order of work and the workspace for a backward pass.
#pragma once

#include <cstddef>

#include "common/backward_work.h"
#include "core/problem.hpp"
#include "gpu/arch.hpp"
#include "gpu/plan/backward_overlap.hpp"
#include "gpu/plan/backward_tiles.hpp"
#include "gpu/plan/common.hpp"
#include "gpu/plan/mask_plan.hpp"

namespace onchip::plan {

// What the kernels around the main one need, on either architecture.
struct BackwardFrame {
  BackwardWork work;  // of the main pass
  int blocks = 0;     // CTAs, or clusters of halves; 0: no keys
  Overlap overlap;
  bool centres_keys = false;  // see KeyCentres
  int key_parts = 0;          // of dK and dV, in the workspace; 0 if they are written in place
  int64_t turns_per_head = 0;
  BiasGradientWork bias_work;

  // Offsets in the workspace. All before `delta_at` must start as zero.
  size_t main_counter_at = 0;
  size_t turns_at = 0;
  struct {
    size_t words_at, integers_at;
  } captured[ONCHIP_MAX_FUNCTION_TENSORS] = {};  // see CapturedSums
  size_t delta_at = 0;
  size_t centres_at = 0;
  size_t centre_flags_at = 0;
  size_t softmaxes_at = 0;
  size_t d_k_parts_at = 0;
  size_t d_v_parts_at = 0;
  size_t d_bias_parts_at = 0;
  MaskSpace masks;
  size_t workspace_bytes = 0;
};

struct BackwardPlan : BackwardFrame {
  BackwardPasses passes;
  bool deterministic = false;
  int64_t pairs_per_head = 0;
  size_t values_counter_at = 0;
  size_t arrived_at = 0;
  size_t row_sums_at = 0;
  size_t pairs_at = 0;

  // That of the pass for dV differs only in its rows.
  [[nodiscard]] BackwardWork work_of(const BackwardConfig& pass) const;
};

struct Sm80BackwardPlan : BackwardFrame {
  sm80::BackwardConfig config;
  size_t squares_at = 0;  // the sums of dQ
};

// Chooses between the next two.
inline bool has_hopper_backward(const Attention& problem, const Arch& arch) {
  return arch.wgmma && (is_usual(problem) || runs_in_halves(problem));
}

BackwardPlan plan_backward(const Backward& problem, const Machine& machine);
Sm80BackwardPlan plan_sm80_backward(const Backward& problem, const Machine& machine);

}  // namespace onchip::plan
