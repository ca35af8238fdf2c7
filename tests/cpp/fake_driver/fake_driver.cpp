// Written against the real cuda.h, whose macros give these functions their versioned symbol names.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
#include "fake_driver.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <iterator>
#include <utility>

namespace {

struct Gpu {
  const char* name;
  int major, minor;
};

constexpr Gpu kGpus[] = {{"T4", 7, 5}, {"H100", 9, 0},  {"H100", 9, 0},      {"A100", 8, 0},
                         {"L4", 8, 9}, {"B200", 10, 0}, {"RTX 5090", 12, 0}, {"Unheard of", 14, 2}};
constexpr int kDevices = std::size(kGpus);
int primary_contexts[kDevices];
std::deque<FakeKernel> kernels;  // one for each library; onchip keeps their handles for good
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// What a call that needs a context, and may allocate or wait, returns.
CUresult blocking_call() {
  if (fake_contexts().empty()) return CUDA_ERROR_INVALID_CONTEXT;
  const bool forbidden = fake_driver().capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  return forbidden ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

template <typename To, typename From>
CUresult give(To* to, From value) {
  *to = value;
  return CUDA_SUCCESS;
}

}  // namespace

FakeDriver& fake_driver() {
  static FakeDriver state;
  return state;
}

std::vector<int>& fake_contexts() {
  thread_local std::vector<int> contexts;
  return contexts;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, fake_driver().version); }
CUresult cuGetErrorName(CUresult, const char** name) { return give(name, "FAKE_ERROR"); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "refused"); }

CUresult cuDeviceGetCount(int* count) { return give(count, kDevices); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }

CUresult cuDeviceGetName(char* name, int capacity, CUdevice device) {
  std::snprintf(name, capacity, "%s", kGpus[device].name);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return give(value, kGpus[device].major);
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) return give(value, kGpus[device].minor);
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return give(value, 132);
  if (attribute == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE) return give(value, 50 << 20);
  if (attribute == CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) return give(value, 2'619'000);
  if (attribute == CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) return give(value, 5120);
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) { return give(bytes, size_t{device == 0 ? 40U : 80U} << 30); }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, reinterpret_cast<CUcontext>(&primary_contexts[device]));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return fake_contexts().empty() ? give(context, nullptr) : cuDevicePrimaryCtxRetain(context, fake_contexts().back());
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return fake_contexts().empty() ? CUDA_ERROR_INVALID_CONTEXT : give(device, fake_contexts().back());
}

CUresult cuCtxPushCurrent(CUcontext context) {
  fake_contexts().push_back(static_cast<int>(reinterpret_cast<int*>(context) - primary_contexts));
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  fake_contexts().pop_back();
  return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned, CUlibraryOption*,
                           void**, unsigned) {
  if (std::memcmp(image, "\177ELF", 4) != 0) return CUDA_ERROR_INVALID_IMAGE;
  ++fake_driver().libraries;
  kernels.emplace_back().image = static_cast<const char*>(image);
  *library = reinterpret_cast<CUlibrary>(&kernels.back());
  return blocking_call();
}

CUresult cuLibraryUnload(CUlibrary) { return give(&fake_driver().libraries, fake_driver().libraries - 1); }

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  fake_driver().kernel = reinterpret_cast<FakeKernel*>(library);
  fake_driver().kernel->name = name;
  return give(kernel, reinterpret_cast<CUkernel>(library));
}

// With lazy loading, this is where a bad image shows.
CUresult cuKernelGetFunction(CUfunction*, CUkernel kernel) {
  if (fake_driver().images_to_reject-- > 0) return CUDA_ERROR_INVALID_IMAGE;
  cuCtxGetDevice(&reinterpret_cast<FakeKernel*>(kernel)->loaded_on);
  return blocking_call();
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice device) {
  if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
    return give(&reinterpret_cast<FakeKernel*>(kernel)->shared_percent, value);
  }
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  reinterpret_cast<FakeKernel*>(kernel)->shared_limit = value;
  reinterpret_cast<FakeKernel*>(kernel)->shared_limit_device = device;
  return blocking_call();
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** arguments, void**) {
  if (fake_driver().on_launch) fake_driver().on_launch(*reinterpret_cast<FakeKernel*>(kernel), *config, arguments[0]);
  return fake_contexts().empty() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion l2_promotion, CUtensorMapFloatOOBfill) {
  if (rank != 4 || reinterpret_cast<uintptr_t>(map) % 64 != 0) return CUDA_ERROR_INVALID_VALUE;
  const FakeMap made{data,
                     type,
                     swizzle,
                     l2_promotion,
                     {sizes[0], sizes[1], sizes[2], sizes[3]},
                     {strides[0], strides[1], strides[2]},
                     {box[0], box[1], box[2], box[3]},
                     {steps[0], steps[1], steps[2], steps[3]}};
  // The limits that the driver's manual gives.
  const bool valid = reinterpret_cast<uintptr_t>(data) % 16 == 0 && std::ranges::min(made.sizes) > 0 &&
                     (strides[0] | strides[1] | strides[2]) % 16 == 0 && std::ranges::min(made.box) > 0 &&
                     std::ranges::max(made.box) <= 256;
  if (!valid) return CUDA_ERROR_INVALID_VALUE;
  static_assert(sizeof made <= sizeof *map);
  std::memcpy(map, &made, sizeof made);
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return give(mode, std::exchange(capture_mode, *mode));
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return give(status, fake_driver().capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE);
}

CUresult cuStreamSynchronize(CUstream) { return blocking_call(); }

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream) {
  std::memcpy(to, reinterpret_cast<void*>(from), bytes);
  return blocking_call();
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
