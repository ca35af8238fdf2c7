#include "gpu/plan/mla_plan.hpp"

#include <numeric>

#include "core/error.hpp"
#include "gpu/plan/tuning.hpp"

namespace onchip::plan {
namespace {

constexpr int kMostWorkerCtas = 4;
constexpr int kMostRunKeys = 16, kLeastRunKeys = 8;
constexpr int kUnpacedRingBytes = 120 * 1024;
constexpr int kTallHeadDim = 128;  // wider heads gain nothing over the decode kernel

// Under `deterministic`, a sequence of up to this many queries has at most this many parts, of at least this many keys.
constexpr int kFixedMlaQueries = 4, kFixedMlaParts = 16, kLeastFixedMlaKeys = 1024;

// The keys that one TMA copy takes: they must lie in one page.
int mla_run_keys(const Pages& pages) {
  return pages.table == nullptr ? kMostRunKeys : std::gcd(pages.size.value(), kMostRunKeys);
}

MlaConfig mla_config(const Paged& paged) {
  const Attention& problem = paged.attention;
  KeySource source{mla_run_keys(paged.pages) < kLeastRunKeys ? kSmallPages : kPagedKeys};
  if (problem.k.dtype == kE4M3) source = {kSmallPages, kLatentFp8Cache};
  if (problem.indices.present()) source.layout = kIndexedKeys;
  return {problem.q.dtype, problem.head_dim, problem.v_head_dim, problem.absorbed(), source, score_kind(problem)};
}

// The rows that share their keys in most sequences.
int64_t likely_rows(const Attention& problem) {
  const int queries =
      problem.indices.present() ? 1 : max(problem.q_tokens / (problem.packed() ? max(problem.batch, 1) : 1), 1);
  return int64_t{queries} * (problem.heads / problem.kv_heads);
}

// The CTAs of a worker read the same keys at the same time, so HBM sees them once. Few of them may lack rows.
int worker_ctas_for(int64_t rows, int sms) {
  const int64_t needed = ceil_div<int64_t>(rows, kMlaRows);
  int ctas = static_cast<int>(min<int64_t>(needed, min(kMostWorkerCtas, sms)));
  while (8 * round_up<int64_t>(needed, ctas) > 9 * needed || 8 * (sms % ctas) > sms) --ctas;
  return ctas;
}

void check_count(double count, const char* what) {
  if (count < 0x1p30) return;
  refuse({"batch, heads and length together make ", int64_t(count), " ", what,
          "; absorbed MLA on a GPU takes fewer than ", 1 << 30, " in a call"},
         ONCHIP_UNSUPPORTED);
}

// Returns the rows of partial results.
int64_t allow_fixed_cuts(MlaPlan& plan, const Attention& problem) {
  MlaWork& work = plan.work;
  const int keys = work.indexed() ? work.top_k : work.sequences.tokens.keys;
  work.fixed_queries = min(kFixedMlaQueries, problem.q_tokens);
  work.least_fixed_blocks = kLeastFixedMlaKeys / kMlaKeys;
  work.fixed_parts = clamped(ceil_div(keys, kLeastFixedMlaKeys), 1, kFixedMlaParts);
  if (problem.batch == 0 || (!problem.packed() && problem.q_tokens > kFixedMlaQueries)) work.fixed_parts = 1;
  if (work.fixed_parts == 1) return 0;
  const int64_t rows = min(int64_t{problem.batch} * work.fixed_queries * problem.heads, query_rows(problem));
  check_count(double(problem.batch) * work.fixed_queries * problem.heads * work.fixed_parts, "rows of partial results");
  work.slot_rows = static_cast<int>(rows);
  plan.lists = problem.batch * work.fixed_lists();
  return rows * work.fixed_parts;
}

int64_t allow_stream_k_cuts(MlaPlan& plan, const Attention& problem) {
  MlaWork& work = plan.work;
  work.slot_rows = min(work.tile_rows.value(), (work.indexed() ? 1 : problem.q_tokens) * work.group_heads.value());
  plan.lists = 2 * work.workers;
  return int64_t{plan.lists} * work.slot_rows;
}

}  // namespace

bool has_mla_kernel(const Attention& problem, const Arch& arch) {
  return arch.wgmma && problem.absorbed() && !problem.mask.present() && !problem.bias.present() &&
         !problem.has_functions() && !(problem.tree_mask.present() && problem.indices.present()) &&
         problem.dropout == 0;
}

bool has_mla_kernel(const Paged& paged, const Arch& arch) {
  const Attention& problem = paged.attention;
  const TokenFormat& format = paged.format;
  const bool holds_v_alone = problem.head_dim - format.rope_dim == problem.v_head_dim;
  const bool has_latent_scales =
      format.k_blocks.scales.dtype == kFloat32 && format.k_blocks.channels == MlaConfig::kScaledChannels;
  return has_mla_kernel(problem, arch) &&
         (problem.k.dtype == kE4M3 ? holds_v_alone && has_latent_scales : holds_v_alone || format.rope_dim == 0);
}

bool can_decode_tall(const Paged& paged, const Arch& arch) {
  const Attention& problem = paged.attention;
  const bool has_dims = problem.head_dim == kTallHeadDim && problem.v_head_dim == kTallHeadDim;
  const bool suits_tma =
      element_bytes(problem.k.dtype) > 1 && paged.format.rope_dim == 0 && mla_run_keys(paged.pages) >= kLeastRunKeys;
  return arch.wgmma && is_usual(problem) && has_dims && suits_tma && !problem.deterministic && !problem.has_functions();
}

Paged as_one_page_each(const Attention& problem) {
  Paged paged;
  paged.attention = problem;
  paged.pages.count = problem.kv_tokens > 0 ? problem.tensor_batch() : 0;
  paged.pages.capacity = problem.kv_tokens;
  paged.pages.size = Divisor(max(problem.kv_tokens, 1));
  return paged;
}

std::vector<MlaConfig> mla_configs(const Paged& paged) {
  std::vector configs{mla_config(paged)};
  if (configs[0].v_in_k && !configs[0].source.gathered()) configs.emplace_back(mla_config(paged)).cluster = 2;
  return configs;
}

MlaPlan plan_mla(const Paged& paged, const Sequences& sequences, const Machine& machine, Arena& arena) {
  const Attention& problem = paged.attention;
  MlaPlan plan;
  plan.config = mla_config(paged);
  if (query_rows(problem) == 0) return plan;
  check_count(double(problem.q_tokens) * problem.heads, "rows in a sequence");

  const bool is_tall_decode = !plan.config.v_in_k;
  const int64_t rows = is_tall_decode ? min<int64_t>(likely_rows(problem), kMlaRows) : likely_rows(problem);
  const int ctas = tuned("worker_ctas", worker_ctas_for(rows, machine.sms));
  const int cta_rows = static_cast<int>(min<int64_t>(rows, kMlaRows));
  if (!plan.config.source.gathered() && ctas % 2 == 0) plan.config.cluster = tuned("cluster", 2);
  plan.work = {.sequences = sequences,
               .visibility = problem.visibility,
               .top_k = problem.indices.present() ? problem.top_k : -1,
               .most_queries = is_tall_decode ? kMlaRows / (problem.heads / problem.kv_heads) : kMaxTokens,
               .kv_heads = problem.kv_heads,
               .group_heads = Divisor(problem.heads / problem.kv_heads),
               .worker_ctas = Divisor(ctas),
               .tile_rows = Divisor(ctas * kMlaRows),
               .workers = machine.sms / ctas,
               .late_workers = machine.sms / ctas / 16,
               // Writing and reading two float32 parts of 8 rows moves about as many bytes as a block of keys. CTAs
               // that share their keys take half as long over a block.
               .cut_cost = tuned("cut_cost", (2 + cta_rows / 8) * min(ctas, 2)),
               .least_cost = tuned("least_cost", plan.config.stages()),
               .spare_eighths = tuned("spare", rows <= kMlaRows && !plan.config.source.gathered() ? 4 : 0)};
  plan.combine_threads = is_tall_decode ? 128 : 256;
  plan.blocks = plan.work.workers * ctas;
  plan.run_keys = mla_run_keys(paged.pages);
  plan.read_once =
      tuned("read_once", ctas == plan.config.cluster && rows <= plan.work.tile_rows.value() && !paged.share_prefixes);
  const bool waits_for_hbm = plan.read_once && ctas == 1;
  plan.prefetched_blocks = tuned("prefetched", waits_for_hbm ? 3 : 2);
  plan.paced = tuned("paced", waits_for_hbm && plan.config.stages() * plan.config.stage_bytes() > kUnpacedRingBytes);

  const int64_t partial_rows =
      problem.deterministic ? allow_fixed_cuts(plan, problem) : allow_stream_k_cuts(plan, problem);
  plan.lists_at = arena.take(problem.deterministic ? 0 : sizeof(MlaPartList) * plan.lists);
  plan.softmaxes_at = arena.take(sizeof(PartSoftmax) * partial_rows);
  plan.sums_at = arena.take(sizeof(float) * partial_rows * problem.v_head_dim);
  return plan;
}

}  // namespace onchip::plan
