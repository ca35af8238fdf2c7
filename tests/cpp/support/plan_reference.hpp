// What plans are held against: the definition of the masks, and the scheduler's walk done one tile at a time.
#pragma once

#include <algorithm>
#include <vector>

#include "common/work_grid.h"
#include "core/problem.hpp"

namespace onchip::plan_test {

inline bool sees(const Visibility& mask, Lengths lengths, i64 row, i64 key) {
  if (row < 0 || row >= lengths.queries || key < 0 || key >= lengths.keys) return false;
  const i64 position = row + lengths.keys - lengths.queries;
  if (mask.left != kOpenSide && key < position - mask.left) return false;
  if (mask.right != kOpenSide && key > position + mask.right) return false;
  return mask.chunk == 0 || (position >= 0 && key / mask.chunk == position / mask.chunk);
}

inline Range overlap(Range a, Range b) { return {std::max(a.begin, b.begin), std::min(a.end, b.end)}; }
inline Range shifted(Range range, int by) { return {range.begin + by, range.end + by}; }
inline bool holds(Range outer, Range inner) { return outer.begin <= inner.begin && inner.end <= outer.end; }

// Tokens numbered through the whole batch, packed or not.
inline int all_queries(const Attention& problem) { return (problem.packed() ? 1 : problem.batch) * problem.q_tokens; }
inline int all_keys(const Attention& problem) { return (problem.packed() ? 1 : problem.batch) * problem.kv_tokens; }

inline int first_query(const Attention& problem, const Sequence& sequence) {
  return sequence.q_origin * (problem.packed() ? 1 : problem.q_tokens);
}

inline int first_key(const Attention& problem, const Sequence& sequence) {
  return sequence.kv_origin * (problem.packed() ? 1 : problem.kv_tokens);
}

inline bool in_tensors(const Attention& problem, const Sequence& sequence) {
  return holds({0, all_queries(problem)}, shifted({0, sequence.lengths.queries}, first_query(problem, sequence))) &&
         holds({0, all_keys(problem)}, shifted({0, sequence.lengths.keys}, first_key(problem, sequence))) &&
         Range{0, std::max(problem.batch, 1)}.contains(sequence.index);
}

// For each query of the batch, found by trying every key of its sequence.
inline std::vector<Range> keys_seen(const Attention& problem) {
  const auto span = [&](const View& starts, int tokens, int i) {
    if (!problem.packed()) return Range{i * tokens, (i + 1) * tokens};
    return Range{starts.as<int>()[i * starts.batch_stride], starts.as<int>()[(i + 1) * starts.batch_stride]};
  };
  std::vector<Range> seen(all_queries(problem));
  for (int i = 0; i < problem.batch; ++i) {
    const Range queries = span(problem.cu_seqlens_q, problem.q_tokens, i);
    const Range keys = span(problem.cu_seqlens_k, problem.kv_tokens, i);
    const Lengths lengths{queries.size(), keys.size()};
    for (int row = 0; row < lengths.queries; ++row) {
      Range& own = seen[queries.begin + row];
      for (int key = 0; key < lengths.keys; ++key) {
        if (!sees(problem.visibility, lengths, row, key)) continue;
        if (own.size() == 0) own.begin = keys.begin + key;
        own.end = keys.begin + key + 1;
      }
    }
  }
  return seen;
}

// Whether each member of `whole` lies in exactly one of `parts`.
inline bool covered_once(Range whole, std::vector<Range> parts) {
  std::ranges::sort(parts, {}, &Range::begin);
  int next = whole.begin;
  for (const Range part : parts) {
    const Range inside = overlap(part, whole);
    if (inside.size() == 0) continue;
    if (inside.begin != next) return false;
    next = inside.end;
  }
  return next == whole.end;
}

// In the order of their tickets.
template <typename Tile, typename Work>
std::vector<Tile> tiles_of(const Work& work) {
  const WorkGrid& grid = work.grid;
  const bool packed = grid.sequences.packed();
  std::vector<Tile> tiles;
  for (int piece = 0; piece < (packed ? grid.sequences.pieces() : 1); ++piece) {
    const int count = packed ? grid.tiles_of_piece(piece) : grid.order.size();
    for (int index = 0; index < count; ++index) work.describe(tiles.emplace_back(), grid.item(piece, index));
  }
  return tiles;
}

}  // namespace onchip::plan_test
