// How values get into and out of the lines of a function: from its tensors, from keys, and to the bits of a mask.
#pragma once

#include "common/function/integer_math.h"
#include "cpu/simd/elements.hpp"

namespace onchip::cpu::ONCHIP_CPU_ISA {

// Visits each line and the first lane of each group of kMaxLanes. Loops over such a group have no remainder.
template <typename Visit>
ONCHIP_INLINE void for_each_group(LineCount count, Visit visit) {
  for (int line = 0; line < count.lines; ++line) {
    for (int first = 0; first < count.lanes; first += kMaxLanes) visit(line, first);
  }
}

inline void locate(const onchip_tensor& tensor, const Lines* indices, LineCount count, Lines offsets) {
  for_each_group(count, [&](int line, int first) {
    i64 sums[kMaxLanes] = {};
    i64 margins[kMaxLanes] = {};  // negative once an index is outside its side
    for (int side = 0; side < tensor.rank; ++side) {
      const i64* given = indices[side].line<i64>(line) + first;
      const i64 size = tensor.shape[side];
      const i64 stride = tensor.strides[side];
#pragma omp simd
      for (int lane = 0; lane < kMaxLanes; ++lane) {
        const i64 index = given[lane] + (given[lane] < 0 ? size : 0);
        margins[lane] |= index | wrapping_subtract(size - 1, index);
        sums[lane] = wrapping_add(sums[lane], wrapping_multiply(index, stride));
      }
    }
    i64* to = offsets.line<i64>(line) + first;
#pragma omp simd
    for (int lane = 0; lane < kMaxLanes; ++lane) to[lane] = margins[lane] < 0 ? kOutside : sums[lane];
  });
}

// As in a table of tiles or of buckets, where neighbouring keys have the same index.
inline bool repeats_indices(const Step& step, int line, int lanes) {
  bool repeats = line > 0;
  for (int side = 0; repeats && side < step.tensor->rank; ++side) {
    const Lines indices = step.operands[side];
    repeats = indices.stride == 0 ||
              __builtin_memcmp(indices.line<i64>(line), indices.line<i64>(line - 1), lanes * sizeof(i64)) == 0;
  }
  return repeats;
}

template <typename Stored, typename Widen>
void load_elements(const Step& step, LineCount count, Widen widen) {
  using Value = decltype(widen(Stored{}));
  const auto* elements = static_cast<const Stored*>(step.tensor->data);
  for (int line = 0; line < count.lines; ++line) {
    Value* to = step.result.line<Value>(line);
    if (repeats_indices(step, line, count.lanes)) {
      __builtin_memcpy(to, step.result.line<Value>(line - 1), kPanelRows * sizeof(Value));
      continue;
    }
    Lines indices[ONCHIP_MAX_RANK];
    for (int side = 0; side < step.tensor->rank; ++side) indices[side].data = step.operands[side].line<i64>(line);
    alignas(64) i64 offsets[kPanelRows];
    locate(*step.tensor, indices, {1, count.lanes}, {offsets, 0});
    for (int lane = 0; lane < count.lanes; ++lane) {
      to[lane] = offsets[lane] == kOutside ? Value{} : widen(elements[offsets[lane]]);
    }
  }
}

inline void load_tensor(const Step& step, LineCount count) {
  switch (step.tensor->dtype) {
    case ONCHIP_BOOL:
      return load_elements<u8>(step, count, [](u8 stored) { return int{stored != 0}; });
    case ONCHIP_INT32:
      return load_elements<int>(step, count, [](int stored) { return i64{stored}; });
    case ONCHIP_INT64:
      return load_elements<i64>(step, count, [](i64 stored) { return stored; });
    case ONCHIP_FLOAT16:
      return load_elements<Float16::Stored>(step, count, [](Float16::Stored stored) { return Float16::widen(stored); });
    case ONCHIP_BFLOAT16:
      return load_elements<u16>(step, count, [](u16 stored) { return BFloat16::widen(stored); });
    default:
      return load_elements<float>(step, count, [](float stored) { return stored; });
  }
}

template <typename Value>
void spread_values(const Value* values, LineCount count, Lines to) {
  for_each_group(count, [&](int line, int first) {
    const Value value = values[line];
    Value* lanes = to.line<Value>(line) + first;
#pragma omp simd
    for (int lane = 0; lane < kMaxLanes; ++lane) lanes[lane] = value;
  });
}

inline void spread(const void* values, int type, int first, LineCount count, Lines to) {
  if (type == ONCHIP_VALUE_BOOL) return spread_values(static_cast<const int*>(values) + first, count, to);
  if (type == ONCHIP_VALUE_INTEGER) return spread_values(static_cast<const i64*>(values) + first, count, to);
  spread_values(static_cast<const float*>(values) + first, count, to);
}

inline void hide_false(Lines keeps, int first_key, LineCount count, KeptKeys& kept) {
  for (int line = 0; line < count.lines; ++line) {
    const int bit = first_key + line - kept.keys.begin;
    const int flag = static_cast<int>(1U << bit % kWordKeys);
    for (int row = 0; row < count.lanes; row += kLanes) {
      u32* words = &kept.words[bit / kWordKeys][row];
      store(load(words) & ~((load(keeps.line<int>(line) + row) - 1) & flag), words);
    }
  }
}

}  // namespace onchip::cpu::ONCHIP_CPU_ISA
