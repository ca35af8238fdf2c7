// Checks the tensors of one call, each alone and then against each other.
#pragma once

#include <array>

#include "api/overlap.hpp"
#include "api/shape.hpp"

namespace onchip::api {

enum class Purpose {
  kRun,
  kWorkspace,   // data pointers may be null
  kPrecompile,  // a GPU call of which only types, shapes and options count
};

struct Types {
  unsigned bits;  // one for each accepted onchip_dtype
  const char* reason = "";
};

inline constexpr Types kOnlyFloat32{1U << ONCHIP_FLOAT32};
inline constexpr Types kAnyFloat{1U << ONCHIP_FLOAT32 | 1U << ONCHIP_FLOAT16 | 1U << ONCHIP_BFLOAT16};
inline constexpr Types kOnlyInt32{1U << ONCHIP_INT32};
inline constexpr Types kOnlyInt64{1U << ONCHIP_INT64};
inline constexpr Types kOnlyBool{1U << ONCHIP_BOOL};

inline constexpr size_t kGpuBlockAlignment = 256;  // of workspaces and of opaque data

std::string dtype_name(int dtype);

inline bool is_quantized(int dtype) { return dtype == ONCHIP_QUANTIZED || dtype == ONCHIP_QUANTIZED_INT8; }
inline bool is_opaque(int dtype) { return is_quantized(dtype) || dtype == ONCHIP_PREPARED_MASK; }

inline Types type_of_q(int dtype) { return {1U << dtype, ", the dtype of q"}; }
inline Types type_of_q_or_float32(int dtype) {
  return {1U << dtype | kOnlyFloat32.bits, dtype == ONCHIP_FLOAT32 ? ", the dtype of q" : " (the dtype of q)"};
}

enum class Access { kRead, kWrite, kWriteInPlace /* may be exactly one of the tensors that are read */ };

class Operands {
 public:
  // Every tensor must lie on the device of the `first`.
  Operands(Purpose purpose, Name first, int device);

  // The memory of an opaque tensor is left to add_block.
  View add(Name name, const onchip_tensor& tensor, Types types, const Shape& shape, Access access = Access::kRead);

  View add_optional(Name name, const onchip_tensor& tensor, Types types, const Shape& shape,
                    Access access = Access::kRead) {
    return is_given(tensor) ? add(name, tensor, types, shape, access) : View{};
  }

  void add_block(Name name, void* data, int64_t bytes, Access access);

  // No tensor that is written may share memory with any other.
  void check_overlaps() const;

  // For a tensor, already added, that a GPU reads with TMA.
  void check_readable(Name name, const onchip_tensor& tensor) const;

  // For the tensor whose type the others follow.
  void check_gpu_type(Name name, const onchip_tensor& tensor) const;

  // For a tensor, already added, whose last side is a head dim.

  void check_cpu_only(bool used, const char* what) const;

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] Purpose purpose() const { return purpose_; }

 private:
  struct Operand {
    const char* name;
    int index;
    Access access;
    const onchip_tensor* tensor;
    Extent extent;
  };

  void add_memory(Name name, const onchip_tensor& tensor, Access access);

  Purpose purpose_;
  Name first_;
  int device_;
  int count_ = 0;
  // Those that occupy memory. The most are in a merge, or in a backward pass with two functions.
  std::array<Operand, max(2 * ONCHIP_MAX_MERGE_PARTS + 2, 3 * ONCHIP_MAX_FUNCTION_TENSORS + 24)> operands_;
  int block_count_ = 0;
  std::array<onchip_tensor, 4> blocks_;  // as rows of bytes; the most are quantised q, k and v with a prepared mask
};

bool is_readable(const onchip_tensor& tensor);

}  // namespace onchip::api
