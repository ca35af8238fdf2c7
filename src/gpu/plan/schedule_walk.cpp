#include "gpu/plan/schedule_walk.hpp"

#include <algorithm>
#include <queue>
#include <vector>

namespace onchip::plan {
namespace {

constexpr int kMostTerms = 1 << 17;
// Earlier waves are taken to end together, since whoever is early draws the next tile.
constexpr int kReplayedWaves = 64;

// The sum of term(0) to term(count - 1). Past kMostTerms, evenly spaced terms stand for all.
template <typename Term>
double sum_over(int count, const Term& term) {
  const int samples = std::min(count, kMostTerms);
  const double step = double(count) / samples;
  double sum = 0;
  for (int sample = 0; sample < samples; ++sample) sum += step * term(static_cast<int>((sample + 0.5) * step));
  return sum;
}

// The tokens that the tiles of these ranks own: queries in the forward pass, keys in the backward pass. Both passes cut
// tiles from the end of a sequence, but rank them from opposite ends.
Range kept_tokens(const Schedule& schedule, Range ranks) {
  const WorkGrid& grid = schedule.grid;
  const int all = grid.ranks(schedule.lengths);
  ranks.end = std::min(ranks.end, all);
  if (grid.keeps_keys) ranks = {all - ranks.end, all - ranks.begin};
  const int end = grid.keeps_keys ? schedule.lengths.keys : schedule.lengths.queries;
  return {std::max(end - ranks.end * grid.tile_tokens.value(), 0), end - ranks.begin * grid.tile_tokens.value()};
}

// What one KV head's tiles stream, if `together` ranks at a time share a read.
double streamed_tokens(const Schedule& schedule, int together) {
  return sum_over(ceil_div(schedule.grid.ranks(schedule.lengths), together), [&](int group) {
    const Range kept = kept_tokens(schedule, {group * together, (group + 1) * together});
    return schedule.grid.keeps_keys ? schedule.visibility.rows_of_any(kept, schedule.lengths).size()
                                    : schedule.visibility.keys_of_any(kept, schedule.lengths).size();
  });
}

}  // namespace

Walk walk(const Schedule& schedule, double tile_cost, const Machine& machine) {
  const WorkOrder& order = schedule.grid.order;
  const auto blocks_of = [&](int track, int rank) {
    return schedule.blocks_of({{.lengths = schedule.lengths}, schedule.grid.tracks.remainder(track), rank});
  };
  const auto blocks_of_rank = [&](int rank) {
    return sum_over(schedule.splits, [&](int split) { return blocks_of(split, rank); }) * order.tracks /
           schedule.splits;
  };
  Walk found;
  found.blocks = sum_over(order.ranks, blocks_of_rank);
  const int partial_rank = schedule.grid.keeps_keys ? 0 : order.ranks - 1;
  const double fill =
      double(kept_tokens(schedule, {partial_rank, partial_rank + 1}).size()) / schedule.grid.tile_tokens.value();
  found.filled_blocks = found.blocks - (1 - fill) * blocks_of_rank(partial_rank);
  const int workers = machine.sms;
  found.busy = (found.blocks + tile_cost * order.size()) / workers;

  std::priority_queue<double, std::vector<double>, std::greater<>> free_at({}, std::vector<double>(workers));
  double replayed = 0, last_end = 0;
  for (int index = std::max(order.size() / workers - kReplayedWaves, 0) * workers; index < order.size(); ++index) {
    const WorkOrder::Item item = order.at(index);
    const double cost = blocks_of(item.track, item.rank) + tile_cost;
    const double end = free_at.top() + cost;
    free_at.pop();
    free_at.push(end);
    replayed += cost;
    last_end = std::max(last_end, end);
  }
  found.span = found.busy + std::max(last_end - replayed / workers, 0.0);
  return found;
}

double visible_scores(const Visibility& visibility, Lengths lengths) {
  return sum_over(lengths.queries, [&](int row) { return visibility.keys_of(row, lengths).size(); });
}

// L2 has two halves, and each keeps its own copy of what SMs on both sides read.
bool stays_in_l2(double bytes, const Machine& machine) { return bytes <= double(machine.l2_bytes) / 2; }

double fetched_tokens(const Schedule& schedule, double token_bytes, const Machine& machine) {
  const WorkOrder& order = schedule.grid.order;
  const double once = streamed_tokens(schedule, order.ranks);
  const int wave_ranks = std::max(machine.sms / order.sharing, 1);
  const int in_sections = stays_in_l2(once * token_bytes, machine) ? order.ranks : std::min(wave_ranks, order.ranks);
  // The heads of the last section take turns, a band each.
  const int last_heads = order.last_section / order.sharing;
  const bool last_stays = stays_in_l2(last_heads * once * token_bytes, machine);
  const int in_last = last_stays ? order.ranks : std::min(order.band, in_sections);
  const int other_heads = order.tracks / order.sharing - last_heads;
  return other_heads * streamed_tokens(schedule, in_sections) + last_heads * streamed_tokens(schedule, in_last);
}

}  // namespace onchip::plan
