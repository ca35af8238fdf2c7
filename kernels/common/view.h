// How the backends and the kernels address a tensor.
#pragma once

#include "common/portable.h"

namespace onchip {

// Members of onchip_dtype, for code that cannot include the C header.
inline constexpr int kFloat32 = 1;
inline constexpr int kFloat16 = 2;
inline constexpr int kBFloat16 = 3;
inline constexpr int kE4M3 = 6;
inline constexpr int kInt8 = 11;

// Any tensor as [batch, token, head, dim]; strides are in elements. A side that the tensor lacks (the batch of a packed
// tensor, the dim of an LSE, the tokens of slopes), or has with length 1, has stride 0.
struct View {
  void* data = nullptr;
  int dtype = 0;  // an onchip_dtype; 0 when the tensor is absent
  i64 batch_stride = 0;
  i64 token_stride = 0;
  i64 head_stride = 0;
  i64 dim_stride = 0;

  [[nodiscard]] ONCHIP_CONSTEXPR bool present() const { return dtype != 0; }

  [[nodiscard]] ONCHIP_CONSTEXPR i64 offset(i64 batch, i64 token, i64 head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }

  template <typename T>
  [[nodiscard]] ONCHIP_INLINE T* as() const {
    return static_cast<T*>(data);
  }
};

}  // namespace onchip
