// Seeded random masks and problems for the tests of the planner.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <random>
#include <vector>

#include "common/score_mod.h"
#include "core/problem.hpp"
#include "gpu/arch.hpp"
#include "gpu/plan/forward_plan.hpp"
#include "portable/decode/params.h"

namespace onchip::plan_test {

// The standard distributions differ between libraries, and a seed should mean the same problem everywhere.
class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}

  int between(int low, int high) { return static_cast<int>(low + i64(engine_() % u64(i64{high} - low + 1))); }
  bool one_in(int n) { return between(1, n) == 1; }
  int pick(std::initializer_list<int> choices) { return choices.begin()[between(0, int(choices.size()) - 1)]; }

  // Often tiny, or next to the edge of a tile.
  int length(int most) {
    if (one_in(6)) return between(0, std::min(most, 3));
    const int any = between(0, most);
    return one_in(3) ? std::clamp(any / 64 * 64 + between(-1, 1), 0, most) : any;
  }

  Visibility visibility(int reach) {
    Visibility mask;
    if (one_in(3)) mask.left = length(reach);
    if (!one_in(3)) mask.right = one_in(3) ? length(reach) : 0;
    if (one_in(4)) mask.chunk = std::max(length(reach), 1);
    return mask;
  }

  // Of offsets or lengths that should lie from 0 to `most`.
  void spoil(std::vector<int>& values, int most) {
    for (int& value : values) {
      if (one_in(2)) value = pick({INT32_MIN, -1, 0, between(0, most), most + 1, INT32_MAX});
    }
  }

 private:
  std::mt19937_64 engine_;
};

// Plans look at no tensor's contents, so these have none.
inline Attention dense_problem(int batch, Lengths lengths, int heads, int kv_heads, int dim = 128, int v_dim = 128) {
  Attention problem;
  problem.batch = batch;
  problem.q_tokens = problem.max_q_len = lengths.queries;
  problem.kv_tokens = problem.max_kv_len = lengths.keys;
  problem.heads = heads;
  problem.kv_heads = kv_heads;
  problem.head_dim = dim;
  problem.v_head_dim = v_dim;
  problem.q = problem.k = problem.v = problem.out = {.dtype = kBFloat16, .dim_stride = 1};
  problem.scale = 0.125F;
  return problem;
}

inline Attention with_score(Attention problem, ScoreKind score) {
  if (score.softcap) problem.softcap = 30;
  if (score.alibi) problem.alibi_slopes.dtype = kFloat32;
  if (score.odd_scale) problem.scale = -1;
  if (score.dropout) problem.dropout = 0.1F;
  return problem;
}

inline ScoreKind score_numbered(int bits) {
  return {(bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0, (bits & 8) != 0};
}
inline constexpr int kScoreKinds = 16;

// The plan of a forward call whose last wave gets no launch of its own.
inline plan::ForwardPlan one_launch(const Attention& problem, const Machine& machine) {
  if (plan::query_rows(problem) == 0) return plan::ForwardPlan();
  plan::Arena arena;
  return plan::lay_out(problem, plan::sequences_of(problem), plan::choose_cut(problem, {}, machine), machine, arena);
}

inline Backward backward_of(const Attention& forward) {
  Backward problem;
  problem.forward = forward;
  problem.all_keys = true;
  return problem;
}

// The lengths of `attention` are its queries and what the table has room for.
inline Paged paged_problem(const Attention& attention, int page_size, CacheFormat cache = kPlainCache) {
  static constexpr int kUnreadTable = 0;
  Paged problem;
  problem.attention = attention;
  problem.pages = {.table = &kUnreadTable, .count = 1, .capacity = attention.kv_tokens, .size = Divisor(page_size)};
  if (cache != kPlainCache) problem.attention.k.dtype = problem.attention.v.dtype = cache == kInt8Cache ? kInt8 : kE4M3;
  problem.scales.dynamic = KeySource{.format = cache}.token_scales();
  return problem;
}

enum class Offsets { kSound, kBad };

// Dense or packed, with grouped heads, empty sequences and tokens outside every sequence. Bad offsets fall and overrun.
class RandomProblem {
 public:
  explicit RandomProblem(int seed, Offsets offsets = Offsets::kSound) : random_(seed) {
    machine = {random_.pick({1, 7, 78, 132, 132, 1000}), i64{random_.pick({1, 4, 50})} << 20};
    const bool many = random_.one_in(8);
    const int batch = many ? random_.between(30, 70) : random_.between(1, 4);
    const Lengths most = many ? Lengths{40, 150} : most_lengths();
    const int kv_heads = random_.between(1, 3);
    const int group = most.queries < 20 ? random_.pick({1, 4, 7, 48, 71, 200}) : random_.pick({1, 1, 2, 3, 5, 8});
    const int dim = random_.pick({32, 46, 64, 64, 80, 128, 192, 256});
    const int v_dim = random_.one_in(4) ? random_.pick({64, 128, 256}) : dim;
    attention = dense_problem(batch, {random_.length(most.queries), random_.length(most.keys)}, kv_heads * group,
                              kv_heads, dim, v_dim);
    if (random_.one_in(4)) attention = with_score(attention, score_numbered(random_.between(0, kScoreKinds - 1)));
    attention.visibility = random_.visibility(random_.one_in(2) ? 200 : most.keys);
    if (offsets == Offsets::kBad || random_.one_in(2)) pack(most);
    if (offsets == Offsets::kBad) {
      random_.spoil(q_starts_, attention.q_tokens);
      random_.spoil(kv_starts_, attention.kv_tokens);
    }
  }
  RandomProblem(const RandomProblem&) = delete;
  RandomProblem& operator=(const RandomProblem&) = delete;

  Attention attention;
  Machine machine;

 private:
  // Lopsided shapes are the ones that get split.
  Lengths most_lengths() {
    if (random_.one_in(3)) return {random_.pick({8, 150}), 6000};
    return random_.one_in(3) ? Lengths{2000, 300} : Lengths{700, 700};
  }

  void pack(Lengths most) {
    if (random_.one_in(20)) attention.batch = 0;
    attention.q_tokens = attention.max_q_len = fill(q_starts_, attention.cu_seqlens_q, most.queries);
    attention.kv_tokens = attention.max_kv_len = fill(kv_starts_, attention.cu_seqlens_k, most.keys);
    // A hint may be wrong.
    if (random_.one_in(2))
      attention.max_kv_len = random_.between(std::min(attention.kv_tokens, 1), attention.kv_tokens);
  }

  // Returns the tokens of the tensor.
  int fill(std::vector<int>& starts, View& view, int most) {
    const auto stray = [&] { return random_.one_in(3) ? random_.length(200) : 0; };
    const int stride = random_.between(1, 2);
    starts.assign(attention.batch * stride + 1, -1);
    starts[0] = stray();
    for (int i = 0; i < attention.batch; ++i) starts[(i + 1) * stride] = starts[i * stride] + random_.length(most);
    view = {.data = starts.data(), .dtype = ONCHIP_INT32, .batch_stride = stride};
    return starts.back() + stray();
  }

  Random random_;
  std::vector<int> q_starts_, kv_starts_;
};

}  // namespace onchip::plan_test
