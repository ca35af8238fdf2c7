#include "core/error.hpp"
#include "gpu/driver/driver.hpp"
#include "gpu/runtime.hpp"

namespace onchip::cuda {
namespace {

int map_type(int dtype) {
  switch (dtype) {
    case ONCHIP_FLOAT32:
      return abi::kMapFloat32;
    case ONCHIP_FLOAT16:
      return abi::kMapFloat16;
    case ONCHIP_BFLOAT16:
      return abi::kMapBfloat16;
    case ONCHIP_INT32:
      return abi::kMapInt32;
    case ONCHIP_INT64:
      return abi::kMapInt64;
    default:
      throw Failure(ONCHIP_INTERNAL_ERROR, "no tensor map has dtype " + std::to_string(dtype));
  }
}

// CUDA numbers both swizzles and L2 promotions so: 0 for none, then 1, 2 and 3 for widths that double from `narrowest`.
int width_code(int bytes, int narrowest) {
  if (bytes == 0) return 0;
  for (int code = 1; code <= 3; ++code) {
    if (bytes == narrowest << (code - 1)) return code;
  }
  throw Failure(ONCHIP_INTERNAL_ERROR, "no tensor map swizzles or promotes " + std::to_string(bytes) + " bytes");
}

std::string describe(const TensorMapShape& shape) {
  std::string text = "encoding a tensor map with sides (size, stride in bytes, box)";
  for (int side = 0; side < shape.rank; ++side) {
    text.append(" (").append(std::to_string(shape.sizes.at(side))).append(", ");
    text.append(side == 0 ? "-" : std::to_string(shape.stride_bytes.at(side - 1))).append(", ");
    text.append(std::to_string(shape.box.at(side))).append(")");
  }
  return text;
}

}  // namespace

void encode_tensor_map(void* map, const TensorMapShape& shape) {
  static constexpr uint32_t kEveryElement[] = {1, 1, 1, 1, 1};
  const abi::Result result = driver().cuTensorMapEncodeTiled(
      map, map_type(shape.dtype), shape.rank, const_cast<void*>(shape.data), shape.sizes.data(),
      shape.stride_bytes.data(), shape.box.data(), kEveryElement, abi::kMapNoInterleave,
      width_code(shape.swizzle_bytes, 32), width_code(shape.l2_promotion_bytes, 64), abi::kMapZeroFill);
  if (result != abi::kSuccess) fail(result, describe(shape));
}

}  // namespace onchip::cuda
