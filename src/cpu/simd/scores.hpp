// Everything that happens to a tile of scores between two matrix products.
#pragma once

#include <limits>

#include "cpu/simd/math.hpp"

namespace onchip::cpu::ONCHIP_CPU_ISA {

ONCHIP_INLINE int offset_of(ScoreTile tile, int key, int row) { return (key - tile.keys.begin) * kPanelRows + row; }

inline void cap_scores(const Panel& panel, ScoreTile scores, float softcap, float* derivatives) {
  // The inverse of a cap near the largest float would be subnormal, and flushed to 0.
  const float prescale = softcap > 1 ? 0.25F : 1;
  const float inverse = 1 / (softcap * prescale);
  // Below this, tanh(x) rounds to x. The score is then kept as it is, because x may have underflowed.
  constexpr float kLinearBound = 0x1p-12F;
  for (int row = 0; row < panel.rows; row += kLanes) {
    for (int key = scores.keys.begin; key < scores.keys.end; ++key) {
      const int at = offset_of(scores, key, row);
      const Floats score = load(scores.data + at);
      const Floats ratio = score * prescale * inverse;
      const Floats tangent = hyperbolic_tangent(ratio);
      store(if_less(abs(ratio), kLinearBound, score, tangent * softcap), scores.data + at);
      if (derivatives != nullptr) store(1.0F - tangent * tangent, derivatives + at);
    }
  }
}

inline void add_alibi(const Panel& panel, ScoreTile scores) {
  for (int row = 0; row < panel.rows; row += kLanes) {
    const Ints position = load(&panel.position[row]);
    const Floats slope = load(&panel.alibi_slope[row]);
    for (int key = scores.keys.begin; key < scores.keys.end; ++key) {
      float* at = scores.data + offset_of(scores, key, row);
      store(load(at) - slope * abs(stdx::static_simd_cast<Floats>(position - key)), at);
    }
  }
}

inline void add_bias(const Panel& panel, ScoreTile bias, ScoreTile scores) {
  for (int row = 0; row < panel.rows; row += kLanes) {
    for (int key = scores.keys.begin; key < scores.keys.end; ++key) {
      float* at = scores.data + offset_of(scores, key, row);
      store(load(at) + load(bias.data + offset_of(bias, key, row)), at);
    }
  }
}

inline void hide_minus_infinity(const Panel& panel, ScoreTile bias, KeptKeys& kept) {
  for (int key = bias.keys.begin; key < bias.keys.end; ++key) {
    const int bit = key - kept.keys.begin;
    const Floats hidden = std::bit_cast<Floats>(Ints(static_cast<int>(1U << bit % kWordKeys)));
    for (int row = 0; row < panel.rows; row += kLanes) {
      const Floats values = load(bias.data + offset_of(bias, key, row));
      const Floats cleared = if_less(values, std::numeric_limits<float>::lowest(), hidden, 0.0F);
      u32* words = &kept.words[bit / kWordKeys][row];
      store(load(words) & ~std::bit_cast<Ints>(cleared), words);
    }
  }
}

inline void fill_hidden(const Panel& panel, ScoreTile tile, float value) {
  for (int row = 0; row < panel.rows; row += kLanes) {
    const Ints first = load(&panel.key_begin[row]);
    const Ints last = load(&panel.key_end[row]) - 1;
    for (int key = tile.keys.begin; key < tile.keys.end; ++key) {
      float* at = tile.data + offset_of(tile, key, row);
      // Negative for a key outside the range.
      const Ints margins = (key - first) | (last - key);
      store(if_less(stdx::static_simd_cast<Floats>(margins), 0.0F, value, load(at)), at);
    }
  }
}

inline void fill_unkept(const Panel& panel, const KeptKeys& kept, ScoreTile tile, float value) {
  for (int key = tile.keys.begin; key < tile.keys.end; ++key) {
    const int bit = key - kept.keys.begin;
    for (int row = 0; row < panel.rows; row += kLanes) {
      float* at = tile.data + offset_of(tile, key, row);
      const Ints is_kept = load(&kept.words[bit / kWordKeys][row]) >> bit % kWordKeys & 1;
      store(if_less(0.0F, stdx::static_simd_cast<Floats>(is_kept), load(at), value), at);
    }
  }
}

inline void drop(const Panel& panel, ScoreTile tile, u32 threshold, float kept_factor) {
  for (int first = 0; first < panel.rows; first += kLanes) {
    u32 starts[kLanes];
    u32 flips[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      starts[lane] = panel.dropout[first + lane].start;
      flips[lane] = panel.dropout[first + lane].flips;
    }
    for (int key = tile.keys.begin; key < tile.keys.end; ++key) {
      float* values = tile.data + offset_of(tile, key, first);
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        values[lane] *= dropout_keeps({starts[lane], flips[lane]}, key, threshold) ? kept_factor : 0.0F;
      }
    }
  }
}

