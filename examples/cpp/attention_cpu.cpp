// Causal attention with grouped heads on the CPU, checked against the formula in float64.
#include <cmath>
#include <cstdio>
#include <onchip/onchip.hpp>
#include <random>
#include <vector>

namespace {

constexpr int kTokens = 200;
constexpr int kHeads = 4;
constexpr int kKvHeads = 2;
constexpr int kDim = 64;
constexpr double kTolerance = 1e-4;

using Values = std::vector<float>;  // [token, head, dim]

Values random_values(int heads, std::mt19937& generator) {
  std::normal_distribution<float> normal;
  Values values(kTokens * heads * kDim);
  for (float& value : values) value = normal(generator);
  return values;
}

std::vector<double> expected_row(const Values& q, const Values& k, const Values& v, int token, int head) {
  const float* query = &q[(token * kHeads + head) * kDim];
  std::vector<double> row(kDim);
  double total = 0;
  for (int key = 0; key <= token; ++key) {
    const int at = (key * kKvHeads + head / (kHeads / kKvHeads)) * kDim;
    double score = 0;
    for (int d = 0; d < kDim; ++d) score += double{query[d]} * k[at + d];
    const double weight = std::exp(score / std::sqrt(kDim));
    total += weight;
    for (int d = 0; d < kDim; ++d) row[d] += weight * v[at + d];
  }
  for (double& value : row) value /= total;
  return row;
}

int count_wrong(const Values& q, const Values& k, const Values& v, const Values& out) {
  int wrong = 0;
  for (int row = 0; row < kTokens * kHeads; ++row) {
    const std::vector<double> expected = expected_row(q, k, v, row / kHeads, row % kHeads);
    for (int d = 0; d < kDim; ++d) wrong += std::abs(out[row * kDim + d] - expected[d]) <= kTolerance ? 0 : 1;
  }
  return wrong;
}

}  // namespace

int main() try {
  std::mt19937 generator(1);
  const Values q = random_values(kHeads, generator);
  const Values k = random_values(kKvHeads, generator);
  const Values v = random_values(kKvHeads, generator);
  Values out(q.size());

  onchip::AttentionArgs args;
  args.q = onchip::tensor(q.data(), ONCHIP_FLOAT32, {1, kTokens, kHeads, kDim});
  args.k = onchip::tensor(k.data(), ONCHIP_FLOAT32, {1, kTokens, kKvHeads, kDim});
  args.v = onchip::tensor(v.data(), ONCHIP_FLOAT32, {1, kTokens, kKvHeads, kDim});
  args.out = onchip::tensor(out.data(), ONCHIP_FLOAT32, {1, kTokens, kHeads, kDim});
  args.causal = 1;
  onchip::attention(args);

  const int wrong = count_wrong(q, k, v, out);
  std::printf("onchip %s: %d of %zu values are off by more than %g\n", onchip_version(), wrong, out.size(), kTolerance);
  return wrong == 0 ? 0 : 1;
} catch (const onchip::Error& error) {
  std::fprintf(stderr, "onchip: %s\n", error.what());
  return 1;
}
