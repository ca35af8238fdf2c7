// An attention problem with random inputs and dirty outputs, for the tests of the CPU backend.
#pragma once

#include "support/cpu_tensor.hpp"

namespace onchip::cpu_test {

struct Options {
  int batch = 1;
  int queries = 0;
  int keys = 0;
  int heads = 2;
  int kv_heads = 1;
  int dim = 16;
  int v_dim = 16;
  std::vector<int32_t> cu_seqlens_q = {};
  std::vector<int32_t> cu_seqlens_k = {};
  Visibility visibility = {};
  float scale = 0.25F;
  float softcap = 0;
  bool alibi = false;
  bool sinks = false;
  float dropout = 0;
  int dtype = ONCHIP_FLOAT32;
  int result_dtype = ONCHIP_FLOAT32;
  Layout layout = Layout::kDense;
};

inline constexpr Visibility kCausal = {.right = 0};
inline constexpr uint64_t kDropoutSeed = 0x123456789ABCDEF;

struct Case {
  explicit Case(Options given) : options(std::move(given)) {
    const auto make = [&](int tokens, int heads, int dim, int dtype) {
      return Tensor({options.batch, tokens, heads, dim}, dtype, options.layout);
    };
    q = make(options.queries, options.heads, options.dim, options.dtype);
    k = make(options.keys, options.kv_heads, options.dim, options.dtype);
    v = make(options.keys, options.kv_heads, options.v_dim, options.dtype);
    d_out = make(options.queries, options.heads, options.v_dim, options.dtype);
    lse = d_lse = make(options.queries, options.heads, 1, ONCHIP_FLOAT32);
    out = Tensor(d_out.shape(), options.result_dtype, options.layout);
    d_q = Tensor(q.shape(), options.result_dtype, options.layout);
    d_k = Tensor(k.shape(), options.result_dtype, options.layout);
    d_v = Tensor(v.shape(), options.result_dtype, options.layout);
    sinks = d_sinks = Tensor({1, 1, options.heads, 1}, ONCHIP_FLOAT32, options.layout);
    slopes = Tensor({sequences(), 1, options.heads, 1}, ONCHIP_FLOAT32, options.layout);

    std::mt19937 random(1);
    for (Tensor* input : {&q, &k, &v, &d_out, &d_lse, &sinks}) input->randomise(random);
    slopes.randomise(random, 0, 0.1);
  }

  [[nodiscard]] bool packed() const { return !options.cu_seqlens_q.empty(); }
  [[nodiscard]] int sequences() const { return packed() ? std::ssize(options.cu_seqlens_q) - 1 : options.batch; }

  Attention forward() {
    Attention problem;
    problem.batch = sequences();
    problem.q_tokens = options.queries;
    problem.kv_tokens = options.keys;
    problem.heads = options.heads;
    problem.kv_heads = options.kv_heads;
    problem.head_dim = options.dim;
    problem.v_head_dim = options.v_dim;
    problem.q = q.view();
    problem.k = k.view();
    problem.v = v.view();
    problem.out = out.view();
    problem.lse = lse.view();
    if (packed()) {
      problem.cu_seqlens_q = {options.cu_seqlens_q.data(), ONCHIP_INT32, 1};
      problem.cu_seqlens_k = {options.cu_seqlens_k.data(), ONCHIP_INT32, 1};
    }
    if (options.alibi) problem.alibi_slopes = slopes.view();
    if (options.sinks) problem.sinks = sinks.view();
    problem.scale = options.scale;
    problem.softcap = options.softcap;
    problem.visibility = options.visibility;
    problem.dropout = options.dropout;
    problem.dropout_seed = kDropoutSeed;
    return problem;
  }

  Backward backward() {
    return {forward(),
            d_out.view(),
            d_lse.view(),
            d_q.view(),
            d_k.view(),
            d_v.view(),
            options.sinks ? d_sinks.view() : View{},
            View{}};
  }

  Options options;
  Tensor q, k, v, slopes, sinks, out, lse;
  Tensor d_out, d_lse, d_q, d_k, d_v, d_sinks;
};

// A small problem with a random choice of every feature.
inline Options random_options(int seed) {
  std::mt19937 random(seed);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  const auto one_of = [&](auto... choices) { return std::array{choices...}[below(sizeof...(choices))]; };
  const auto boundaries = [&](int tokens) {
    std::vector<int32_t> cuts = {below(3) * below(2), below(tokens + 1), below(tokens + 1), tokens - below(2)};
    for (int32_t& cut : cuts) cut = std::clamp(cut, 0, tokens);
    std::sort(cuts.begin(), cuts.end());
    return cuts;
  };

  Options options;
  options.queries = 1 + below(one_of(3, 60, 120));
  options.keys = 1 + below(one_of(10, 120, 250));
  options.kv_heads = 1 + below(2);
  options.heads = options.kv_heads * one_of(1, 1, 2, 5);
  options.dim = one_of(1, 7, 16, 24, 46);
  options.v_dim = one_of(1, 8, 19, 32, 72);
  if (below(3) == 0) {
    options.cu_seqlens_q = boundaries(options.queries);
    options.cu_seqlens_k = boundaries(options.keys);
  } else {
    options.batch = 1 + below(2);
  }
  options.visibility = {one_of(kOpenSide, kOpenSide, 0, 5, 110), one_of(kOpenSide, 0, 16), one_of(0, 0, 0, 7, 100)};
  options.scale = one_of(0.25F, 0.25F, 0.7F, -0.3F, 0.0F);
  options.softcap = one_of(0.0F, 0.0F, 1.5F, 5000.0F);
  options.alibi = below(3) == 0;
  options.sinks = below(3) == 0;
  options.dropout = one_of(0.0F, 0.0F, 0.3F);
  options.dtype = one_of(ONCHIP_FLOAT32, ONCHIP_BFLOAT16, ONCHIP_FLOAT16);
  options.result_dtype = below(2) == 0 ? options.dtype : ONCHIP_FLOAT32;
  options.layout = one_of(Layout::kDense, Layout::kHeadsFirst, Layout::kPadded, Layout::kReversedWithGaps);
  return options;
}

}  // namespace onchip::cpu_test
