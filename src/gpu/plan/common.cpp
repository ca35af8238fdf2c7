#include "gpu/plan/common.hpp"

#include <cstdint>

#include "common/dropout.h"
#include "common/tile_shape.h"
#include "core/error.hpp"

namespace onchip::plan {
namespace {

void check_tile_count(double tiles) {
  constexpr int kMaxTiles = 1 << 30;
  if (tiles < kMaxTiles) return;
  refuse({"batch, heads and length together make ", int64_t(tiles), " tiles; the GPU takes fewer than ", kMaxTiles,
          " in a call"},
         ONCHIP_UNSUPPORTED);
}

bool has_long_function(const Attention& problem) {
  return problem.score_mod.present() && function_kind(functions_of(problem)).is_long;
}

}  // namespace

bool is_usual(const Attention& problem) {
  return max(problem.head_dim, problem.v_head_dim) <= kWidestUsualHead && !problem.indices.present() &&
         !has_long_function(problem);
}

bool runs_in_halves(const Attention& problem) {
  const int dim = problem.head_dim;
  const bool has_slabs = dim > kWidestUsualHead && dim <= 2 * kWidestUsualHead && dim % (2 * kSlabColumns) == 0;
  // What the halves swap takes the shared memory that a bias would need.
  return has_slabs && problem.v_head_dim == dim && !problem.indices.present() && !problem.bias.present() &&
         problem.max_multiprocessors != 1 && !has_long_function(problem);
}

function::Kind function_kind(const function::Functions& functions) {
  return functions[0].present() || functions[1].present() ? function::program_of(functions).kind : function::Kind{};
}

ScoreKind score_kind(const Attention& problem) {
  // A larger cap changes no probability that float32 can tell, and the scale over it could underflow.
  const bool softcap = problem.softcap > 0 && problem.softcap < 0x1p60F;
  // Beyond these bounds a slope over the scale, or the scale times a product, could leave the range of float32.
  const bool serves_as_gain = problem.scale >= 0x1p-40F && problem.scale <= 0x1p40F;
  return {.softcap = softcap,
          .alibi = problem.alibi_slopes.present() && problem.batch > 0,  // else there may be no slope to read
          .odd_scale = !softcap && !serves_as_gain && !problem.bias.present() && !problem.score_mod.present(),
          .dropout = problem.dropout > 0,
          .mask = problem.masked(),
          .bias = problem.bias.dtype,
          .tree = problem.tree_mask.present(),
          .function = function_kind(functions_of(problem))};
}

ScoreParams score_params(const Attention& problem) {
  const ScoreKind kind = score_kind(problem);
  float unit = problem.scale;                               // the score that a value of 1 stands for
  if (kind.softcap) unit = max(problem.softcap, 0x1p-40F);  // as flat as any smaller cap, and 1 / unit is safe
  if (kind.odd_scale) unit = 1;
  if (kind.natural()) {
    const float inner = kind.softcap ? problem.scale / unit : 1;
    return {.inner = inner, .gain = kLog2e, .slope_unit = 1, .outer = unit, .slopes = problem.alibi_slopes};
  }
  return {.inner = problem.scale / unit, .gain = unit * kLog2e, .slope_unit = 1 / unit, .slopes = problem.alibi_slopes};
}

DropoutParams dropout_params(const Attention& problem) {
  return {.seed = problem.dropout_seed,
          .seed_pointer = problem.dropout_seed_tensor.as<const u64>(),
          .threshold = dropout_threshold(problem.dropout),
          .kept_scale = 1 / (1 - problem.dropout)};
}

Sequences sequences_of(const Attention& problem) {
  return {.count = problem.batch,
          .tokens = {problem.q_tokens, problem.kv_tokens},
          .is_packed = problem.packed(),
          .unseen_keys = problem.packed() ? 0 : problem.visibility.first_seen({problem.q_tokens, problem.kv_tokens}),
          .q_starts = problem.cu_seqlens_q.as<const int>(),
          .kv_starts = problem.cu_seqlens_k.as<const int>(),
          .q_starts_stride = problem.cu_seqlens_q.batch_stride,
          .kv_starts_stride = problem.cu_seqlens_k.batch_stride};
}

bool centres_values(const Attention& problem) {
  return problem.visibility.hides_nothing() && !problem.masked() && !problem.descaled();
}

bool shifts_rows(const Attention& problem, bool splits_keys) {
  const bool shows = problem.lse.present() || splits_keys || problem.sinks.present() || problem.softcap > 0;
  return shows && !problem.masked() && !problem.descaled();
}

EightBits eight_bits_of(const Attention& problem) {
  if (problem.descaled()) return {problem.qk_type, EightBits::kDescaled};
  return {problem.qk_type, problem.quantizes ? EightBits::kRoundsQueries : EightBits::kQuantized};
}

int forward_dtype(const Attention& problem) {
  if (!problem.eight_bits() || problem.quantizes) return problem.q.dtype;
  return problem.out.dtype == kFloat16 ? kFloat16 : kBFloat16;
}

QuantizedLayout quantized_layout(const Attention& problem, bool for_mma_sync) {
  const bool knows_call = problem.quantizes || problem.descaled();
  return {.sequences = problem.batch,
          .heads = problem.heads,
          .kv_heads = problem.kv_heads,
          .depth = round_up(problem.head_dim, 32),
          .v_columns = round_up(problem.v_head_dim, 16),
          .plain_values = for_mma_sync || !knows_call || !centres_values(problem),
          .centred_values = !for_mma_sync && (!knows_call || centres_values(problem)),
          .for_mma_sync = for_mma_sync,
          // In FP8, the error of Q and K would hide what fitting gains.
          .fits_values = problem.qk_type == kInt8 && !for_mma_sync,
          .q_rows = query_rows(problem),
          .slots = QuantizedLayout::slots_for(sequences_of(problem))};
}

Lengths typical_lengths(const Attention& problem) {
  const int share = problem.packed() ? max(problem.batch, 1) : 1;
  return {ceil_div(problem.q_tokens, share), ceil_div(problem.kv_tokens, share)};
}

bool has_aligned_rows(const View& view, int dim, int elements) {
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  const int64_t steps = view.batch_stride | view.token_stride | view.head_stride | dim;
  const int bytes = min(elements * element_bytes(view.dtype), 16);
  return view.dim_stride == 1 && steps % elements == 0 && address % bytes == 0;
}

int64_t query_rows(const Attention& problem) {
  return int64_t{problem.tensor_batch()} * problem.q_tokens * problem.heads;
}

int64_t key_rows(const Attention& problem) {
  return int64_t{problem.tensor_batch()} * problem.kv_tokens * problem.kv_heads;
}

int last_section_tiles(const Attention& problem, const Machine& machine) {
  const bool uneven = !problem.visibility.hides_nothing() || problem.masked();
  return uneven ? 3 * machine.sms : 0;
}

Divisor checked_tracks(int64_t tracks) {
  check_tile_count(static_cast<double>(tracks));
  return Divisor(static_cast<int>(tracks));
}

int order_work(WorkGrid& grid, int most_blocks) {
  const Sequences& sequences = grid.sequences;
  const double ranks = grid.ranks(sequences.tokens);
  // Each piece of a packed batch may end in a partial tile.
  const double most_tiles =
      (sequences.packed() ? ranks + sequences.count + 1 : ranks * sequences.count) * grid.tracks.value();
  check_tile_count(most_tiles);
  if (!sequences.packed()) grid.order = grid.order_of(sequences.count, sequences.tokens, true);
  return static_cast<int>(min<double>(most_tiles, most_blocks));
}

}  // namespace onchip::plan
