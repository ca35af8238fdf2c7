// Stream-K for decode. All steps of the batch are numbered, sequence by sequence and within one by sets of KV heads.
// Each worker takes an equal range of them, wherever sequences begin and end. A worker has warps for each head of a
// set, so that heads that lie together in the cache are read together.
#pragma once

#include "common/divisor.h"
#include "common/sequences.h"

namespace onchip {

// The prefix that a sequence leaves to the forward kernel, and where its queries were gathered for that.
struct alignas(8) SharedPrefix {
  int keys, first_token;
};

// The partial results of a sequence's set of heads, and where they go.
struct alignas(16) PartList {
  int first_slot, parts;
  int queries;  // 0 if the sequence is not taken
  int q_origin;
};

struct DecodeSequence {
  Sequence sequence;
  Range keys;
  int steps = 0;
  int cost = 0;  // in steps, for each set; one is added for starting and finishing. 0 if decode does not take it
};

struct DecodePart {
  int set;
  Range steps;  // may be empty
  int slot;
  int next;  // where to look for the worker's next part
};

struct DecodeWork {
  Sequences sequences;
  Visibility visibility;
  const SharedPrefix* prefixes = nullptr;
  int most_queries = 0;  // longer sequences are the forward kernel's
  Divisor group_heads;
  Divisor worker_heads;
  int sets = 0;
  Divisor workers;
  Divisor step_keys;
  // If set, a sequence is cut by its own length alone, and each part goes whole to the worker at its start.
  int fixed_parts = 0;
  int least_fixed_steps = 0;

  [[nodiscard]] ONCHIP_CONSTEXPR bool takes(Lengths lengths) const {
    return lengths.queries > 0 && lengths.queries <= most_queries;
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int head_rows() const { return most_queries * group_heads.value(); }

  [[nodiscard]] ONCHIP_CONSTEXPR i64 slots() const {
    const i64 lists = i64{sequences.count} * sets;
    return fixed_parts > 0 ? lists * fixed_parts : lists + workers.value();
  }

  [[nodiscard]] ONCHIP_CONSTEXPR i64 part_row(int slot, int kv_head, int row) const {
    return (i64{slot} * worker_heads.value() + worker_heads.remainder(kv_head)) * head_rows() + row;
  }

  [[nodiscard]] ONCHIP_INLINE DecodeSequence at(int index) const {
    const Sequence sequence = sequences.at(index);
    Range keys = visibility.keys_of_any({0, sequence.lengths.queries}, sequence.lengths);
    if (prefixes != nullptr) keys.begin = max(keys.begin, prefixes[index].keys);
    const int steps = step_keys.ceil(keys.size());
    return {sequence, keys, steps, takes(sequence.lengths) ? steps + 1 : 0};
  }

  // For a sequence that begins at step `start`, when each worker has `per_worker` steps.
  [[nodiscard]] ONCHIP_INLINE PartList list(const DecodeSequence& own, int start, int per_worker, int set) const {
    if (own.cost == 0) return {};
    const int index = own.sequence.index * sets + set;
    const int begin = start + set * own.cost;
    const int worker = quotient(begin, per_worker);
    const int parts = fixed_parts > 0 ? quotient_up(own.steps, fixed_steps(own))
                                      : quotient_up(begin + own.steps, per_worker) - worker;
    return {fixed_parts > 0 ? index * fixed_parts : index + worker, own.steps > 0 ? parts : 0,
            own.sequence.lengths.queries, own.sequence.q_origin};
  }

  // A worker's first part of a sequence within `left`, which counts from the sequence's first step.
  [[nodiscard]] ONCHIP_INLINE DecodePart first_part(const DecodeSequence& own, Range left, int worker) const {
    const int set = sets > 1 ? quotient(left.begin, own.cost) : 0;
    const int index = own.sequence.index * sets + set;
    const int origin = set * own.cost;
    const Range steps{left.begin - origin, min(left.end - origin, own.steps)};
    if (fixed_parts == 0) return {set, steps, index + worker, origin + own.cost};
    const int fixed = fixed_steps(own), part = quotient_up(steps.begin, fixed), begin = part * fixed;
    if (begin >= steps.end) return {set, {}, 0, origin + own.cost};
    return {set, {begin, min(begin + fixed, own.steps)}, index * fixed_parts + part, origin + begin + 1};
  }

 private:
  [[nodiscard]] ONCHIP_CONSTEXPR int fixed_steps(const DecodeSequence& own) const {
    return max(least_fixed_steps, quotient_up(own.steps, fixed_parts));
  }

  static ONCHIP_CONSTEXPR int quotient_up(int x, int y) { return quotient(x + y - 1, y); }
};

}  // namespace onchip
