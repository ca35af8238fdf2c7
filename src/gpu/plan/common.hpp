// The parts of a plan that the forward and backward passes share.
#pragma once

#include <cstddef>

#include "common/quantized.h"
#include "common/score_mod.h"
#include "common/work_grid.h"
#include "core/problem.hpp"
#include "gpu/arch.hpp"
#include "gpu/function/program.hpp"

namespace onchip::plan {

// One CTA of Hopper's kernels for ordinary attention, and of decode, holds no wider heads.
inline constexpr int kWidestUsualHead = 256;

// Whether the heads are no wider than that, the keys are not listed by `indices`, and no score function is long.
bool is_usual(const Attention& problem);

// Whether Hopper's kernels can take a wider head with two CTAs, each of which has half of its channels.
bool runs_in_halves(const Attention& problem);

// The CTAs that share a head in Hopper's kernels.
inline int halves_of(const Attention& problem) { return runs_in_halves(problem) ? 2 : 1; }

inline function::Functions functions_of(const Attention& problem) { return {problem.score_mod, problem.mask_mod}; }
// For the kernels that run no score function, so that a new one does not compile them again.
inline function::Functions only_mask(const Function& mask_mod) { return {Function{}, mask_mod}; }
function::Kind function_kind(const function::Functions& functions);

ScoreKind score_kind(const Attention& problem);
ScoreParams score_params(const Attention& problem);
DropoutParams dropout_params(const Attention& problem);
Sequences sequences_of(const Attention& problem);

// Unless the call quantises for itself, this depends on sizes alone, so that the quantiser and any call on its result
// agree.
// Whether V's centre is taken out. It depends on all keys, so every row must see them all.
bool centres_values(const Attention& problem);

// Whether the rows' shifts count. Mostly they move all scores of a row alike; and under a dense mask, the key at a
// row's own position may be hidden and hold anything.
bool shifts_rows(const Attention& problem, bool splits_keys);

// Operands for mma.sync never take more bytes than the others.
QuantizedLayout quantized_layout(const Attention& problem, bool for_mma_sync = false);

EightBits eight_bits_of(const Attention& problem);

// Of a forward kernel: that of Q or, where that has 8 bits, of a 16-bit output.
int forward_dtype(const Attention& problem);

// The lengths of a sequence or, when packed, of an average one.
Lengths typical_lengths(const Attention& problem);

// Whether every row is dense and starts and ends on a multiple of `elements`.
bool has_aligned_rows(const View& view, int dim, int elements);

// Tokens times heads, over the whole batch.
int64_t query_rows(const Attention& problem);
int64_t key_rows(const Attention& problem);

// How many tiles at the end of the order run longest first (LPT), so that the SMs finish together.
int last_section_tiles(const Attention& problem, const Machine& machine);

// These two refuse a problem with more tiles than a kernel can number.
Divisor checked_tracks(int64_t tracks);
// Completes the grid, and returns the blocks to launch.
int order_work(WorkGrid& grid, int most_blocks);

// Lays out a workspace.
class Arena {
 public:
  size_t take(size_t bytes) {
    const size_t at = size_;
    size_ += round_up<size_t>(bytes, 256);
    return at;
  }

  [[nodiscard]] size_t size() const { return size_; }

 private:
  size_t size_ = 0;
};

}  // namespace onchip::plan
