#include "core/function.hpp"

#include <iterator>

#include "common/function/interval.h"

namespace onchip {
namespace {

constexpr unsigned kNumbers = kIntegers | kReals;
constexpr unsigned kBits = kBools | kIntegers;
constexpr unsigned kAllValues = kBools | kNumbers;

// In the order of onchip_op.
constexpr Signature kSignatures[] = {
    {"score", 0, kReals},
    {"batch", 0, kIntegers},
    {"head", 0, kIntegers},
    {"row", 0, kIntegers},
    {"position", 0, kIntegers},
    {"key", 0, kIntegers},
    {"number", 0, kAllValues},
    {"load", 0, kAllValues},
    {"cast", 1, kAllValues},
    {"where", 3, kAllValues},
    {"less", 2, kBools},
    {"less_equal", 2, kBools},
    {"equal", 2, kBools},
    {"not", 1, kBits},
    {"and", 2, kBits},
    {"or", 2, kBits},
    {"xor", 2, kBits},
    {"abs", 1, kNumbers},
    {"add", 2, kNumbers},
    {"subtract", 2, kNumbers},
    {"multiply", 2, kNumbers},
    {"minimum", 2, kNumbers},
    {"maximum", 2, kNumbers},
    {"power", 2, kNumbers},
    {"floor_divide", 2, kIntegers},
    {"remainder", 2, kIntegers},
    {"shift_left", 2, kIntegers},
    {"shift_right", 2, kIntegers},
    {"divide", 2, kReals},
    {"floor", 1, kReals},
    {"round", 1, kReals},
    {"sqrt", 1, kReals},
    {"exp", 1, kReals},
    {"exp2", 1, kReals},
    {"expm1", 1, kReals},
    {"log", 1, kReals},
    {"log2", 1, kReals},
    {"log1p", 1, kReals},
    {"tanh", 1, kReals},
    {"sigmoid", 1, kReals},
    {"sin", 1, kReals},
    {"cos", 1, kReals},
    {"erf", 1, kReals},
};
static_assert(std::size(kSignatures) == ONCHIP_OP_ERF);
static_assert(int{interval::kCast} == ONCHIP_OP_CAST && int{interval::kShiftRight} == ONCHIP_OP_SHIFT_RIGHT);

}  // namespace

std::span<const int32_t> Function::operands_of(const onchip_node& node) const {
  const int count = node.op == ONCHIP_OP_LOAD ? tensors[node.slot].rank : signature_of(node.op)->operands;
  return {node.operands, static_cast<size_t>(count)};
}

const Signature* signature_of(int op) {
  return op >= 1 && op <= std::ssize(kSignatures) ? &kSignatures[op - 1] : nullptr;
}

int loaded_type(int dtype) {
  if (dtype == ONCHIP_BOOL) return ONCHIP_VALUE_BOOL;
  if (dtype == ONCHIP_INT32 || dtype == ONCHIP_INT64) return ONCHIP_VALUE_INTEGER;
  return dtype == ONCHIP_FLOAT32 || dtype == ONCHIP_FLOAT16 || dtype == ONCHIP_BFLOAT16 ? ONCHIP_VALUE_REAL : 0;
}

}  // namespace onchip
