#include "gpu/plan/cost.hpp"

#include <algorithm>
#include <cmath>

#include "core/error.hpp"
#include "gpu/plan/backward_plan.hpp"
#include "gpu/plan/forward_call.hpp"
#include "gpu/plan/forward_tiles.hpp"
#include "gpu/plan/paged_plan.hpp"
#include "gpu/plan/schedule_walk.hpp"

namespace onchip::plan {
namespace {

// Fitted to an H100; tools/compare_predictions.py shows how well they hold. Shares are of the datasheet's rates.
constexpr double kHbmShare = 0.91;
constexpr double kLaunchSeconds = 3.5e-6;              // of each kernel: to start, fill its pipeline and drain it
constexpr double kNarrowForwardShare = 0.66;           // at head dim 64
constexpr double kWideForwardShare = 0.87;             // from head dim 128
constexpr double kWideEightBitShare = 0.75;            // at head dim 256
constexpr double kPagesSlowdown[] = {1.08, 1.6, 2.2};  // by TMA; gathered; gathered and converted from FP8
constexpr double kBackwardShare = 0.66;
constexpr double kDecodeShare = 0.5;
// To start and finish a tile, for each channel of each token that it keeps.
constexpr double kForwardChannelSeconds = 50e-12;
constexpr double kBackwardChannelSeconds = 120e-12;

constexpr int kScoreBytes = 2;

double hbm_seconds(double bytes, const RatedMachine& gpu) { return bytes / (kHbmShare * gpu.bytes_per_second); }

double all_heads(const Attention& problem) { return double(problem.batch) * problem.heads; }

double input_bytes(const Attention& problem, const View& view) {
  return problem.eight_bits() ? 1 : element_bytes(view.dtype);
}

double key_and_value_bytes(const Attention& problem) {
  return input_bytes(problem, problem.k) * (problem.head_dim + problem.v_head_dim);
}

double query_and_result_bytes(const Attention& problem) {
  const double row = input_bytes(problem, problem.q) * problem.head_dim +
                     element_bytes(problem.out.dtype) * problem.v_head_dim + (problem.lse.present() ? 4 : 0);
  return row * double(query_rows(problem));
}

int seen_keys(const Attention& problem, Lengths lengths) {
  return problem.visibility.keys_of_any({0, lengths.queries}, lengths).size();
}

// What holds for any plan of a forward pass. `key_bytes` are those of a key and its value.
onchip_explanation forward_totals(const Attention& problem, Lengths lengths, double key_bytes) {
  onchip_explanation cost{};
  const double scores = all_heads(problem) * visible_scores(problem.visibility, lengths);
  cost.flops = 2 * scores * (problem.head_dim + problem.v_head_dim);
  cost.streamed_bytes = key_bytes * seen_keys(problem, lengths);
  cost.least_hbm_bytes = query_and_result_bytes(problem) + cost.streamed_bytes * problem.batch * problem.kv_heads;
  // The scores are written and read, and so is P.
  cost.unfused_hbm_bytes = cost.least_hbm_bytes + 4 * kScoreBytes * all_heads(problem) * lengths.queries * lengths.keys;
  return cost;
}

// `filled_flops` is the part of `computed_flops` that is not padding.
void set_waste(onchip_explanation& cost, double computed_flops, double filled_flops) {
  if (computed_flops == 0) return;
  cost.padded_waste = 1 - filled_flops / computed_flops;
  cost.masked_waste = std::max(filled_flops - cost.flops, 0.0) / computed_flops;
}

void set_waves(onchip_explanation& cost, const Schedule& schedule, const Walk& walked, const Machine& machine) {
  cost.splits = schedule.splits;
  cost.tiles = schedule.grid.order.size();
  cost.waves = double(cost.tiles) / machine.sms;
  cost.last_wave_waste = 1 - walked.busy / walked.span;
  cost.fits_l2 = stays_in_l2(cost.streamed_bytes, machine) ? 1 : 0;
}

[[noreturn]] void refuse_unmodelled() {
  refuse(
      {"the cost model has no head dims over ", kWidestUsualHead,
       ", indices, tree masks, block scales or k_rope_cache, and no short prefill from an int8 cache or with k_offset"},
      ONCHIP_UNSUPPORTED);
}

// The softmax takes as long at any head dim, so the tensor cores wait for it under narrow heads and in 8 bits.
double forward_score_seconds(const Attention& problem, const ForwardConfig& config, const RatedMachine& gpu) {
  const bool eight_bits = config.eight_bits.present();
  const double width = (config.depth + config.v_columns()) / (eight_bits ? 2.0 : 1.0);
  const double least_width = eight_bits ? 92 : 128;  // 8 bits take no exponential
  const double wide_share = eight_bits ? kWideEightBitShare : kWideForwardShare;
  const double share = std::lerp(kNarrowForwardShare, wide_share, std::clamp(width / 128 - 1, 0.0, 1.0));
  double speed = 1, best_speed = 1;
  const ForwardFamily family(problem, *gpu.machine.arch, config.source);
  for (const ForwardChoice& choice : family.members()) {
    if (choice.kernel.hopper().tiling == config.tiling) speed = choice.speed;
    best_speed = std::max(best_speed, choice.speed);
  }
  const KeySource& source = config.source;
  if (source.paged()) speed /= kPagesSlowdown[int{source.gathered()} + int{source.eight_bit_cache()}];
  return 2 * std::max(width, least_width) / (gpu.sm_flops * share) * best_speed / speed;
}

onchip_explanation explain_forward(const Attention& problem, Lengths lengths, double key_bytes, const ForwardPlan& plan,
                                   const RatedMachine& gpu) {
  if (!plan.kernel.is_hopper()) refuse_unmodelled();
  const ForwardConfig& config = plan.kernel.hopper();
  onchip_explanation cost = forward_totals(problem, lengths, key_bytes);
  cost.kernel = "forward";
  cost.tile_rows = config.tiling.rows();
  cost.tile_keys = config.tiling.keys;
  cost.packed_heads = plan.work.gqa_heads;
  cost.shared_bytes = config.shared_bytes();
  cost.registers = config.consumer_registers();

  const Schedule schedule{plan.work.grid, problem.visibility, lengths, plan.work.splits.value(),
                          [&](const WorkItem& item) {
                            ForwardTile tile;
                            plan.work.describe(tile, item);
                            return tile.blocks;
                          }};
  const int width = config.depth + config.v_columns();
  const double block_seconds = cost.tile_rows * cost.tile_keys * forward_score_seconds(problem, config, gpu);
  const Walk walked = walk(schedule, cost.tile_rows * width * kForwardChannelSeconds / block_seconds, gpu.machine);
  set_waves(cost, schedule, walked, gpu.machine);
  const int used_rows = plan.work.tile_tokens() * cost.packed_heads;
  set_waste(cost, 2 * walked.blocks * cost.tile_rows * cost.tile_keys * width,
            2 * walked.filled_blocks * used_rows * cost.tile_keys * (problem.head_dim + problem.v_head_dim));

  cost.hbm_bytes = query_and_result_bytes(problem) + key_bytes * fetched_tokens(schedule, key_bytes, gpu.machine);
  cost.seconds = kLaunchSeconds + std::max(walked.span * block_seconds, hbm_seconds(cost.hbm_bytes, gpu));
  if (cost.splits > 1) {
    const double parts = 4.0 * cost.splits * double(query_rows(problem)) * problem.v_head_dim;
    if (!stays_in_l2(parts, gpu.machine)) cost.hbm_bytes += 2 * parts;
    cost.seconds += kLaunchSeconds + hbm_seconds(parts, gpu);
  }
  return cost;
}

// The tile and the splits stay those of the body.
onchip_explanation with_tail(onchip_explanation cost, const onchip_explanation& tail, const onchip_explanation& whole) {
  const double tail_share = tail.seconds / (cost.seconds + tail.seconds);
  for (const auto waste : {&onchip_explanation::padded_waste, &onchip_explanation::last_wave_waste}) {
    cost.*waste = std::lerp(cost.*waste, tail.*waste, tail_share);
  }
  cost.flops = whole.flops;
  cost.least_hbm_bytes = whole.least_hbm_bytes;
  cost.unfused_hbm_bytes = whole.unfused_hbm_bytes;
  cost.hbm_bytes += tail.hbm_bytes;
  cost.seconds += tail.seconds;
  cost.tiles += tail.tiles;
  cost.waves += tail.waves;
  return cost;
}

// Under stream-K each worker takes an equal range of all steps, so all end together. Each key is read once.
onchip_explanation explain_decode(const Attention& problem, Lengths lengths, double key_bytes, const DecodePlan& plan,
                                  const RatedMachine& gpu) {
  const DecodeConfig& shape = plan.config;
  const DecodeWork& work = plan.work;
  onchip_explanation cost = forward_totals(problem, lengths, key_bytes);
  cost.kernel = "decode";
  cost.tile_rows = shape.head_warps * kDecodeWarpRows;
  cost.tile_keys = work.step_keys.value();
  cost.packed_heads = work.group_heads.value();
  cost.shared_bytes = shape.shared_bytes();
  cost.registers = kDecodeRegisters;
  cost.fits_l2 = stays_in_l2(cost.streamed_bytes, gpu.machine) ? 1 : 0;

  const int steps = work.step_keys.ceil(seen_keys(problem, lengths));
  const double all_steps = double(problem.batch) * work.sets * (steps + 1);
  const double range = std::ceil(all_steps / work.workers.value());
  const int heads_at_once = gpu.machine.sms * shape.warps / shape.head_warps;
  cost.splits = static_cast<int>(std::ceil(steps / range));
  cost.tiles = static_cast<int64_t>(std::ceil(all_steps / range)) * work.worker_heads.value();
  cost.waves = double(cost.tiles) / heads_at_once;
  cost.last_wave_waste = 1 - all_steps * work.worker_heads.value() / (range * heads_at_once);

  const double keys = double(problem.batch) * problem.kv_heads * steps * cost.tile_keys;
  const double computed = 2 * keys * cost.tile_rows * (shape.padded(shape.head_dim) + shape.padded(shape.v_dim));
  set_waste(cost, computed, 2 * keys * work.head_rows() * (shape.head_dim + shape.v_dim));
  cost.hbm_bytes = cost.least_hbm_bytes;
  const double flops_per_second = kDecodeShare * gpu.sm_flops * gpu.machine.sms;
  cost.seconds = 2 * kLaunchSeconds + std::max(computed / flops_per_second, hbm_seconds(cost.hbm_bytes, gpu));
  return cost;
}

// Whole tiles for each worker or, if they would load the workers too unevenly, stream-K.
onchip_explanation explain_tall_decode(const Attention& problem, Lengths lengths, double key_bytes, const MlaPlan& plan,
                                       const RatedMachine& gpu) {
  onchip_explanation cost = forward_totals(problem, lengths, key_bytes);
  cost.kernel = "decode";
  cost.tile_rows = kMlaRows;
  cost.tile_keys = kMlaKeys;
  cost.packed_heads = plan.work.group_heads.value();
  cost.shared_bytes = plan.config.shared_bytes();
  cost.registers = plan.config.score_registers();
  cost.fits_l2 = stays_in_l2(cost.streamed_bytes, gpu.machine) ? 1 : 0;

  const int blocks = ceil_div(seen_keys(problem, lengths), kMlaKeys), each = blocks + MlaWork::kStartCost;
  const int64_t units = int64_t{problem.batch} * problem.kv_heads, workers = plan.work.workers;
  const MlaLayout layout = plan.work.layout({units, units * each, each});
  const int64_t range = layout.counts_units ? ceil_div(units, workers) * each : layout.per_worker;
  cost.splits = static_cast<int>(ceil_div<int64_t>(each, range));
  cost.tiles = layout.counts_units ? units : ceil_div(layout.length, range);
  cost.waves = double(cost.tiles) / double(workers);
  cost.last_wave_waste = 1 - double(units * each) / double(range * workers);

  const double row_flops = 2 * double(units * blocks) * kMlaKeys * (problem.head_dim + problem.v_head_dim);
  set_waste(cost, row_flops * kMlaRows, row_flops * lengths.queries * cost.packed_heads);
  cost.hbm_bytes = cost.least_hbm_bytes;
  cost.seconds = 2 * kLaunchSeconds + hbm_seconds(cost.hbm_bytes, gpu);
  return cost;
}

// The copy is one more pass over the keys, which the forward kernel then reads in 16 bits.
onchip_explanation explain_unpaged(const Attention& problem, Lengths lengths, double key_bytes, const ForwardPlan& plan,
                                   const RatedMachine& gpu) {
  const double copy_bytes = 2.0 * (problem.head_dim + problem.v_head_dim);
  const double moved = (key_bytes + copy_bytes) * seen_keys(problem, lengths) * problem.batch * problem.kv_heads;
  const onchip_explanation whole = forward_totals(problem, lengths, key_bytes);
  onchip_explanation cost = explain_forward(problem, lengths, copy_bytes, plan, gpu);
  cost.least_hbm_bytes = whole.least_hbm_bytes;
  cost.unfused_hbm_bytes = whole.unfused_hbm_bytes;
  cost.hbm_bytes += moved;
  cost.seconds += kLaunchSeconds + hbm_seconds(moved, gpu);
  return cost;
}

// The channels of all products of a pass. Each computes S; a pass for the keys adds dP, dQ and dK; one for the values,
// dV.
int product_channels(const BackwardConfig& pass, int qk_channels, int v_channels) {
  return qk_channels + (pass.for_keys ? v_channels + 2 * qk_channels : 0) + (pass.for_values ? v_channels : 0);
}

struct PassCost {
  Schedule schedule;
  Walk walked;
  double seconds = 0;
};

PassCost walk_pass(const Attention& problem, const BackwardWork& work, const BackwardConfig& pass,
                   const RatedMachine& gpu) {
  const Schedule schedule{work.grid, problem.visibility, typical_lengths(problem), work.splits.value(),
                          [work](const WorkItem& item) {
                            BackwardTile tile;
                            work.describe(tile, item);
                            return tile.blocks;
                          }};
  const double block_flops =
      2.0 * work.tile_heads * pass.tiling.rows * kBackwardKeys * product_channels(pass, pass.depth(), pass.v_columns());
  const double block_seconds = block_flops / (kBackwardShare * gpu.sm_flops);
  const int gradient_channels = (pass.for_keys ? pass.depth() : 0) + (pass.for_values ? pass.v_columns() : 0);
  const double tile_seconds = kBackwardKeys * gradient_channels * kBackwardChannelSeconds;
  const Walk walked = walk(schedule, tile_seconds / block_seconds, gpu.machine);
  return {schedule, walked, kLaunchSeconds + walked.span * block_seconds};
}

}  // namespace

onchip_explanation explain(const Attention& problem, const RatedMachine& gpu) {
  const auto of = [&](const ForwardLaunch& part) {
    return explain_forward(part.problem, typical_lengths(part.problem), key_and_value_bytes(problem), part.plan, gpu);
  };
  const ForwardCall call = plan_forward_call(problem, gpu.machine);
  if (!call.tail) return of(call.body);
  return with_tail(of(call.body), of(*call.tail),
                   forward_totals(problem, typical_lengths(problem), key_and_value_bytes(problem)));
}

onchip_explanation explain(const Paged& problem, const RatedMachine& gpu) {
  const Attention& attention = problem.attention;
  const PagedPlan plan = plan_paged(problem, gpu.machine);
  const Lengths lengths{attention.q_tokens, attention.max_kv_len};
  const double key_bytes = key_and_value_bytes(attention) + (problem.scales.dynamic ? 2 * 4 : 0);
  if (problem.format.k_blocks.channels > 0 || attention.tree_mask.present()) refuse_unmodelled();
  if (plan.unpaged) return explain_unpaged(attention, lengths, key_bytes, plan.unpaged->forward, gpu);
  if (plan.tall_decode.blocks > 0) return explain_tall_decode(attention, lengths, key_bytes, plan.tall_decode, gpu);
  return plan.decode.blocks > 0 ? explain_decode(attention, lengths, key_bytes, plan.decode, gpu)
                                : explain_forward(attention, lengths, key_bytes, plan.prefill, gpu);
}

onchip_explanation explain(const Backward& problem, const RatedMachine& gpu) {
  const Attention& forward = problem.forward;
  if (!is_usual(forward)) refuse_unmodelled();
  const BackwardPlan plan = plan_backward(problem, gpu.machine);
  const BackwardConfig& main = plan.passes.main;
  const Lengths lengths = typical_lengths(forward);
  const int dim = forward.head_dim, v_dim = forward.v_head_dim;
  const auto rows = double(query_rows(forward));
  const double key_bytes = key_and_value_bytes(forward);

  onchip_explanation cost{};
  cost.flops = 2 * all_heads(forward) * visible_scores(forward.visibility, lengths) * (3 * dim + 2 * v_dim);
  cost.least_hbm_bytes = query_and_result_bytes(forward) + key_bytes * (rows + 2 * double(key_rows(forward)));
  // P is read twice, dP is written and read, and dS is written and read twice.
  cost.unfused_hbm_bytes = cost.least_hbm_bytes + 7 * kScoreBytes * rows * lengths.keys;
  cost.kernel = "backward";
  cost.tile_rows = main.tiling.rows;
  cost.tile_keys = kBackwardKeys;
  cost.packed_heads = 1;
  cost.shared_bytes = main.shared_bytes();
  cost.registers = main.consumer_registers();

  const int group = forward.heads / forward.kv_heads;
  const double query_bytes = group * (key_bytes + 4 * dim);
  cost.streamed_bytes = query_bytes * lengths.queries;
  const PassCost pass = walk_pass(forward, plan.work, main, gpu);
  set_waves(cost, pass.schedule, pass.walked, gpu.machine);
  const double block = 2.0 * plan.work.tile_heads * cost.tile_rows * cost.tile_keys;
  set_waste(cost, block * pass.walked.blocks * (3 * main.depth() + 2 * main.v_columns()),
            block * pass.walked.filled_blocks * (3 * dim + 2 * v_dim));

  // The preprocess reads out and d_out. The postprocess rounds the sums of d_q and adds up any splits.
  const double parts = cost.splits > 1 ? 2 * key_bytes * cost.splits * double(key_rows(forward)) : 0;
  const double around = rows * (4 * v_dim + 6 * dim) + parts;
  double inside = query_bytes * fetched_tokens(pass.schedule, query_bytes, gpu.machine) +
                  2 * key_bytes * double(key_rows(forward)) + parts;
  double seconds = pass.seconds;
  if (const auto& values = plan.passes.values) {
    const PassCost second = walk_pass(forward, plan.work_of(*values), *values, gpu);
    inside += group * key_bytes * fetched_tokens(second.schedule, group * key_bytes, gpu.machine) +
              2.0 * dim * double(key_rows(forward));
    seconds += second.seconds;
  }
  cost.hbm_bytes = around + inside;
  cost.seconds = 2 * kLaunchSeconds + hbm_seconds(around, gpu) + std::max(seconds, hbm_seconds(inside, gpu));
  return cost;
}

}  // namespace onchip::plan
