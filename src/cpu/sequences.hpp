// The sequences of a batch, packed or not, and the pieces of work that they are cut into.
#pragma once

#include <functional>
#include <vector>

#include "cpu/tensors.hpp"

namespace onchip::cpu {

struct Sequence {
  int index = 0;
  int batch = 0;  // its place on the tensors' batch side: 0 when packed
  int first_query = 0;
  int first_key = 0;
  Lengths lengths;
};

// Some of the rows that read one KV head of one sequence, against some of its keys. Rows are numbered token by token
// with the query heads of the group side by side, so that they share each pass over K and V (GQA packing).
struct Work {
  Sequence sequence;
  int kv_head = 0;
  int group = 1;
  int64_t first_row = 0;
  int64_t rows = 0;
  Range keys;
  const int* listed = nullptr;  // if set, the rows are of one token, and its keys count places in this list

  [[nodiscard]] int token_of(int64_t row) const {
    // A 64-bit division is slow enough to show in short sequences.
    return static_cast<int>(group > 1 ? (first_row + row) / group : first_row + row);
  }

  [[nodiscard]] Range tokens() const { return {token_of(0), token_of(rows - 1) + 1}; }

  [[nodiscard]] RowIndex query_index(int64_t row) const {
    const int token = token_of(row);
    const auto member = static_cast<int>(first_row + row - int64_t{token} * group);
    return {sequence.batch, sequence.first_query + token, kv_head * group + member};
  }

  [[nodiscard]] RowIndex key_index(int key) const {
    return {sequence.batch, sequence.first_key + (listed != nullptr ? listed[key] : key), kv_head};
  }

  // At most `count` of its rows, from `row` on.
  [[nodiscard]] Work slice(int64_t row, int64_t count) const {
    return {sequence, kv_head, group, first_row + row, min(count, rows - row), keys, listed};
  }
};

// All rows and keys of one KV head of one sequence. With `pages`, its keys are those in the cache, counted from 0.
Work whole_head(const Attention& problem, int sequence, int kv_head, const Pages* pages = nullptr);

// Every KV head of every sequence.
std::vector<Work> whole_heads(const Attention& problem, const Pages* pages = nullptr);

// A list holds only keys that its token sees.
inline Visibility visibility_of(const Attention& problem, const Work& work) {
  return work.listed != nullptr ? Visibility{} : problem.visibility;
}

// Tasks are cut at multiples of this many rows, so that a panel has the same rows however many tasks there are.
inline int rows_between_cuts(const Attention& problem) {
  return problem.indices.present() ? problem.heads / problem.kv_heads : kPanelRows;
}

// The part of work.keys that some row of the work sees.
Range visible_keys(const Attention& problem, const Work& work);

// An estimate, in multiply-adds of the forward pass.
double cost_of(const Attention& problem, const Work& work);

// Visits the rows of a packed tensor that lie before the first sequence or after the last.
void for_each_padding_row(const Attention& problem, const View& cu_seqlens, int tokens, int heads,
                          const std::function<void(RowIndex)>& visit);

inline Range intersect(Range a, Range b) { return {max(a.begin, b.begin), min(a.end, b.end)}; }

// The first tile of a range. Tiles end on multiples of kTileKeys, so a row's sums do not depend on its neighbours.
inline Range first_tile(Range keys) { return {keys.begin, min(round_up(keys.begin + 1, kTileKeys), keys.end)}; }

}  // namespace onchip::cpu
