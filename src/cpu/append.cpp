#include <optional>

#include "common/sequences.h"
#include "cpu/backend.hpp"
#include "cpu/cache_rows.hpp"
#include "cpu/parallel.hpp"

namespace onchip::cpu {
namespace {

// One new token, with all its heads.
class NewToken {
 public:
  NewToken(const Append& problem, const TileOps& ops, RowIndex index) : problem_(problem), ops_(ops), index_(index) {
    if (problem.slots.present()) {
      read_slot();
    } else {
      find_slot();
    }
    if (!slot_ || problem.rotary_pairs == 0) return;
    const View& positions = problem.positions;
    const int position = positions.present() ? positions.as<int>()[offset_of(positions, index)] : place_;
    pairs_ = problem.rotary_pairs;
    ops.load(rows_at(problem.cos, {0, position, 0}), 1, pairs_, {cos_.data(), 0});
    ops.load(rows_at(problem.sin, {0, position, 0}), 1, pairs_, {sin_.data(), 0});
  }

  // The queries of a token without a slot are copied as they are.
  void write_queries() {
    for (int head = 0; head < problem_.heads; ++head) {
      load(problem_.q, head, problem_.head_dim);
      rotate();
      ops_.store(row_.data(), 1, problem_.head_dim, rows_at(problem_.q_out, with_head(head)), false);
    }
  }

  void write_keys_and_values(const CacheRows& keys, const CacheRows& values) {
    if (!slot_) return;
    for (RowIndex slot = *slot_; slot.head < problem_.kv_heads; ++slot.head) {
      load(problem_.k, slot.head, problem_.head_dim);
      rotate();
      keys.store(ops_, sequence_, slot, row_.data());
      if (!problem_.v.present()) continue;
      load(problem_.v, slot.head, problem_.v_head_dim);
      values.store(ops_, sequence_, slot, row_.data());
    }
  }

 private:
  void read_slot() {
    const int64_t slot = integer_at(problem_.slots, offset_of(problem_.slots, index_));
    const int page_size = problem_.cache.pages.size.value();
    sequence_ = index_.batch;
    if (slot >= 0) slot_ = {static_cast<int>(slot / page_size), static_cast<int>(slot % page_size), 0};
  }

  void find_slot() {
    const View& offsets = problem_.cu_seqlens;
    Sequences packed;
    packed.count = problem_.batch;
    packed.q_starts = offsets.as<int>();
    packed.q_starts_stride = offsets.batch_stride;
    sequence_ = offsets.present() ? packed.holder_of(index_.token) : index_.batch;
    if (sequence_ < 0) return;
    const int end = offsets.present() ? packed.q_starts[(sequence_ + 1) * offsets.batch_stride] : problem_.tokens;
    place_ = problem_.cache.pages.length(sequence_) - (end - index_.token);
    if (place_ >= 0) slot_ = cache_index(problem_.cache.pages, sequence_, place_, 0);
  }

  [[nodiscard]] RowIndex with_head(int head) const { return {index_.batch, index_.token, head}; }

  void load(const View& tensor, int head, int dim) {
    ops_.load(rows_at(tensor, with_head(head)), 1, dim, {row_.data(), 0});
  }

  void rotate() {
    const int step = problem_.interleaved ? 2 : 1;
    const int to_partner = problem_.interleaved ? 1 : pairs_;
    float* channels = row_.data() + problem_.rotary_offset;
    for (int pair = 0; pair < pairs_; ++pair) {
      const float x = channels[pair * step];
      const float y = channels[pair * step + to_partner];
      channels[pair * step] = x * cos_[pair] - y * sin_[pair];
      channels[pair * step + to_partner] = y * cos_[pair] + x * sin_[pair];
    }
  }

  const Append& problem_;
  const TileOps& ops_;
  RowIndex index_;
  int sequence_ = -1;
  int place_ = -1;                // among its sequence's keys
  std::optional<RowIndex> slot_;  // none for a skipped token, outside every sequence, and in one of length 0
  int pairs_ = 0;
  RowValues cos_, sin_, row_;
};

}  // namespace

void append(const Append& problem, const TileOps& ops) {
  const int64_t elements = (int64_t{problem.heads} + 2 * problem.kv_heads) * problem.head_dim;
  const Cache& cache = problem.cache;
  const auto keys = CacheRows::of_keys(cache.k, cache.scales, cache.format, problem.head_dim);
  const auto values = CacheRows::of_values(cache.v, cache.scales, cache.format, problem.v_head_dim);
  for_each_row(problem.packed ? 1 : problem.batch, problem.tokens, 1, elements, [&](RowIndex index) {
    NewToken token(problem, ops, index);
    token.write_queries();
    token.write_keys_and_values(keys, values);
  });
}

}  // namespace onchip::cpu
