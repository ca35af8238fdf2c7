#include "gpu/plan/paged_plan.hpp"

#include <numeric>

#include "gpu/plan/tuning.hpp"

namespace onchip::plan {
namespace {

// The keys that one TMA copy takes: they must lie in one page, and divide every block.
Divisor run_keys(const Pages& pages) {
  constexpr int kMost = 16;
  return Divisor(pages.table == nullptr ? kMost : std::gcd(pages.size.value(), kMost));
}

Attention unpacked_like(Attention problem, int batch, int queries, int keys) {
  problem.cu_seqlens_q = {};
  problem.batch = batch;
  problem.q_tokens = problem.max_q_len = queries;
  problem.kv_tokens = problem.max_kv_len = keys;
  return problem;
}

ForwardCut prefill_cut(const Paged& paged, int decoded_queries, const Machine& machine) {
  const Attention& problem = paged.attention;
  const KeySource source = key_source(paged);
  const auto unsplit = [&](const Machine& on) {
    ForwardCut cut = choose_cut(unpacked_like(problem, 8, 1024, 4096), source, on);
    cut.splits = 1;
    return cut;
  };
  if (problem.deterministic) return unsplit({.arch = machine.arch});
  const int keys = max(problem.max_kv_len, 1);
  if (!problem.packed()) {
    return choose_cut(unpacked_like(problem, problem.batch, problem.q_tokens, keys), source, machine);
  }
  // Most sequences of a mixed batch decode, and the rest are taken to be as long as they may be.
  if (decoded_queries == 0 && problem.q_tokens <= problem.batch && !is_decodable(paged)) {
    return choose_cut(unpacked_like(problem, problem.q_tokens, 1, keys), source, machine);
  }
  const int spare_tokens = problem.q_tokens - (decoded_queries > 0 ? problem.batch - 1 : 0);
  const int queries = min(problem.max_q_len, spare_tokens);
  if (queries <= decoded_queries) return unsplit(machine);
  const Attention likely = unpacked_like(problem, ceil_div(spare_tokens, queries), queries, keys);
  ForwardCut cut = choose_cut(likely, source, machine);
  // Each split's workspace covers decode's rows too.
  cut.splits = clamped(most_splits(problem, cut.kernel, machine), 1, cut.splits);
  return cut;
}

// A prefix must give the same scores to every sequence that shares it, and a deterministic result must not depend on
// the rest of the batch.
bool may_share(const Paged& paged) {
  const Attention& problem = paged.attention;
  const bool own_scales = !paged.scales.dynamic && (paged.scales.k.batch_stride | paged.scales.v.batch_stride) != 0;
  return paged.share_prefixes && !problem.deterministic && !own_scales && !score_kind(problem).positional() &&
         !problem.tree_mask.present() && problem.visibility.left == kOpenSide && problem.visibility.chunk == 0 &&
         paged.pages.table != nullptr && problem.batch > 1 && problem.batch <= PrefixParams::kMaxSequences &&
         paged.pages.capacity > PrefixParams::kLeastKeys;
}

PrefixPlan plan_prefixes(const Paged& paged, const DecodeWork& decode, const Machine& machine, Arena& arena) {
  const Attention& problem = paged.attention;
  const int most = problem.batch * decode.most_queries;
  const int tokens = problem.packed() ? min(most, problem.q_tokens) : most;
  PrefixPlan plan;
  plan.gathered = unpacked_like(problem, 1, tokens, max(problem.max_kv_len, 1));
  plan.gathered.visibility = {};
  plan.gathered.sinks = {};
  const ForwardCut cut = choose_cut(plan.gathered, key_source(paged), machine);  // for one group of them all
  plan.gathered.cu_seqlens_q.dtype = ONCHIP_INT32;

  const Sequences groups{.count = problem.batch,
                         .tokens = {tokens, decode.sequences.tokens.keys},
                         .is_packed = true,
                         .is_paged = true,
                         .q_starts_stride = 1,
                         .kv_starts_stride = 1};
  plan.forward = lay_out(plan.gathered, groups, cut, machine, arena);
  plan.forward.work.key_grain = run_keys(paged.pages);
  plan.forward.work.grid.skips_strays = true;
  if (cut.splits == 1) {  // decode's combine kernel still reads its result as a part
    plan.forward.outs_at = arena.take(sizeof(float) * query_rows(plan.gathered) * problem.v_head_dim);
    plan.forward.lses_at = arena.take(sizeof(float) * query_rows(plan.gathered));
  }
  plan.matches_at = arena.take(sizeof(PrefixParams::Match) * problem.batch);
  plan.prefixes_at = arena.take(sizeof(SharedPrefix) * problem.batch);
  plan.starts_at = arena.take(sizeof(int) * (problem.batch + 1));
  plan.lengths_at = arena.take(sizeof(int) * problem.batch);
  plan.table_rows_at = arena.take(sizeof(int) * problem.batch);
  plan.queries_at = arena.take(sizeof(u16) * query_rows(plan.gathered) * problem.head_dim);
  return plan;
}

// Beyond one warp's rows, each warp of the decode kernel reads all keys again. On wgmma, 64 rows read them once.
// But that kernel takes longer to start and to combine its parts, so it needs many sequences or KV heads.
bool decodes_tall(const Paged& paged, const Machine& machine) {
  const Attention& problem = paged.attention;
  const int64_t group = problem.heads / problem.kv_heads;
  int queries = problem.q_tokens;
  if (problem.packed()) {  // beside a prefill, most sequences have one
    queries =
        problem.max_q_len * group > kMlaRows ? 1 : min(problem.max_q_len, ceil_div(queries, max(problem.batch, 1)));
  }
  return can_decode_tall(paged, *machine.arch) && !may_share(paged) &&
         queries * group > tuned("tall_rows", kDecodeWarpRows) && queries * group <= kMlaRows &&
         2 * int64_t{problem.batch} * problem.kv_heads >= machine.sms;
}

ForwardPlan lay_out_prefill(const Paged& paged, const Sequences& sequences, const ForwardCut& cut, int skipped_queries,
                            const Machine& machine, Arena& arena) {
  ForwardPlan plan = lay_out(paged.attention, sequences, cut, machine, arena);
  plan.work.key_grain = run_keys(paged.pages);
  plan.work.grid.skipped_queries = skipped_queries;
  return plan;
}

void plan_prefill(PagedPlan& plan, const Paged& paged, const Sequences& sequences, const Machine& machine,
                  Arena& arena) {
  const int decoded = plan.decode.work.most_queries;
  ForwardCut cut = prefill_cut(paged, decoded, machine);
  plan.unpaged = plan_unpage(paged, key_source(paged), sequences, *machine.arch, arena);
  if (!plan.unpaged) {
    plan.prefill = lay_out_prefill(paged, sequences, cut, decoded, machine, arena);
    return;
  }
  const Paged copy = on_copy(paged, plan.unpaged->work.room);
  const ForwardCut copy_cut = prefill_cut(copy, decoded, machine);
  ForwardPlan& copied = plan.unpaged->forward = lay_out_prefill(copy, sequences, copy_cut, decoded, machine, arena);
  if (!paged.attention.packed()) return;

  // The two launches share the results of split-KV, and one combine kernel.
  cut.splits = copy_cut.splits;
  Arena unused;
  plan.prefill = lay_out_prefill(paged, sequences, cut, decoded, machine, unused);
  plan.prefill.counter_at = arena.take(sizeof(Tickets::Counter));
  plan.prefill.outs_at = copied.outs_at;
  plan.prefill.lses_at = copied.lses_at;
  copied.work.grid.skips_strays = true;
  copied.work.grid.skips_negative_lengths = plan.prefill.work.grid.skips_negative_lengths = true;
}

}  // namespace

Sequences paged_sequences(const Paged& problem) {
  Sequences sequences = sequences_of(problem.attention);
  sequences.is_paged = true;
  sequences.tokens.keys = problem.pages.count > 0 ? problem.pages.capacity : 0;
  sequences.kv_starts = problem.pages.lengths;
  sequences.kv_starts_stride = problem.pages.lengths_stride;
  return sequences;
}

KeySource key_source(const Paged& problem) {
  const bool too_many_copies = run_keys(problem.pages).value() < 4;
  return {too_many_copies ? kSmallPages : kPagedKeys, cache_format(problem), static_cast<u16>(problem.format.rope_dim),
          problem.format.k_offset.present()};
}

PagedPlan plan_paged(const Paged& paged, const Machine& machine) {
  const Attention& problem = paged.attention;
  PagedPlan plan;
  if (query_rows(problem) == 0) return plan;
  const Sequences sequences = paged_sequences(paged);
  Arena arena;
  if (decodes_tall(paged, machine)) {
    plan.tall_decode = plan_mla(paged, sequences, machine, arena);
    plan.decode.work.sequences = sequences;
    plan.decode.work.visibility = problem.visibility;
    plan.decode.work.most_queries = plan.tall_decode.work.most_queries;
  } else {
    plan.decode = plan_decode(paged, sequences, machine, arena);
  }
  if (problem.packed() || plan.decode.work.most_queries == 0) plan_prefill(plan, paged, sequences, machine, arena);
  if (plan.decode.blocks > 0 && may_share(paged)) plan.prefix = plan_prefixes(paged, plan.decode.work, machine, arena);
  plan.workspace_bytes = arena.size();
  return plan;
}

}  // namespace onchip::plan
