#include "gpu/driver/driver.hpp"

#include "gpu/driver/shared_library.hpp"

namespace onchip::cuda {
namespace {

constexpr int kOldestDriver = cuda_version(12, 0);  // the first with tensor maps and context-independent kernels

void* open_library() { return dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL); }

int version_of(void* library) {
  abi::Result (*get_version)(int*) = nullptr;
  int version = 0;
  return find_symbol(library, "cuDriverGetVersion", get_version) && get_version(&version) == abi::kSuccess ? version
                                                                                                           : 0;
}

void bind(void* library, abi::Functions& functions) {
#define ONCHIP_BIND(name) require_symbol(library, #name, functions.name)
  ONCHIP_BIND(cuInit);
  ONCHIP_BIND(cuGetErrorName);
  ONCHIP_BIND(cuGetErrorString);
  ONCHIP_BIND(cuDeviceGetCount);
  ONCHIP_BIND(cuDeviceGet);
  ONCHIP_BIND(cuDeviceGetName);
  ONCHIP_BIND(cuDeviceGetAttribute);
  ONCHIP_BIND(cuDeviceTotalMem_v2);
  ONCHIP_BIND(cuDevicePrimaryCtxRetain);
  ONCHIP_BIND(cuCtxGetCurrent);
  ONCHIP_BIND(cuCtxGetDevice);
  ONCHIP_BIND(cuCtxPushCurrent_v2);
  ONCHIP_BIND(cuCtxPopCurrent_v2);
  ONCHIP_BIND(cuLibraryLoadData);
  ONCHIP_BIND(cuLibraryUnload);
  ONCHIP_BIND(cuLibraryGetKernel);
  ONCHIP_BIND(cuKernelGetFunction);
  ONCHIP_BIND(cuKernelSetAttribute);
  ONCHIP_BIND(cuLaunchKernelEx);
  ONCHIP_BIND(cuTensorMapEncodeTiled);
  ONCHIP_BIND(cuThreadExchangeStreamCaptureMode);
  ONCHIP_BIND(cuStreamIsCapturing);
  ONCHIP_BIND(cuStreamSynchronize);
  ONCHIP_BIND(cuMemcpyDtoHAsync_v2);
#undef ONCHIP_BIND
}

std::string describe(const abi::Functions& functions, abi::Result result) {
  const char* name = nullptr;
  const char* text = nullptr;
  functions.cuGetErrorName(result, &name);
  functions.cuGetErrorString(result, &text);
  if (name == nullptr || text == nullptr) return "CUDA error " + std::to_string(result);
  return std::string(text) + " (" + name + ")";
}

[[noreturn]] void fail_without_driver(const std::string& reason) {
  throw Failure(ONCHIP_MISSING_DEPENDENCY,
                reason + "; GPU calls need an NVIDIA driver for CUDA " + version_text(kOldestDriver) + " or later");
}

Driver open_driver() {
  void* library = open_library();
  if (library == nullptr) fail_without_driver("no CUDA driver was found (" + loader_error() + ")");
  Driver opened{};
  opened.version = version_of(library);
  if (opened.version == 0) fail_without_driver("libcuda.so.1 is a stub, not a driver");
  if (opened.version < kOldestDriver) fail_without_driver("the driver is for CUDA " + version_text(opened.version));
  bind(library, opened);
  if (const abi::Result result = opened.cuInit(0); result != abi::kSuccess) {
    throw Failure(ONCHIP_CUDA_ERROR, "the CUDA driver did not start: " + describe(opened, result));
  }
  return opened;
}

}  // namespace

const Driver& driver() {
  static const Driver opened = open_driver();
  return opened;
}

int installed_driver_version() {
  void* library = open_library();
  return library == nullptr ? 0 : version_of(library);
}

void fail(abi::Result result, const std::string& action) {
  throw Failure(result == abi::kOutOfMemory ? ONCHIP_OUT_OF_MEMORY : ONCHIP_CUDA_ERROR,
                action + " failed: " + describe(driver(), result));
}

}  // namespace onchip::cuda
