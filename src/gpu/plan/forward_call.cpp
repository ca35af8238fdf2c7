#include "gpu/plan/forward_call.hpp"

#include "gpu/plan/common.hpp"

namespace onchip::plan {
namespace {

constexpr double kSecondLaunchSeconds = 5e-6;

// Whether no row depends on its position, so that any range of queries is a problem of its own.
bool rows_are_alike(const Attention& problem) {
  return !problem.packed() && problem.visibility.hides_nothing() && !score_kind(problem).positional() &&
         !problem.masked() && !problem.bias.present() && problem.dropout == 0;
}

Attention only_queries(Attention problem, Range queries) {
  if (!problem.eight_bits() || problem.descaled()) problem.q = from_token(problem.q, queries.begin);
  problem.out = from_token(problem.out, queries.begin);
  problem.lse = from_token(problem.lse, queries.begin);
  problem.q_tokens = problem.max_q_len = queries.size();
  return problem;
}

// The queries that whole waves leave over, if a launch of their own is clearly quicker; else 0.
int tail_queries(const Attention& problem, const ForwardCut& cut, const Machine& machine) {
  if (cut.splits > 1 || !cut.kernel.is_hopper() || !rows_are_alike(problem)) return 0;
  const int tokens = cut.kernel.rows / cut.gqa_heads;
  const int64_t tracks = int64_t{problem.batch} * (problem.heads / cut.gqa_heads);
  const int64_t tiles = tracks * ceil_div(problem.q_tokens, tokens);
  const int workers = machine.in_clusters_of(cut.kernel.halves()).sms;
  const int64_t waves = tiles / workers;
  const int64_t body = waves * workers / tracks * tokens;
  if (body == 0 || body >= problem.q_tokens) return 0;
  const int tail = problem.q_tokens - static_cast<int>(body);
  const double wave_seconds = cut.seconds / double(waves + 1);
  // The tail reads all of K and V again, and has too little arithmetic to hide that.
  const double bytes =
      double(key_rows(problem)) * (problem.head_dim + problem.v_head_dim) * (problem.eight_bits() ? 1 : 2);
  const double tail_seconds = choose_cut(only_queries(problem, {0, tail}), {}, machine).seconds;
  const double saved = wave_seconds - tail_seconds - bytes / machine.arch->hbm_bytes;
  return saved > kSecondLaunchSeconds + 0.015 * cut.seconds ? tail : 0;
}

}  // namespace

View from_token(View view, int token) {
  if (view.data != nullptr) view.data = view.as<char>() + token * view.token_stride * element_bytes(view.dtype);
  return view;
}

ForwardCall plan_forward_call(const Attention& problem, const Machine& machine) {
  ForwardCall call;
  if (query_rows(problem) == 0) return call;
  Arena arena;
  const auto launch = [&](const Attention& part, int first_query, const ForwardCut& cut) {
    return ForwardLaunch{first_query, part, lay_out(part, sequences_of(part), cut, machine, arena)};
  };
  const ForwardCut cut = choose_cut(problem, {}, machine);
  const int tail = tail_queries(problem, cut, machine);
  call.body = launch(tail > 0 ? only_queries(problem, {tail, problem.q_tokens}) : problem, tail, cut);
  if (tail > 0) {
    const Attention first = only_queries(problem, {0, tail});
    call.tail = launch(first, 0, choose_cut(first, {}, machine));
  }
  if (problem.quantizes || problem.descaled()) {
    const QuantizedLayout layout = quantized_layout(problem, !cut.kernel.is_hopper());
    call.keys_at = arena.take(problem.quantizes ? layout.k_bytes() : 0);
    call.values_at = arena.take(layout.v_bytes());
  }
  call.workspace_bytes = arena.size();
  return call;
}

}  // namespace onchip::plan
