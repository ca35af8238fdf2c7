#include "cpu/function/score_function.hpp"

#include <algorithm>
#include <cstring>

namespace onchip::cpu {
namespace {

void copy_lines(Lines from, int lines, float* to) {
  for (int line = 0; line < lines; ++line) {
    std::memcpy(to + line * kPanelRows, from.line<float>(line), sizeof(PerRow<float>));
  }
}

}  // namespace

Evaluator& ScoreFunction::evaluator(bool with_derivative) {
  std::optional<Evaluator>& kept = with_derivative ? with_derivative_ : plain_;
  if (kept) return *kept;
  const int outputs[] = {problem_.score_mod.result(), derivatives_.by_score()};
  return kept.emplace(derivatives_.extended(), std::span(outputs, with_derivative ? 2 : 1), ops_,
                      problem_.heads == problem_.kv_heads);
}

void ScoreFunction::apply(const Panel& panel, ScoreTile scores, float* derivatives) {
  const bool ignores_score = derivatives_.by_score() == Derivatives::kNone;
  if (derivatives != nullptr && ignores_score) std::fill_n(derivatives, scores.keys.size() * kPanelRows, 0.0F);
  const bool with_derivative = derivatives != nullptr && has_derivatives() && !ignores_score;
  Evaluator& function = evaluator(with_derivative);
  function.for_each_strip(panel, scores.keys, scores.data, [&](int first, LineCount count) {
    copy_lines(function.output(problem_.score_mod.result()), count.lines, scores.data + first * kPanelRows);
    if (!with_derivative) return;
    const Lines own = function.output(derivatives_.by_score());
    float* to = derivatives + first * kPanelRows;
    if (problem_.softcap == 0) return copy_lines(own, count.lines, to);
    const Lines chain = {to, kPanelRows};
    ops_.evaluate({ONCHIP_OP_MULTIPLY, ONCHIP_VALUE_REAL, ONCHIP_VALUE_REAL, chain, {chain, own}}, count);
  });
}

}  // namespace onchip::cpu
