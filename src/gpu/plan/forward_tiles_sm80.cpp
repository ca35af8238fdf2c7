// The table of forward tiles on mma.sync.
#include <optional>

#include "core/error.hpp"
#include "gpu/plan/common.hpp"
#include "gpu/plan/forward_tiles.hpp"
#include "gpu/plan/tuning.hpp"

namespace onchip::plan {
namespace {

constexpr int kWarpsPerSm = 8;  // each thread then has 255 registers
constexpr int kHeldColumns = 128;
constexpr int kReservedBytes = 1024;  // of an SM's shared memory, for each CTA

// A thread's registers for S, O and Q, and for the E4M3 of a block with its addresses and scales.
int held_registers(const sm80::ForwardConfig& config) {
  const auto [warps, warp_rows, keys, held_columns] = config.tiling;
  const int pieces = keys / warps / 4 * ceil_div(max(config.head_dim, config.v_dim), kSlabColumns);
  return warp_rows * (config.warp_columns() + keys + (config.eight_bits.present() ? 8 : 0)) / 32 + held_columns / 4 +
         (config.source.eight_bit_cache() ? 5 * pieces : 0);
}

int ctas_per_sm(const sm80::ForwardConfig& config, const Arch& arch) {
  const int by_memory = (arch.shared_bytes + kReservedBytes) / (config.shared_bytes() + kReservedBytes);
  return min(by_memory, kWarpsPerSm / config.tiling.warps);
}

// The widest block of keys with which an SM holds `busy_warps`. Of two such tilings it takes that with more CTAs, since
// one then computes while another waits at a barrier.
std::optional<sm80::ForwardConfig> fitted(sm80::ForwardConfig config, int warp_rows, Range keys, int busy_warps,
                                          int registers, const Arch& arch) {
  // A head whose warps cannot take 32 rows saves reads of shared memory, and room in it, by holding a part of Q.
  const bool may_hold = warp_rows == 16 && config.sharers() == 1 && config.head_dim > kHeldColumns &&
                        config.score.folded() && !config.score.dropout && !config.source.eight_bit_cache() &&
                        !config.eight_bits.present();
  const int held = may_hold ? kHeldColumns : 0;
  for (int block = keys.end; block >= keys.begin; block /= 2) {
    for (int warps = 4; warps <= kWarpsPerSm; warps *= 2) {
      config.tiling = {warps, warp_rows, block, held};
      if (block >= 4 * warps && held_registers(config) <= registers && ctas_per_sm(config, arch) * warps >= busy_warps)
        return config;
    }
  }
  return std::nullopt;
}

}  // namespace

void ForwardFamily::add_sm80(const Attention& problem, const Arch& arch, KeySource source) {
  if (source.paged()) source.layout = kSmallPages;
  if (problem.indices.present()) source.layout = kIndexedKeys;
  const sm80::ForwardConfig untiled{.dtype = forward_dtype(problem),
                                    .head_dim = problem.head_dim,
                                    .v_dim = problem.v_head_dim,
                                    .v_in_k = problem.v_in_k && problem.head_dim > kWidestUsualHead,
                                    .aligned_out = has_aligned_rows(problem.out, problem.v_head_dim, 8),
                                    .chunked = problem.visibility.chunk > 0,
                                    .source = source,
                                    .score = score_kind(problem),
                                    .tiling = {},
                                    .eight_bits = eight_bits_of(problem)};
  const auto add_member = [&](const sm80::ForwardConfig& config, double speed) {
    const ForwardKernel kernel{
        config, config.rows(), config.tiling.keys, config.threads(), ctas_per_sm(config, arch), config.aligned_out,
        source};
    members_.at(size_++) = {kernel, speed, 0};
  };
  const ScoreKind& score = untiled.score;
  const bool needs_many = source.eight_bit_cache() || score.bias != 0 || score.dropout || score.positional();
  const int registers = needs_many ? 176 : 192;  // with more in use, ptxas spills
  // In INT8, a block is one of the quantiser's or half of one.
  const int widest = tuned("keys", problem.eight_bits() ? kQuantizedBlockKeys : 64);
  const int narrowest = problem.eight_bits() ? kQuantizedBlockKeys / 2 : 16;
  std::optional<sm80::ForwardConfig> general = fitted(untiled, 16, {32, widest}, kWarpsPerSm, registers, arch);
  if (!general) general = fitted(untiled, 16, {narrowest, widest}, 4, registers, arch);
  if (!general) general = fitted(untiled, 16, {narrowest, narrowest}, 4, 255, arch);
  if (!general) {
    refuse({"head dims ", problem.head_dim, " and ", problem.v_head_dim, " need more than the ",
            arch.shared_bytes / 1024, " KB of shared memory of ", arch.name()},
           ONCHIP_UNSUPPORTED);
  }
  add_member(*general, 1);

  if (!is_usual(problem) || source.eight_bit_cache() || score.dropout || score.positional() || score.tree) return;
  const bool plain = score == ScoreKind{} && !source.paged() && !problem.eight_bits();
  if (const auto tall = fitted(untiled, 32, {32, plain ? tuned("keys", 128) : widest}, kWarpsPerSm, registers, arch))
    add_member(*tall, tuned("tall_percent", 115) / 100.0);
}

}  // namespace onchip::plan
