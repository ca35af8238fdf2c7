// Work that is queued on the caller's stream.
#include "gpu/driver/driver.hpp"
#include "gpu/runtime.hpp"

namespace onchip::cuda {
namespace {

bool is_capturing(void* stream) {
  int status = abi::kCaptureStatusNone;
  const abi::Result result = driver().cuStreamIsCapturing(stream, &status);
  if (result == abi::kStreamCaptureImplicit) return true;  // the default stream, which waits for a captured one
  check(result, "asking whether the stream is being captured");
  return status != abi::kCaptureStatusNone;
}

}  // namespace

void launch(const Kernel& kernel, int blocks, int threads, const void* params, void* stream) {
  abi::LaunchAttribute pdl{.id = abi::kProgrammaticStreamSerialization, .value = {1}};
  const abi::LaunchConfig config{
      .grid = {static_cast<unsigned>(blocks), 1, 1},
      .block = {static_cast<unsigned>(threads), 1, 1},
      .shared_bytes = static_cast<unsigned>(kernel.shared_bytes),
      .stream = stream,
      .attributes = &pdl,
      .attribute_count = kernel.pdl ? 1U : 0U,
  };
  void* arguments[] = {const_cast<void*>(params)};
  check(driver().cuLaunchKernelEx(&config, kernel.handle, arguments, nullptr), "launching a kernel");
}

bool copy_to_host(void* to, const void* from, size_t bytes, void* stream) {
  if (is_capturing(stream)) return false;
  const RelaxedCapture relaxed;
  check(driver().cuMemcpyDtoHAsync_v2(to, reinterpret_cast<uintptr_t>(from), bytes, stream), "copying from the GPU");
  check(driver().cuStreamSynchronize(stream), "waiting for the stream");
  return true;
}

}  // namespace onchip::cuda
