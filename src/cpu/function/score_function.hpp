// Applies a score function to tiles of scores.
#pragma once

#include <optional>

#include "core/derivatives.hpp"
#include "core/problem.hpp"
#include "cpu/function/evaluator.hpp"

namespace onchip::cpu {

class ScoreFunction {
 public:
  ScoreFunction(const Attention& problem, const TileOps& ops)
      : problem_(problem), ops_(ops), derivatives_(problem.score_mod) {}

  // Otherwise the derivative by the score is 1 everywhere.
  [[nodiscard]] bool has_derivatives() const { return !derivatives_.is_one(derivatives_.by_score()); }

  // If has_derivatives(), it also writes them where it is given room, or multiplies those of a softcap by them.
  void apply(const Panel& panel, ScoreTile scores, float* derivatives);

 private:
  Evaluator& evaluator(bool with_derivative);

  const Attention& problem_;
  const TileOps& ops_;
  Derivatives derivatives_;
  std::optional<Evaluator> plain_, with_derivative_;  // a pass mostly needs only one
};

}  // namespace onchip::cpu
