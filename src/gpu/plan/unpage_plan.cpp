#include "gpu/plan/unpage_plan.hpp"

#include "gpu/plan/tuning.hpp"

namespace onchip::plan {
namespace {

// The rows that must see a key before its copy repays itself. Widening costs a forward kernel far more than gathering.
constexpr int kLeastRowsToWiden = 1024, kLeastRowsToGather = 8192;
// Undoing the rotation of INT8 keys takes about four times the instructions of widening E4M3.
constexpr int kLeastRowsToRotate = kLeastRowsToWiden / 4;

// The copy may take the larger of these. A prompt without cached tokens then always fits.
constexpr int64_t kMostCopyBytes = 256 << 20;
constexpr int kMostCopyOverQueries = 4;
constexpr int64_t kMostJobs = 1 << 29;  // so that the kernel's sums of them fit 32 bits

// A window or a chunk bounds how far back the first query looks, and how many queries see a key.
int reach_of(const Visibility& visibility) {
  return min(visibility.left, visibility.chunk > 0 ? visibility.chunk : kOpenSide);
}

int64_t runs_for(const Attention& problem, int queries, int keys) {
  const int64_t seen = int64_t{queries} + reach_of(problem.visibility) + kUnpagedRunKeys;
  return ceil_div<int64_t>(min<int64_t>(keys, seen), kUnpagedRunKeys);
}

}  // namespace

std::optional<UnpageConfig> unpage_config(const Paged& paged, KeySource source, const Arch& arch) {
  const Attention& problem = paged.attention;
  // Only wgmma outruns a gather. A copy is tiled otherwise, and whether it fits depends on the batch.
  const bool gains = source.eight_bit_cache() || (source.layout == kSmallPages && arch.wgmma);
  const bool is_whole = source.rope_dim == 0 && !problem.absorbed() && !problem.indices.present();
  if (!gains || !is_whole || problem.deterministic || problem.mask_mod.present()) return std::nullopt;
  return UnpageConfig{problem.q.dtype, source.either_scales(), problem.head_dim, problem.v_head_dim,
                      source.offset_keys};
}

Paged on_copy(const Paged& paged, int runs) {
  Paged copy{.attention = paged.attention, .pages = paged.pages, .scales = {}, .format = {}};
  Attention& problem = copy.attention;
  const auto heads_first = [&](int dim) {
    const i64 head = i64{kUnpagedRunKeys} * dim;
    return View{nullptr, problem.q.dtype, head * problem.kv_heads, dim, head, 1};
  };
  problem.k = heads_first(problem.head_dim);
  problem.v = heads_first(problem.v_head_dim);
  copy.pages.table = nullptr;
  copy.pages.table_stride = copy.pages.entry_stride = 1;
  copy.pages.count = runs;
  copy.pages.size = Divisor(kUnpagedRunKeys);
  return copy;
}

std::optional<UnpagePlan> plan_unpage(const Paged& paged, KeySource source, const Sequences& sequences,
                                      const Arch& arch, Arena& arena) {
  const Attention& problem = paged.attention;
  const std::optional<UnpageConfig> config = unpage_config(paged, source, arch);
  const int to_convert = source.format == kInt8Cache ? kLeastRowsToRotate : kLeastRowsToWiden;
  const int least_rows = tuned("unpage_rows", source.eight_bit_cache() ? to_convert : kLeastRowsToGather);
  const int least_queries = ceil_div(least_rows, problem.heads / problem.kv_heads);
  const int queries = min(problem.q_tokens, problem.packed() ? problem.max_q_len : kMaxTokens);
  const bool only_decodes = problem.packed() && problem.q_tokens <= problem.batch;
  if (!config || only_decodes || min(queries, reach_of(problem.visibility)) < least_queries) return std::nullopt;

  const int64_t run_keys = int64_t{kUnpagedRunKeys} * problem.kv_heads;
  const int64_t q_bytes = 2 * query_rows(problem) * problem.head_dim;
  const int64_t most_bytes = max(kMostCopyBytes, kMostCopyOverQueries * q_bytes);
  const int64_t most =
      min(most_bytes / (2 * run_keys * (problem.head_dim + problem.v_head_dim)), kMostJobs / problem.kv_heads);
  // What a packed batch cannot fit is left to another launch. Any other has only one, and so must not rely on a hint.
  const int keys = min(sequences.tokens.keys, problem.packed() ? problem.max_kv_len : kMaxTokens);
  const int takers = min(problem.batch, problem.packed() ? problem.q_tokens / least_queries : problem.batch);
  const int64_t each = runs_for(problem, queries, keys), wanted = takers * each;
  if (wanted == 0 || (!problem.packed() && wanted > most)) return std::nullopt;

  const int room = static_cast<int>(min(wanted, most));
  UnpagePlan plan{.config = *config, .work = {sequences, problem.visibility, least_queries, room}, .forward = {}};
  plan.counting_at = arena.take(sizeof(int) * room);
  for (size_t* at : {&plan.table_rows_at, &plan.copied_lengths_at, &plan.other_lengths_at})
    *at = arena.take(sizeof(int) * problem.batch);
  plan.keys_at = arena.take(sizeof(u16) * room * run_keys * problem.head_dim);
  plan.values_at = arena.take(sizeof(u16) * room * run_keys * problem.v_head_dim);
  return plan;
}

}  // namespace onchip::plan
