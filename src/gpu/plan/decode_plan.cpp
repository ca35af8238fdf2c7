#include "gpu/plan/decode_plan.hpp"

#include <string>

#include "core/error.hpp"
#include "gpu/plan/tuning.hpp"

namespace onchip::plan {
namespace {

constexpr int kMostRows = 4 * kDecodeWarpRows;
constexpr int kStaticSharedBytes = 5 * 1024;  // that the kernel declares itself

constexpr int kBytesUnderWay = 64 * 1024;
constexpr int kSpeculated = 4;

// A deterministic sequence has at most this many parts, of at least this many keys.
constexpr int kFixedParts = 32;
constexpr int kLeastFixedKeys = 256;

// The queries that a team should have room for. Where nothing tells, or the batch must not matter: a few speculated.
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

int worker_heads_for(int kv_heads, int head_streams) {
  int heads = min(8, head_streams);
  while (kv_heads % heads != 0) --heads;
  return heads;
}

// Spreads the merge over as many warps as fit beside a decode kernel: first row by row, then within rows.
void spread_combine(DecodePlan& plan, const Attention& problem, const Machine& machine) {
  constexpr int kBesideDecode = DecodeCombineParams::kMostBlocks / 2;
  const int rows = problem.packed() ? plan.work.group_heads.value() : plan.work.head_rows();
  const int64_t head_streams = int64_t{problem.batch} * problem.kv_heads;
  // Each row that a warp takes in turn costs a trip to L2, so many rows are worth the whole multiprocessor.
  const int64_t wanted = head_streams * rows / DecodeCombineParams::kWarps / machine.sms;
  const int64_t blocks = clamped<int64_t>(wanted, kBesideDecode, DecodeCombineParams::kMostBlocks);
  const int64_t most = blocks * DecodeCombineParams::kWarps * machine.sms;
  const auto warps = [&](int lanes) { return head_streams * ceil_div(problem.v_head_dim, 4 * lanes); };
  if (problem.deterministic) plan.part_lanes = 16;  // it sets the order of the sum
  plan.row_warps = static_cast<int>(clamped<int64_t>(most / warps(plan.part_lanes), 1, rows));
  while (!problem.deterministic && plan.part_lanes > 2 && warps(plan.part_lanes / 2) * rows <= most)
    plan.part_lanes /= 2;
}

// The kernels count steps, and the merge's warps, in 32 bits.
void check_counts(const DecodeWork& work, const Attention& problem) {
  constexpr double kMost = 1 << 30;
  const double steps = double(problem.batch) * work.sets * (work.step_keys.ceil(work.sequences.tokens.keys) + 1);
  if (steps < kMost && 16.0 * problem.batch * work.most_queries * problem.heads < kMost) return;
  throw Failure(ONCHIP_UNSUPPORTED, std::to_string(problem.batch) + " sequences with room for " +
                                        std::to_string(work.sequences.tokens.keys) +
                                        " tokens each are too many for one call; pass fewer, or a narrower page_table");
}

}  // namespace

CacheFormat cache_format(const Paged& problem) {
  if (problem.attention.k.dtype != kE4M3) return kPlainCache;
  return problem.scales.dynamic ? kDynamicFp8Cache : kStaticFp8Cache;
}

DecodeConfig decode_config(const Paged& problem, int head_warps, const Arch& arch) {
  const Attention& call = problem.attention;
  DecodeConfig shape{
      call.q.dtype, {kPagedKeys, cache_format(problem)}, score_kind(call), call.head_dim, call.v_head_dim, head_warps};
  // Four warps keep up with the memory, unless keys are small or several of them have to see each key.
  shape.warps = tuned("warps", shape.key_bytes() <= (head_warps > 1 ? 512 : 256) ? 8 : 4);
  if (shape.shared_bytes() + kStaticSharedBytes > arch.shared_bytes || shape.v_dim > 192) shape.warp_keys = 16;
  shape.warp_keys = tuned("warp_keys", shape.warp_keys);
  // More keys under way than hide the latency only make the head_streams finish further apart.
  shape.stages = tuned("stages", clamped(1 + kBytesUnderWay / (shape.warps * shape.bytes_of(shape.warp_keys)), 2, 4));
  return shape;
}

DecodePlan plan_decode(const Paged& paged, const Sequences& sequences, const Machine& machine, Arena& arena) {
  const Attention& problem = paged.attention;
  const int group = problem.heads / problem.kv_heads;
  DecodePlan plan;
  plan.config = decode_config(paged, head_warps_for(int64_t{likely_queries(problem, group)} * group), *machine.arch);
  int most_queries = plan.config.head_warps * kDecodeWarpRows / group;
  if (problem.deterministic) most_queries = min(most_queries, kSpeculated);  // each costs many parts' room
  plan.work.sequences = sequences;  // the merge checks the long ones even if none is short
  plan.work.visibility = problem.visibility;
  if (problem.batch == 0 || most_queries < (problem.packed() ? 1 : problem.q_tokens)) return plan;

  const int cta_heads = plan.config.warps / plan.config.head_warps;
  const int head_streams = machine.sms * cta_heads;
  const int worker_heads = worker_heads_for(problem.kv_heads, head_streams);
  const int step_keys = plan.config.head_warps * plan.config.warp_keys;
  plan.work = {.sequences = sequences,
               .visibility = problem.visibility,
               .most_queries = min(most_queries, problem.q_tokens),
               .group_heads = Divisor(group),
               .worker_heads = Divisor(worker_heads),
               .sets = problem.kv_heads / worker_heads,
               .workers = Divisor(head_streams / worker_heads),
               .step_keys = Divisor(step_keys),
               .fixed_parts = problem.deterministic
                                  ? clamped(ceil_div(sequences.tokens.keys, kLeastFixedKeys), 1, kFixedParts)
                                  : 0,
               .least_fixed_steps = kLeastFixedKeys / step_keys};
  check_counts(plan.work, problem);
  plan.blocks = ceil_div(head_streams / worker_heads * worker_heads, cta_heads);
  // Rows of one line are too short for HBM to serve well one by one; for longer ones the barrier only costs.
  plan.lockstep = plan.config.key_bytes() <= 256 && worker_heads % cta_heads == 0;
  spread_combine(plan, problem, machine);

  const size_t rows = plan.work.slots() * worker_heads * plan.work.head_rows();
  plan.lists_at = arena.take(sizeof(PartList) * problem.batch * plan.work.sets);
  plan.weights_at = arena.take(sizeof(PartSoftmax) * rows);
  plan.sums_at = arena.take(sizeof(float) * rows * plan.config.padded(problem.v_head_dim));
  return plan;
}

}  // namespace onchip::plan