// Passes over a NaN score, which shows in its exponential instead.
ONCHIP_INLINE Floats highest_score(const float* scores, int keys, Floats so_far) {
  constexpr int kChains = 4;
  Floats highest[kChains] = {so_far, so_far, so_far, so_far};
  for (int key = 0; key < keys; key += kChains) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) {
      highest[chain] = at_least(highest[chain], load(scores + min(key + chain, keys - 1) * kPanelRows));
    }
  }
  return at_least(at_least(highest[0], highest[1]), at_least(highest[2], highest[3]));
}

inline void advance_softmax(const Panel& panel, ScoreTile scores, RunningSoftmax& softmax, PerRow<float>& rescale) {
  const int keys = scores.keys.size();
  for (int row = 0; row < panel.rows; row += kLanes) {
    const Floats old_max = load(&softmax.max[row]);
    const Floats new_max = highest_score(scores.data + row, keys, old_max);
    // While all scores of a row are -inf, subtracting their max would give NaN.
    const Floats shift = at_least(new_max, std::numeric_limits<float>::lowest());
    Floats sum = 0.0F;
    for (int key = 0; key < keys; ++key) {
      float* at = scores.data + key * kPanelRows + row;
      const Floats weight = exponential(load(at) - shift);
      store(weight, at);
      sum += weight;
    }
    const Floats old_weight = exponential(old_max - shift);
    store(old_weight, &rescale[row]);
    store(new_max, &softmax.max[row]);
    store(load(&softmax.sum[row]) * old_weight + sum, &softmax.sum[row]);
  }
}

inline void differentiate_softmax(const Panel& panel, const RowTerms& terms, ScoreTile scores, float* gradients) {
  for (int row = 0; row < panel.rows; row += kLanes) {
    const Floats lse = load(&terms.lse[row]);
    const Floats lse_rest = load(&terms.lse_rest[row]);
    const Floats delta = load(&terms.delta[row]);
    for (int key = scores.keys.begin; key < scores.keys.end; ++key) {
      const int at = offset_of(scores, key, row);
      // A score above the LSE is hidden, or was rounded otherwise by the device that gave the LSE.
      const Floats probability = exponential(at_most(load(scores.data + at) - lse - lse_rest, 0.0F));
      store(probability, scores.data + at);
      store(probability * (load(gradients + at) - delta), gradients + at);
    }
  }
}

inline void add_row_sums(const Panel& panel, ScoreTile probabilities, const float* gradients, const float* key_norms,
                         RowSums& sums) {
  const int keys = probabilities.keys.size();
  for (int row = 0; row < panel.rows; row += kLanes) {
    Floats probability = 0.0F;
    Floats gradient = 0.0F;
    Floats key_norm = 0.0F;
    // Two keys a step, to halve the chains of additions.
    for (int key = 0; key + 1 < keys; key += 2) {
      const int at = key * kPanelRows + row;
      const Floats first = load(probabilities.data + at);
      const Floats second = load(probabilities.data + at + kPanelRows);
      probability += first + second;
      gradient += load(gradients + at) + load(gradients + at + kPanelRows);
      key_norm += first * key_norms[key] + second * key_norms[key + 1];
    }
    if (keys % 2 != 0) {
      const int at = (keys - 1) * kPanelRows + row;
      probability += load(probabilities.data + at);
      gradient += load(gradients + at);
      key_norm += load(probabilities.data + at) * key_norms[keys - 1];
    }
    store(load(&sums.probabilities[row]) + probability, &sums.probabilities[row]);
    store(load(&sums.gradients[row]) + gradient, &sums.gradients[row]);
    store(load(&sums.key_norms[row]) + key_norm, &sums.key_norms[row]);
  }
}

inline void scale_pairs(const Panel& panel, const float* factors, ScoreTile tile) {
  for (int row = 0; row < panel.rows; row += kLanes) {
    for (int key = tile.keys.begin; key < tile.keys.end; ++key) {
      const int at = offset_of(tile, key, row);
      store(load(tile.data + at) * load(factors + at), tile.data + at);
    }
  }
}

}  // namespace onchip::cpu::ONCHIP_CPU_ISA
