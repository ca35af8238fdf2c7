// The operations of a score or mask function, each over many lanes.
#pragma once

#include "cpu/simd/loads.hpp"
#include "cpu/simd/math.hpp"

namespace onchip::cpu::ONCHIP_CPU_ISA {

template <typename Operand, typename Operation>
void map_binary(const Step& step, LineCount count, Operation operation) {
  using Result = decltype(operation(Operand{}, Operand{}));
  const Lines left = step.operands[0], right = step.operands[1], result = step.result;
  for_each_group(count, [&](int line, int first) {
    const Operand* a = left.line<Operand>(line) + first;
    const Operand* b = right.line<Operand>(line) + first;
    Result* to = result.line<Result>(line) + first;
#pragma omp simd
    for (int lane = 0; lane < kMaxLanes; ++lane) to[lane] = operation(a[lane], b[lane]);
  });
}

template <typename Operand, typename Operation>
void map_unary(const Step& step, LineCount count, Operation operation) {
  using Result = decltype(operation(Operand{}));
  const Lines operand = step.operands[0], result = step.result;
  for_each_group(count, [&](int line, int first) {
    const Operand* a = operand.line<Operand>(line) + first;
    Result* to = result.line<Result>(line) + first;
#pragma omp simd
    for (int lane = 0; lane < kMaxLanes; ++lane) to[lane] = operation(a[lane]);
  });
}

template <typename Operation>
void map_vectors(const Step& step, LineCount count, Operation operation) {
  for (int line = 0; line < count.lines; ++line) {
    const float* from = step.operands[0].line<float>(line);
    float* to = step.result.line<float>(line);
    for (int lane = 0; lane < count.lanes; lane += kLanes) store(operation(load(from + lane)), to + lane);
  }
}

// For what has no vector form. It leaves out the lanes that only fill a vector.
template <typename Value, typename... Operands>
void map_lanes(const Step& step, LineCount count, Value (*operation)(Value, Operands...)) {
  for (int line = 0; line < count.lines; ++line) {
    for (int lane = 0; lane < count.lanes; ++lane) {
      step.result.line<Value>(line)[lane] =
          operation(step.operands[0].line<Value>(line)[lane], step.operands[1].line<Operands>(line)[lane]...);
    }
  }
}

template <typename Value>
void choose(const Step& step, LineCount count) {
  for_each_group(count, [&](int line, int first) {
    const int* condition = step.operands[0].line<int>(line) + first;
    const Value* if_true = step.operands[1].line<Value>(line) + first;
    const Value* if_false = step.operands[2].line<Value>(line) + first;
    Value* to = step.result.line<Value>(line) + first;
#pragma omp simd
    for (int lane = 0; lane < kMaxLanes; ++lane) {
      const Value a = if_true[lane], b = if_false[lane];
      to[lane] = condition[lane] != 0 ? a : b;
    }
  });
}

// Most integers are indices. Division and conversion have vector forms only for such small ones.
inline bool fits_31_bits(Lines integers, LineCount count) {
  u64 seen = 0;
  for_each_group({integers.stride == 0 ? 1 : count.lines, count.lanes}, [&](int line, int first) {
    const i64* values = integers.line<i64>(line) + first;
    for (int lane = 0; lane < kMaxLanes; ++lane) seen |= wrapping_add(values[lane], 1 << 30);
  });
  return seen >> 31 == 0;
}

// Exact, because a quotient of such integers is never near enough to a whole number to be rounded to it.
ONCHIP_INLINE int small_quotient(int a, int b) {
  const int quotient = static_cast<int>(__builtin_floor(static_cast<double>(a) / (b + int{b == 0})));
  return b == 0 ? 0 : quotient;
}

inline void divide_integers(const Step& step, LineCount count) {
  const bool is_small = fits_31_bits(step.operands[0], count) && fits_31_bits(step.operands[1], count);
  if (step.op == ONCHIP_OP_FLOOR_DIVIDE) {
    if (!is_small)
      return map_lanes(
          step, count, +[](i64 a, i64 b) { return floor_quotient(a, b); });
    return map_binary<i64>(step, count, [](int a, int b) { return i64{small_quotient(a, b)}; });
  }
  if (!is_small)
    return map_lanes(
        step, count, +[](i64 a, i64 b) { return floor_remainder(a, b, floor_quotient(a, b)); });
  map_binary<i64>(step, count, [](int a, int b) { return i64{(b == 0 ? 0 : a) - small_quotient(a, b) * b}; });
}

// What integers and reals do alike.
template <typename Value>
void evaluate_ordered(const Step& step, LineCount count) {
  switch (step.op) {
    case ONCHIP_OP_WHERE:
      return choose<Value>(step, count);
    case ONCHIP_OP_LESS:
      return map_binary<Value>(step, count, [](Value a, Value b) { return int{a < b}; });
    case ONCHIP_OP_LESS_EQUAL:
      return map_binary<Value>(step, count, [](Value a, Value b) { return int{a <= b}; });
    case ONCHIP_OP_EQUAL:
      return map_binary<Value>(step, count, [](Value a, Value b) { return int{a == b}; });
    default:  // a cast to bool
      return map_unary<Value>(step, count, [](Value a) { return int{a != 0}; });
  }
}

inline void evaluate_bools(const Step& step, LineCount count) {
  switch (step.op) {
    case ONCHIP_OP_WHERE:
      return choose<int>(step, count);
    case ONCHIP_OP_NOT:
      return map_unary<int>(step, count, [](int a) { return a ^ 1; });
    case ONCHIP_OP_AND:
      return map_binary<int>(step, count, [](int a, int b) { return a & b; });
    case ONCHIP_OP_OR:
      return map_binary<int>(step, count, [](int a, int b) { return a | b; });
    case ONCHIP_OP_XOR:
      return map_binary<int>(step, count, [](int a, int b) { return a ^ b; });
    default:  // a cast
      if (step.type == ONCHIP_VALUE_INTEGER) return map_unary<int>(step, count, [](int a) { return i64{a}; });
      return map_unary<int>(step, count, [](int a) { return static_cast<float>(a); });
  }
}

inline void evaluate_integers(const Step& step, LineCount count) {
  const auto unary = [&](auto operation) { map_unary<i64>(step, count, operation); };
  const auto binary = [&](auto operation) { map_binary<i64>(step, count, operation); };
  switch (step.op) {
    case ONCHIP_OP_CAST:
      if (step.type == ONCHIP_VALUE_BOOL) return evaluate_ordered<i64>(step, count);
      if (fits_31_bits(step.operands[0], count)) return unary([](int a) { return static_cast<float>(a); });
      return unary([](i64 a) { return static_cast<float>(a); });
    case ONCHIP_OP_NOT:
      return unary([](i64 a) { return ~a; });
    case ONCHIP_OP_AND:
      return binary([](i64 a, i64 b) { return a & b; });
    case ONCHIP_OP_OR:
      return binary([](i64 a, i64 b) { return a | b; });
    case ONCHIP_OP_XOR:
      return binary([](i64 a, i64 b) { return a ^ b; });
    case ONCHIP_OP_ABS:
      return unary([](i64 a) { return a < 0 ? wrapping_subtract(0, a) : a; });
    case ONCHIP_OP_ADD:
      return binary([](i64 a, i64 b) { return wrapping_add(a, b); });
    case ONCHIP_OP_SUBTRACT:
      return binary([](i64 a, i64 b) { return wrapping_subtract(a, b); });
    case ONCHIP_OP_MULTIPLY:
      return binary([](i64 a, i64 b) { return wrapping_multiply(a, b); });
    case ONCHIP_OP_MINIMUM:
      return binary([](i64 a, i64 b) { return min(a, b); });
    case ONCHIP_OP_MAXIMUM:
      return binary([](i64 a, i64 b) { return max(a, b); });
    case ONCHIP_OP_POWER:
      return map_lanes(
          step, count, +[](i64 a, i64 b) { return integer_power(a, b); });
    case ONCHIP_OP_FLOOR_DIVIDE:
    case ONCHIP_OP_REMAINDER:
      return divide_integers(step, count);
    case ONCHIP_OP_SHIFT_LEFT:
      return binary([](i64 a, i64 b) { return shifted_left(a, b); });
    case ONCHIP_OP_SHIFT_RIGHT:
      return binary([](i64 a, i64 b) { return shifted_right(a, b); });
    default:
      return evaluate_ordered<i64>(step, count);
  }
}

inline void evaluate_reals(const Step& step, LineCount count) {
  const auto unary = [&](auto operation) { map_unary<float>(step, count, operation); };
  const auto binary = [&](auto operation) { map_binary<float>(step, count, operation); };
  switch (step.op) {
    case ONCHIP_OP_CAST:
      if (step.type == ONCHIP_VALUE_BOOL) return evaluate_ordered<float>(step, count);
      return unary([](float a) { return saturated(a); });
    case ONCHIP_OP_ABS:
      return unary([](float a) { return __builtin_fabsf(a); });
    case ONCHIP_OP_ADD:
      return binary([](float a, float b) { return a + b; });
    case ONCHIP_OP_SUBTRACT:
      return binary([](float a, float b) { return a - b; });
    case ONCHIP_OP_MULTIPLY:
      return binary([](float a, float b) { return a * b; });
    case ONCHIP_OP_DIVIDE:
      return binary([](float a, float b) { return a / b; });
    case ONCHIP_OP_MINIMUM:
      return binary([](float a, float b) { return __builtin_isnan(b) ? b : min(a, b); });
    case ONCHIP_OP_MAXIMUM:
      return binary([](float a, float b) { return __builtin_isnan(b) ? b : max(a, b); });
    case ONCHIP_OP_FLOOR:
      return unary([](float a) { return __builtin_floorf(a); });
    case ONCHIP_OP_ROUND:
      return unary([](float a) { return __builtin_rintf(a); });
    case ONCHIP_OP_SQRT:
      return map_vectors(step, count, [](Floats a) { return stdx::sqrt(a); });
    case ONCHIP_OP_EXP:
      return map_vectors(step, count, [](Floats a) { return exponential(at_most(a, 89.0F)); });
    case ONCHIP_OP_TANH:
      return map_vectors(step, count, [](Floats a) { return hyperbolic_tangent(a); });
    case ONCHIP_OP_SIGMOID:
      return map_vectors(step, count, [](Floats a) { return 1.0F / (1.0F + exponential(at_most(-a, 89.0F))); });
    case ONCHIP_OP_POWER:
      return map_lanes(step, count, powf);
    case ONCHIP_OP_EXP2:
      return map_lanes(step, count, exp2f);
    case ONCHIP_OP_EXPM1:
      return map_lanes(step, count, expm1f);
    case ONCHIP_OP_LOG:
      return map_lanes(step, count, logf);
    case ONCHIP_OP_LOG2:
      return map_lanes(step, count, log2f);
    case ONCHIP_OP_LOG1P:
      return map_lanes(step, count, log1pf);
    case ONCHIP_OP_SIN:
      return map_lanes(step, count, sinf);
    case ONCHIP_OP_COS:
      return map_lanes(step, count, cosf);
    case ONCHIP_OP_ERF:
      return map_lanes(step, count, erff);
    default:
      return evaluate_ordered<float>(step, count);
  }
}

inline void evaluate(const Step& step, LineCount count) {
  if (step.op == ONCHIP_OP_LOAD) return load_tensor(step, count);
  if (step.operand_type == ONCHIP_VALUE_BOOL) return evaluate_bools(step, count);
  if (step.operand_type == ONCHIP_VALUE_INTEGER) return evaluate_integers(step, count);
  evaluate_reals(step, count);
}

}  // namespace onchip::cpu::ONCHIP_CPU_ISA
