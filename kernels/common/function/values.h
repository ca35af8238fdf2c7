// What the host and the kernels both know of score and mask functions.
#pragma once

#include "common/divisor.h"
#include "common/function/interval.h"

namespace onchip::function {

// What a kernel is specialised on.
struct Kind {
  i64 code = 0;  // the hash of the generated code; 0 without functions
  bool scores = false;
  bool masks = false;
  // The score function's traits; see ScoreKind.
  bool nonlinear = false;
  bool positional = false;
  int registers = 0;
  // A copy for each score of a fragment would take minutes to compile, so it is called. Calls serialise wgmma.
  bool is_long = false;

  bool operator==(const Kind&) const = default;
};

// The other members of onchip_dtype that a captured tensor may have.
inline constexpr int kInt32 = 4;
inline constexpr int kInt64 = 5;
inline constexpr int kBool = 7;

inline constexpr int kMostSides = 4;

// Sides past its rank have size 1.
struct Tensor {
  void* data = nullptr;
  // If set, the bounds of each group of elements along one side. The other sides go first, in their order.
  Interval* summary = nullptr;
  i64 sizes[kMostSides] = {1, 1, 1, 1};
  i64 strides[kMostSides] = {};
};

inline constexpr int kSummaryGroup = 32;

// Python's division by a number of the call, for dividends above -2^31.
struct Divider {
  Divisor size;
  int sign = 0;

  static ONCHIP_CONSTEXPR Divider of(int divisor) {
    return {Divisor(max(max(divisor, -divisor), 1)), clamped(divisor, -1, 1)};
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int quotient(int x) const {
    const int flip = (x * sign) >> 31;
    return size.floor((x * sign) ^ flip) ^ flip;
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int remainder(int x) const {
    return static_cast<int>(static_cast<u32>(x * sign) - static_cast<u32>(quotient(x)) * size.value()) * sign;
  }
};

// The run-time values of both functions. They follow a kernel's other parameters in its argument.
template <int kTensors, int kIntegers, int kDividers, int kReals>
struct ValuesOf {
  Tensor tensors[kTensors];
  i64 integers[kIntegers];
  Divider dividers[kDividers];
  float reals[kReals];
};

// So many reals that depend on no row or key are computed ahead of the scores.
inline constexpr int kHeadTerms = 2;

// The blocks of scores in which each element of a load has the same index.
enum Walk : u8 { kAlongRows, kAlongKeys, kAlongDiagonals, kSingleBlocks };

// A load of the score function whose tensor gets a gradient.
struct LearnedLoad {
  int node = -1;  // none
  Walk walk = kSingleBlocks;

  bool operator==(const LearnedLoad&) const = default;

  [[nodiscard]] ONCHIP_CONSTEXPR bool present() const { return node >= 0; }
};

}  // namespace onchip::function
