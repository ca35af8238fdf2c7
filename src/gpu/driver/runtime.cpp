// What a call asks of the driver each time: launches, tensor maps and copies.
#include "gpu/runtime.hpp"

#include <cstring>

#include "gpu/driver/driver.hpp"

namespace onchip::cuda {

void launch(const Kernel& kernel, int blocks, int threads, const void* params, void* stream) {
  abi::LaunchAttribute attributes[2];
  unsigned count = 0;
  if (kernel.pdl) attributes[count++] = {.id = abi::kProgrammaticStreamSerialization, .value = {1}};
  if (kernel.cluster > 1) attributes[count++] = {.id = abi::kClusterDimension, .value = {kernel.cluster, 1, 1}};
  const abi::LaunchConfig config{
      .grid = {static_cast<unsigned>(blocks * kernel.cluster), 1, 1},
      .block = {static_cast<unsigned>(threads), 1, 1},
      .shared_bytes = static_cast<unsigned>(kernel.shared_bytes),
      .stream = stream,
      .attributes = attributes,
      .attribute_count = count,
  };
  void* arguments[] = {const_cast<void*>(params)};
  check(driver().cuLaunchKernelEx(&config, kernel.handle, arguments, nullptr), "launching a kernel");
}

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
    action += joined({" (", sizes[side], ", ", side == 0 ? Phrase("-") : strides[side - 1], ", ", box[side], ")"});
  }
  fail(result, action);
}

bool copy_to_host(void* to, const void* from, size_t bytes, void* stream) {
  int status = abi::kCaptureStatusNone;
  const abi::Result result = driver().cuStreamIsCapturing(stream, &status);
  if (result == abi::kStreamCaptureImplicit) return false;  // the default stream, which waits for a captured one
  check(result, "asking whether the stream is being captured");
  if (status != abi::kCaptureStatusNone) return false;
  const RelaxedCapture relaxed;
  check(driver().cuMemcpyDtoHAsync_v2(to, reinterpret_cast<uintptr_t>(from), bytes, stream), "copying from the GPU");
  check(driver().cuStreamSynchronize(stream), "waiting for the stream");
  return true;
}

}  // namespace onchip::cuda
