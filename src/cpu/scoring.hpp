// What both passes do alike: which keys a panel sees, how a score is changed, and what dropout keeps.
#pragma once

#include "cpu/sequences.hpp"

namespace onchip::cpu {

class Scoring {
 public:
  Scoring(const Attention& problem, const TileOps& ops);

  // `rows` has at most kPanelRows.
  void describe(const Work& rows, Panel& panel) const;

  // Softcap, then ALiBi. `cap_derivatives` may be null.
  void modify(const Panel& panel, ScoreTile scores, float* cap_derivatives) const;
  void fill_hidden(const Panel& panel, ScoreTile tile, float value) const;
  void apply_dropout(const Panel& panel, ScoreTile tile) const;

  // by_row[row] = old_weights[row] * by_row[row] + the sum over visible keys of weights[key][row] * by_key[key]
  void sum_over_keys(const Panel& panel, ScoreTile weights, Matrix by_key, int dim, const PerRow<float>& old_weights,
                     Matrix by_row) const;
  // by_key[key] += the sum over the rows that see it of weights[key][row] * by_row[row]
  void sum_over_rows(const Panel& panel, ScoreTile weights, Matrix by_row, int dim, Matrix by_key) const;

 private:
  const Attention& problem_;
  const TileOps& ops_;
  u64 dropout_seed_;
};

template <size_t kCount>
inline constexpr std::array<float, kCount> kOnes = [] {
  std::array<float, kCount> ones{};
  ones.fill(1);
  return ones;
}();

}  // namespace onchip::cpu
