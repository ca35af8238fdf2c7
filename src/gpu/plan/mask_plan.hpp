// The parts of a plan that only a mask or a bias needs.
#pragma once

#include <cstddef>

#include "common/backward_work.h"
#include "common/forward_work.h"
#include "core/problem.hpp"
#include "gpu/arch.hpp"
#include "sm90/backward/bias_gradient_params.h"
#include "sm90/common/mask_params.h"

namespace onchip::plan {

class Arena;

// The sides of a mask, a bias or its gradient: 1 where it is broadcast.
MaskLayout own_sides(const View& view, const Attention& problem);

// The columns of the copy that kernels read in place of the bias, or 0 if they can read it where it lies.
int copied_bias_columns(const Attention& problem);

// What the mask function depends on, as a set of function::kUses.
unsigned mask_function_uses(const Attention& problem);

// The layout of the lists of blocks, which are empty without a mask. The launcher sets their address.
BlockLists block_lists(const Attention& problem, const ForwardWork& work);
BlockLists block_lists(const Attention& problem, const BackwardWork& work);

// Whether it pays to sort the tiles of a masked forward pass longest first (LPT).
bool sorts_tiles(const ForwardWork& work, const Machine& machine);

// How many sequences, or else KV heads, run side by side in a forward pass so that their bias comes from HBM once.
struct BiasSharers {
  int sequences = 1;
  int kv_heads = 1;
};

BiasSharers bias_sharers(const Attention& problem);

// The launcher sets their address. They have no words without a mask or a bias.
SpoiltKeys spoilt_layout(const Attention& problem, bool paged);
int64_t spoilt_words(const Attention& problem, bool paged);

// 0 if the tensor is absent.
int64_t elements_of(const onchip_tensor& tensor);

// The size of the summary of one of a mask function's tensors; 0 if it gets none.
int summary_groups(const Function& mask_mod, int slot);

// Offsets in the workspace.
struct MaskSpace {
  size_t mask_at = 0;  // a dense mask, prepared
  size_t bias_at = 0;
  size_t lists_at = 0;
  size_t spoilt_at = 0;
  size_t summaries_at = 0;  // one after another
};

MaskSpace take_mask_space(Arena& arena, const Attention& problem, int64_t list_bytes, bool paged = false);

BiasGradientWork divide_bias_gradient(const Backward& problem, const Machine& machine);

}  // namespace onchip::plan
