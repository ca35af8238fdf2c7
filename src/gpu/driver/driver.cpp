#include "gpu/driver/driver.hpp"

namespace onchip::cuda {
namespace {

constexpr int kOldestDriver = cuda_version(12, 0);  // the first with tensor maps and context-independent kernels

void* open_library() { return dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL); }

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
  const int version = installed_driver_version();
  if (version == 0) fail_without_driver("libcuda.so.1 is a stub, not a driver");
  if (version < kOldestDriver) fail_without_driver("the driver is for CUDA " + version_text(version));
  const Driver opened{{{library}}, version};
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
  if (library == nullptr) return 0;
  const auto get_version = reinterpret_cast<abi::Result (*)(int*)>(dlsym(library, "cuDriverGetVersion"));
  int version = 0;
  return get_version != nullptr && get_version(&version) == abi::kSuccess ? version : 0;
}

void fail(abi::Result result, const std::string& action) {
  throw Failure(result == abi::kOutOfMemory ? ONCHIP_OUT_OF_MEMORY : ONCHIP_CUDA_ERROR,
                action + " failed: " + describe(driver(), result));
}

}  // namespace onchip::cuda
