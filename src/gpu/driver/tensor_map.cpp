#include <cstring>

#include "gpu/driver/driver.hpp"
#include "gpu/runtime.hpp"
#include "onchip/onchip.h"

namespace onchip::cuda {

void encode_tensor_map(void* map, const TensorMapShape& shape) {
  static constexpr uint32_t kEveryElement[] = {1, 1, 1, 1};
  const auto& [data, dtype, sizes, strides, box] = shape;
  // The driver needs this alignment, and GCC 12 may not give it to a temporary that holds a returned map.
  alignas(64) char aligned[128];
  const abi::Result result = driver().cuTensorMapEncodeTiled(
      aligned, dtype == ONCHIP_FLOAT16 ? abi::kMapFloat16 : abi::kMapBfloat16, sizes.size(), const_cast<void*>(data),
      sizes.data(), strides.data(), box.data(), kEveryElement, abi::kMapNoInterleave, abi::kMapSwizzle128,
      abi::kMapL2Promotion128, abi::kMapZeroFill);
  std::memcpy(map, aligned, sizeof aligned);
  if (result == abi::kSuccess) return;
  std::string action = "encoding a tensor map with sides (size, stride in bytes, box)";
  for (size_t side = 0; side < sizes.size(); ++side) {
    action.append(" (").append(std::to_string(sizes[side])).append(", ");
    action.append(side == 0 ? "-" : std::to_string(strides[side - 1])).append(", ");
    action.append(std::to_string(box[side])).append(")");
  }
  fail(result, action);
}

}  // namespace onchip::cuda
