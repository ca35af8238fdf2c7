// One load's part in the gradient of a tensor that the score function captures.
//
// A tile is a line of blocks in which each register reads the same element, as along a diagonal for a table of relative
// positions. Its terms are added up in registers, so that few of them need an atomic.
#pragma once

#include "common/score_gradient.cuh"

namespace onchip {

template <ScoreKind kScore, function::LearnedLoad kLoad, typename Params, typename Products>
class CapturedGradientWarp {
 public:
  ONCHIP_INLINE CapturedGradientWarp(const Params& params, const Products& products, int warp)
      : params_(params), scores_(params, products, warp) {}

  // Calls visit(at) for the blocks of the CTA's tiles, and finish(at) with the first of each tile.
  template <typename Visit, typename Finish>
  static ONCHIP_INLINE void walk(const Params& params, Visit visit, Finish finish) {
    u32 tile = blockIdx.x;  // counted from the sequence's first
#pragma unroll 1
    for (int index = 0; index < params.sequences.count; ++index) {
      const Sequence sequence = params.sequences.at(index);
      const auto [queries, keys] = sequence.lengths;
      if (queries == 0 || keys == 0) continue;
      const int row_blocks = ceil_div(queries, kRows), key_blocks = ceil_div(keys, kKeys);
      const u32 lines = (kDown ? key_blocks : 0) + (kAcross ? row_blocks : 0) - (kDown && kAcross);
#pragma unroll 1
      for (; tile < lines * params.heads; tile += gridDim.x) {
        const int line = tile % lines - (kDown && kAcross ? row_blocks - 1 : 0);
        // Blocks are cut from the end, as in the other kernels.
        const BlockSite first{sequence, static_cast<int>(tile / lines),
                              queries - kRows * (1 + (!kDown    ? line
                                                      : kAcross ? max(-line, 0)
                                                                : 0)),
                              keys - kKeys * (1 + (kDown ? max(line, 0) : 0))};
#pragma unroll 1
        for (BlockSite at = first; at.first_row > -kRows && at.first_key > -kKeys;
             at.first_row -= kDown * kRows, at.first_key -= kAcross * kKeys) {
          visit_if_seen<kScore>(params, at, visit);
        }
        finish(first);
      }
      tile -= lines * params.heads;
    }
  }

  ONCHIP_INLINE void run() {
    Block sum = {};
    const auto add_block = [&](const BlockSite& at) {
      const auto weigh = [&](int i, const ScoreMod<kScore>& mod, float product, float p) {
        if constexpr (kSingle) sum[i] = product;  // on which an index may depend
        const float derivative = mod.template derivative_by<kLoad.node>(product, row_of(i), fragment::column(i));
        return p == 0 ? 0 : p * derivative;
      };
      Block terms;
      scores_.run(at, weigh, [&](int i, float p, float d_p) {
        if constexpr (kSingle) terms[i] = p != 0 ? p * d_p : 0;
        if constexpr (!kSingle) sum[i] = p != 0 ? fmaf(p, d_p, sum[i]) : sum[i];
      });
      if constexpr (kSingle) scatter(terms, sum, at);
    };
    walk(params_, add_block, [&](const BlockSite& at) {
      if constexpr (!kSingle) {
        scatter(sum, sum, at);
#pragma unroll
        for (float& x : sum) x = 0;
      }
    });
  }

 private:
  static constexpr bool kSingle = kLoad.walk == function::kSingleBlocks;
  static constexpr bool kDown = kLoad.walk == function::kAlongKeys || kLoad.walk == function::kAlongDiagonals;
  static constexpr bool kAcross = kLoad.walk != function::kAlongKeys;

  static ONCHIP_CONSTEXPR int row_of(int i) { return 8 * fragment::half(i); }

  // An order of the registers in which those that read one element are neighbours.
  static ONCHIP_CONSTEXPR int register_at(int n) {
    constexpr int kInRow = kKeys / 4;
    if (kLoad.walk == function::kAlongRows) return fragment::index(n / kInRow, n % kInRow);
    return fragment::index(n % 2, (n / 2 + (kLoad.walk == function::kAlongKeys ? 0 : n % 2 * 2)) % kInRow);
  }

  ONCHIP_INLINE void scatter(const Block& terms, const Block& products, const BlockSite& at) const {
    const ScoreMod<kScore> mod = scores_.score_mod(at);
    i64 held_at = -1;
    float held = 0;
#pragma unroll
    for (int n = 0; n < kKeys / 2; ++n) {
      const int i = register_at(n);
      const i64 place = mod.template place_of<kLoad.node>(products[i], row_of(i), fragment::column(i));
      if (place != held_at) {
        add(held_at, held);
        held_at = place, held = 0;
      }
      held += terms[i];
    }
    add(held_at, held);
    __syncwarp();  // or the compiler takes the whole loop for divergent
  }

  ONCHIP_INLINE void add(i64 place, float term) const {
    const CapturedSums& sums = params_.captured;
    if (place < 0 || term == 0) return;
    if (sums.pass == CapturedSums::kAddFloats)
      return ptx::add_float(reinterpret_cast<float*>(sums.words) + place, term);
    if (sums.pass == CapturedSums::kFindLargest)
      return (void)atomicMax(sums.words + place, __float_as_uint(fabsf(term)));
    const double scale = __hiloint2double((1023 + CapturedSums::exponent_for(sums.words[place])) << 20, 0);
    atomicAdd(reinterpret_cast<u64*>(sums.integers) + place, __double2ll_rn(term * scale));
  }

  const Params& params_;
  ScoreGradient<kScore, Params, Products> scores_;
};

}  // namespace onchip
