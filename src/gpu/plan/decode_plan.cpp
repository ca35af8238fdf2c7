#include "gpu/plan/decode_plan.hpp"

#include "core/error.hpp"
#include "gpu/plan/tuning.hpp"

namespace onchip::plan {
namespace {

constexpr int kMostRows = 4 * kDecodeWarpRows;
constexpr int kStaticSharedBytes = 3 * 1024;  // that the kernel declares itself

constexpr int kBytesInFlight = 64 * 1024;
constexpr int kSpeculated = 4;

// A deterministic sequence has at most this many parts, of at least this many keys.
constexpr int kFixedParts = 32;
constexpr int kLeastFixedKeys = 256;

// How many queries of a sequence the kernel should have room for. If the shapes do not tell, or the choice must not
// depend on the batch, it is enough for a step of speculative decoding.
int likely_queries(const Attention& problem, int group) {
  if (problem.deterministic) return kSpeculated;
  if (problem.packed() && problem.q_tokens <= problem.batch) return 1;
  return !problem.packed() || problem.max_q_len <= kMostRows / group ? problem.max_q_len : kSpeculated;
}

int head_warps_for(int64_t rows) {
  for (const int warps : kHeadWarpCounts) {
    if (rows <= int64_t{warps} * kDecodeWarpRows) return warps;
  }
  return kMostRows / kDecodeWarpRows;
}

int worker_heads_for(int kv_heads, int heads_at_once) {
  int heads = min(8, heads_at_once);
  while (kv_heads % heads != 0) --heads;
  return heads;
}

// Spreads the combine kernel over as many warps as fit beside a decode kernel: first row by row, then within rows.
void spread_combine(DecodePlan& plan, const Attention& problem, const Machine& machine) {
  constexpr int kBesideDecode = DecodeCombineParams::kMostCtas / 2;
  const int rows = problem.packed() ? plan.work.group_heads.value() : plan.work.head_rows();
  const int64_t all_heads = int64_t{problem.batch} * problem.kv_heads;
  // Each row that a warp takes in turn costs a trip to L2, so many rows are worth the whole SM.
  const int64_t wanted = all_heads * rows / DecodeCombineParams::kWarps / machine.sms;
  const int64_t blocks = clamped<int64_t>(wanted, kBesideDecode, DecodeCombineParams::kMostCtas);
  const int64_t most = blocks * DecodeCombineParams::kWarps * machine.sms;
  const auto warps = [&](int lanes) { return all_heads * ceil_div(problem.v_head_dim, 4 * lanes); };
  if (problem.deterministic) plan.part_lanes = 16;  // fixed, because it sets the order of the sum
  plan.row_warps = static_cast<int>(clamped<int64_t>(most / warps(plan.part_lanes), 1, rows));
  while (!problem.deterministic && plan.part_lanes > 2 && warps(plan.part_lanes / 2) * rows <= most)
    plan.part_lanes /= 2;
}

// The kernels count steps, and the combine kernel's warps, in 32 bits.
void check_counts(const DecodeWork& work, const Attention& problem) {
  constexpr double kMost = 1 << 30;
  const double steps = double(problem.batch) * work.sets * (work.step_keys.ceil(work.sequences.tokens.keys) + 1);
  if (steps < kMost && 16.0 * problem.batch * work.most_queries * problem.heads < kMost) return;
  refuse({problem.batch, " sequences with room for ", work.sequences.tokens.keys,
          " tokens each are too many for one call; pass fewer, or a narrower page_table"},
         ONCHIP_UNSUPPORTED);
}

}  // namespace

CacheFormat cache_format(const Paged& problem) {
  if (problem.attention.k.dtype == kInt8) return kInt8Cache;
  if (problem.attention.k.dtype != kE4M3) return kPlainCache;
  if (problem.format.k_blocks.channels > 0) return kMicroscaledCache;
  return problem.scales.dynamic ? kDynamicFp8Cache : kStaticFp8Cache;
}

bool is_decodable(const Paged& problem) {
  return is_usual(problem.attention) && problem.format.k_blocks.channels == 0 && problem.format.rope_dim == 0 &&
         !problem.attention.has_functions();
}

std::optional<DecodeConfig> decode_config(const Paged& problem, int head_warps, const Arch& arch) {
  const Attention& call = problem.attention;
  const KeySource source{kPagedKeys, cache_format(problem), 0, problem.format.k_offset.present()};
  DecodeConfig config{call.q.dtype, source, score_kind(call), call.head_dim, call.v_head_dim, head_warps};
  // Four warps keep up with the memory, unless keys are small or several of them have to see each key.
  config.warps = tuned("warps", config.key_bytes() <= (head_warps > 1 ? 512 : 256) ? 8 : 4);
  const auto fits = [&] { return config.shared_bytes() + kStaticSharedBytes <= arch.shared_bytes; };
  if (!fits() || config.v_dim > 192) config.warp_keys = 16;
  while (!fits() && config.warps > head_warps) config.warps /= 2;
  config.warp_keys = tuned("warp_keys", config.warp_keys);
  // Stages beyond those that hide the latency only make the workers finish further apart.
  config.stages =
      tuned("stages", clamped(1 + kBytesInFlight / (config.warps * config.bytes_of(config.warp_keys)), 2, 4));
  while (!fits() && config.stages > 2) --config.stages;
  return fits() ? std::optional(config) : std::nullopt;
}

DecodePlan plan_decode(const Paged& paged, const Sequences& sequences, const Machine& machine, Arena& arena) {
  const Attention& problem = paged.attention;
  const int group = problem.heads / problem.kv_heads;
  DecodePlan plan;
  plan.work.sequences = sequences;  // the combine kernel checks prefill's pages even if nothing decodes
  plan.work.visibility = problem.visibility;
  if (!is_decodable(paged)) return plan;
  std::optional<DecodeConfig> config;
  for (int warps = head_warps_for(int64_t{likely_queries(problem, group)} * group); !config; warps /= 2) {
    config = decode_config(paged, warps, *machine.arch);
  }
  plan.config = *config;
  int most_queries = plan.config.head_warps * kDecodeWarpRows / group;
  if (problem.deterministic) most_queries = min(most_queries, kSpeculated);  // each query takes workspace in every part
  if (problem.batch == 0 || most_queries < (problem.packed() ? 1 : problem.q_tokens)) return plan;

  const int cta_heads = plan.config.warps / plan.config.head_warps;
  const int heads_at_once = machine.sms * cta_heads;
  const int worker_heads = worker_heads_for(problem.kv_heads, heads_at_once);
  const int step_keys = plan.config.head_warps * plan.config.warp_keys;
  plan.work = {.sequences = sequences,
               .visibility = problem.visibility,
               .most_queries = min(most_queries, problem.q_tokens),
               .group_heads = Divisor(group),
               .worker_heads = Divisor(worker_heads),
               .sets = problem.kv_heads / worker_heads,
               .workers = Divisor(heads_at_once / worker_heads),
               .step_keys = Divisor(step_keys),
               .fixed_parts = problem.deterministic
                                  ? clamped(ceil_div(sequences.tokens.keys, kLeastFixedKeys), 1, kFixedParts)
                                  : 0,
               .least_fixed_steps = kLeastFixedKeys / step_keys};
  check_counts(plan.work, problem);
  plan.blocks = ceil_div(heads_at_once / worker_heads * worker_heads, cta_heads);
  // HBM serves rows of one cache line poorly unless a token's heads are read together. Longer rows need no such
  // barrier.
  plan.lockstep = plan.config.key_bytes() <= 256 && worker_heads % cta_heads == 0;
  spread_combine(plan, problem, machine);

  const size_t rows = plan.work.slots() * worker_heads * plan.work.head_rows();
  plan.lists_at = arena.take(sizeof(PartList) * problem.batch * plan.work.sets);
  plan.softmaxes_at = arena.take(sizeof(PartSoftmax) * rows);
  plan.sums_at = arena.take(sizeof(float) * rows * plan.config.padded(problem.v_head_dim));
  return plan;
}

}  // namespace onchip::plan
