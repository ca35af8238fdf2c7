// Score and mask functions: typed nodes in SSA form, and the signature of each operation.
#pragma once

#include <cstdint>
#include <span>

#include "onchip/onchip.h"

namespace onchip {

// A function that was checked. It owns nothing.
struct Function {
  std::span<const onchip_node> nodes;
  const int64_t* integers = nullptr;
  const float* reals = nullptr;
  std::span<const onchip_tensor> tensors;

  [[nodiscard]] bool present() const { return !nodes.empty(); }
  [[nodiscard]] int size() const { return static_cast<int>(nodes.size()); }
  [[nodiscard]] int result() const { return size() - 1; }
  [[nodiscard]] std::span<const int32_t> operands_of(const onchip_node& node) const;
};

// Sets of onchip_value_type.
inline constexpr unsigned kBools = 1U << ONCHIP_VALUE_BOOL;
inline constexpr unsigned kIntegers = 1U << ONCHIP_VALUE_INTEGER;
inline constexpr unsigned kReals = 1U << ONCHIP_VALUE_REAL;

struct Signature {
  const char* name;
  int operands;    // a load has as many as its tensor has dimensions
  unsigned types;  // that its value may have
};

// Null for a number that is no onchip_op.
const Signature* signature_of(int op);

inline bool is_comparison(int op) { return op >= ONCHIP_OP_LESS && op <= ONCHIP_OP_EQUAL; }

// The type of a load from a tensor of this onchip_dtype, or 0 if there is no such load.
int loaded_type(int dtype);

}  // namespace onchip
