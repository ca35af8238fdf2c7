// What both passes do alike: which keys a panel sees, how a score is changed, and what dropout keeps.
#pragma once

#include <optional>
#include <span>
#include <utility>

#include "cpu/function/score_function.hpp"
#include "cpu/masks.hpp"
#include "cpu/parallel.hpp"
#include "cpu/sequences.hpp"

namespace onchip::cpu {

class Scoring {
 public:
  Scoring(const Attention& problem, const MaskBounds& bounds, const TileOps& ops);

  // `rows` has at most kPanelRows.
  void describe(const Work& rows, Panel& panel) const;

  // Tile by tile, calls visit(index, keys) for each panel that sees some of the tile's keys, and before the first such
  // call load(tile). The functions below may be called during a visit, for that panel and those keys.
  template <typename Load, typename Visit>
  void for_each_tile(Range keys, std::span<const Panel> panels, Load load, Visit visit) {
    for (keys = mask_.skip_hidden(panels, keys); keys.size() > 0; keys = mask_.skip_hidden(panels, keys)) {
      stop_if_cancelled();
      const Range tile = first_tile(keys);
      bool loaded = false;
      for (int index = 0; index < std::ssize(panels); ++index) {
        const Range seen = mask_.load(panels[index], intersect(tile, panels[index].keys_of_any));
        if (seen.size() == 0) continue;
        if (!std::exchange(loaded, true)) load(tile);
        visit(index, seen);
      }
      keys.begin = tile.end;
    }
  }

  // Softcap, the score function, then bias and ALiBi. If has_derivatives(), those of the new scores by the old go to
  // `derivatives`, unless that is null. The scores that the function was given go to `function_inputs`, likewise.
  void modify(const Panel& panel, ScoreTile scores, float* derivatives, float* function_inputs = nullptr);
  // Otherwise all are 1.
  [[nodiscard]] bool has_derivatives() const {
    return problem_.softcap != 0 || (function_ && function_->has_derivatives());
  }
  void fill_hidden(const Panel& panel, ScoreTile tile, float value) const;
  void apply_dropout(const Panel& panel, ScoreTile tile) const;

  // by_row[row] = old_weights[row] * by_row[row] + the sum over visible keys of weights[key][row] * by_key[key]
  void sum_over_keys(const Panel& panel, ScoreTile weights, Matrix by_key, int dim, const PerRow<float>& old_weights,
                     Matrix by_row) const;
  // by_key[key] += the sum over the rows that see it of weights[key][row] * by_row[row]
  void sum_over_rows(const Panel& panel, ScoreTile weights, Matrix by_row, int dim, Matrix by_key) const;

 private:
  [[nodiscard]] bool hides_some(const Panel& panel, Range keys) const;
  [[nodiscard]] bool sees(const Panel& panel, int row, int key) const;

  const Attention& problem_;
  const TileOps& ops_;
  u64 dropout_seed_;
  MaskTile mask_;
  std::optional<ScoreFunction> function_;
};

template <size_t kCount>
inline constexpr std::array<float, kCount> kOnes = [] {
  std::array<float, kCount> ones{};
  ones.fill(1);
  return ones;
}();

}  // namespace onchip::cpu
