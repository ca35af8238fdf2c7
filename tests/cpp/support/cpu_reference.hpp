// Plain attention in float64, one row at a time.
#pragma once

#include "common/dropout.h"
#include "support/cpu_case.hpp"

namespace onchip::cpu_test {

class Reference {
 public:
  // Gradients follow from the case's own `out`, as they do in the library, so run its forward pass first.
  explicit Reference(const Case& problem)
      : out(problem.out.shape()),
        lse(problem.lse.shape()),
        d_q(problem.q.shape()),
        d_k(problem.k.shape()),
        d_v(problem.v.shape()),
        d_sinks(problem.sinks.shape()),
        case_(problem),
        options_(problem.options) {
    problem.lse.for_each([&](Index row) {
      std::vector<Key> keys = keys_of(row);
      attend(row, keys);
      if (lse[row] != -kInf) differentiate(row, keys);
    });
  }

  Expected out, lse, d_q, d_k, d_v, d_sinks;

 private:
  struct Key {
    Index index;
    double score;
    double score_slope;  // with respect to q . k
    double dropout_factor;
    double probability = 0;
  };

  static Index with_dim(Index index, int at) { return {index[0], index[1], index[2], at}; }

  static double dot(const Tensor& left, Index left_row, const Tensor& right, Index right_row) {
    double sum = 0;
    for (int at = 0; at < left.shape()[3]; ++at) {
      sum += left.get(with_dim(left_row, at)) * right.get(with_dim(right_row, at));
    }
    return sum;
  }

  [[nodiscard]] bool sees(int position, int key) const {
    const auto [left, right, chunk] = options_.visibility;
    const bool same_chunk = chunk == 0 || (position >= 0 && position / chunk == key / chunk);
    return same_chunk && position - left <= key && key <= position + right;
  }

  [[nodiscard]] std::vector<Key> keys_of(Index row) const {
    if (!case_.packed()) return keys_of(row, row[0], {0, options_.queries}, {0, options_.keys});
    for (int at = 0; at < case_.sequences(); ++at) {
      const Range queries = {options_.cu_seqlens_q[at], options_.cu_seqlens_q[at + 1]};
      const Range keys = {options_.cu_seqlens_k[at], options_.cu_seqlens_k[at + 1]};
      if (queries.contains(row[1])) return keys_of(row, at, queries, keys);
    }
    return {};
  }

  [[nodiscard]] std::vector<Key> keys_of(Index row, int sequence, Range queries, Range keys) const {
    const int head = row[2];
    const int position = row[1] - queries.end + keys.size();
    const DropoutRow dropout = dropout_row(dropout_head_key(kDropoutSeed, sequence, head), row[1] - queries.begin);
    std::vector<Key> seen;
    for (int key = 0; key < keys.size(); ++key) {
      if (!sees(position, key)) continue;
      const Index index = {row[0], keys.begin + key, head / (options_.heads / options_.kv_heads), 0};
      double score = options_.scale * dot(case_.q, row, case_.k, index);
      double slope = options_.scale;
      if (options_.softcap != 0) {
        slope /= std::pow(std::cosh(score / options_.softcap), 2);
        score = options_.softcap * std::tanh(score / options_.softcap);
      }
      if (options_.alibi) score -= case_.slopes.get({sequence, 0, head, 0}) * std::abs(position - key);
      const bool kept = dropout_keeps(dropout, key, dropout_threshold(options_.dropout));
      seen.push_back({index, score, slope, kept ? 1 / (1.0 - options_.dropout) : 0});
    }
    if (std::all_of(seen.begin(), seen.end(), [](const Key& key) { return key.score == -kInf; })) return {};
    return seen;
  }

  [[nodiscard]] double sink_of(Index row) const { return options_.sinks ? case_.sinks.get({0, 0, row[2], 0}) : -kInf; }

  void attend(Index row, std::vector<Key>& keys) {
    double max = sink_of(row);
    lse[row] = max;
    if (keys.empty()) return;
    for (const Key& key : keys) max = std::max(max, key.score);
    double sum = std::exp(sink_of(row) - max);
    for (const Key& key : keys) sum += std::exp(key.score - max);
    lse[row] = max + std::log(sum);
    for (Key& key : keys) {
      key.probability = std::exp(key.score - max) / sum;
      for (int at = 0; at < options_.v_dim; ++at) {
        out[with_dim(row, at)] += key.probability * key.dropout_factor * case_.v.get(with_dim(key.index, at));
      }
    }
  }

  void differentiate(Index row, const std::vector<Key>& keys) {
    const double delta = (keys.empty() ? 0 : dot(case_.out, row, case_.d_out, row)) - case_.d_lse.get(row);
    d_sinks[{0, 0, row[2], 0}] -= std::exp(sink_of(row) - lse[row]) * delta;
    for (const Key& key : keys) {
      const double d_probability = key.dropout_factor * dot(case_.d_out, row, case_.v, key.index);
      const double d_dot = key.probability * (d_probability - delta) * key.score_slope;
      for (int at = 0; at < options_.dim; ++at) {
        d_q[with_dim(row, at)] += d_dot * case_.k.get(with_dim(key.index, at));
        d_k[with_dim(key.index, at)] += d_dot * case_.q.get(with_dim(row, at));
      }
      for (int at = 0; at < options_.v_dim; ++at) {
        d_v[with_dim(key.index, at)] += key.probability * key.dropout_factor * case_.d_out.get(with_dim(row, at));
      }
    }
  }

  const Case& case_;
  const Options& options_;
};

}  // namespace onchip::cpu_test
