// Holds onchip's own declarations of the driver and of NVRTC against the real headers. Compiling this is the test.
#include <cuda.h>
#include <nvrtc.h>

#include <type_traits>

#include "gpu/driver/driver_abi.hpp"
#include "gpu/jit/nvrtc.hpp"

namespace onchip::cuda::abi {
namespace {

// Whether two types are passed alike: by size, by levels of pointer, and by the size of what they point to.
template <typename Ours, typename Theirs>
constexpr bool alike() {
  if constexpr (std::is_void_v<Ours>) {
    return true;  // an opaque handle
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return alike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else {
    return sizeof(Ours) == sizeof(Theirs) && !std::is_pointer_v<Ours> && !std::is_pointer_v<Theirs>;
  }
}

template <typename Ours, typename Theirs>
constexpr bool kCalledAlike = false;

template <typename OurResult, typename... Ours, typename TheirResult, typename... Theirs>
constexpr bool kCalledAlike<OurResult (*)(Ours...), TheirResult (*)(Theirs...)> = alike<OurResult, TheirResult>() &&
                                                                                  (alike<Ours, Theirs>() && ...);

#define ONCHIP_SAME(Table, name) static_assert(kCalledAlike<decltype(Table::name), decltype(&::name)>)
ONCHIP_SAME(Functions, cuInit);
ONCHIP_SAME(Functions, cuGetErrorName);
ONCHIP_SAME(Functions, cuGetErrorString);
ONCHIP_SAME(Functions, cuDeviceGetCount);
ONCHIP_SAME(Functions, cuDeviceGet);
ONCHIP_SAME(Functions, cuDeviceGetName);
ONCHIP_SAME(Functions, cuDeviceGetAttribute);
ONCHIP_SAME(Functions, cuDeviceTotalMem_v2);
ONCHIP_SAME(Functions, cuDevicePrimaryCtxRetain);
ONCHIP_SAME(Functions, cuCtxGetCurrent);
ONCHIP_SAME(Functions, cuCtxGetDevice);
ONCHIP_SAME(Functions, cuCtxPushCurrent_v2);
ONCHIP_SAME(Functions, cuCtxPopCurrent_v2);
ONCHIP_SAME(Functions, cuLibraryLoadData);
ONCHIP_SAME(Functions, cuLibraryUnload);
ONCHIP_SAME(Functions, cuLibraryGetKernel);
ONCHIP_SAME(Functions, cuKernelGetFunction);
ONCHIP_SAME(Functions, cuKernelSetAttribute);
ONCHIP_SAME(Functions, cuLaunchKernelEx);
ONCHIP_SAME(Functions, cuTensorMapEncodeTiled);
ONCHIP_SAME(Functions, cuThreadExchangeStreamCaptureMode);
ONCHIP_SAME(Functions, cuStreamIsCapturing);
ONCHIP_SAME(Functions, cuStreamSynchronize);
ONCHIP_SAME(Functions, cuMemcpyDtoHAsync_v2);

ONCHIP_SAME(Nvrtc, nvrtcVersion);
ONCHIP_SAME(Nvrtc, nvrtcGetErrorString);
ONCHIP_SAME(Nvrtc, nvrtcCreateProgram);
ONCHIP_SAME(Nvrtc, nvrtcDestroyProgram);
ONCHIP_SAME(Nvrtc, nvrtcCompileProgram);
ONCHIP_SAME(Nvrtc, nvrtcGetProgramLogSize);
ONCHIP_SAME(Nvrtc, nvrtcGetProgramLog);
ONCHIP_SAME(Nvrtc, nvrtcGetCUBINSize);
ONCHIP_SAME(Nvrtc, nvrtcGetCUBIN);

static_assert(kSuccess == CUDA_SUCCESS);
static_assert(kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(kStreamCaptureImplicit == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
static_assert(kMultiprocessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(kMemoryKilohertz == CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
static_assert(kMemoryBusBits == CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
static_assert(kL2CacheSize == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
static_assert(kComputeCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kComputeCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kPreferredSharedPercent == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT);
static_assert(kMaxDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(kClusterDimension == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
static_assert(kProgrammaticStreamSerialization == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kCaptureStatusNone == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(kMapNoInterleave == CU_TENSOR_MAP_INTERLEAVE_NONE);
static_assert(kMapSwizzle128 == CU_TENSOR_MAP_SWIZZLE_128B);
static_assert(kMapL2Promotion128 == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
static_assert(kMapZeroFill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
static_assert(kMapFloat16 == CU_TENSOR_MAP_DATA_TYPE_FLOAT16);
static_assert(kMapBfloat16 == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
static_assert(Nvrtc::kOutOfMemory == NVRTC_ERROR_OUT_OF_MEMORY);
static_assert(Nvrtc::kBuiltinsFailure == NVRTC_ERROR_BUILTIN_OPERATION_FAILURE);

static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(offsetof(LaunchAttribute, value) == offsetof(CUlaunchAttribute, value));
static_assert(sizeof(LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(offsetof(LaunchConfig, grid) == offsetof(CUlaunchConfig, gridDimX));
static_assert(offsetof(LaunchConfig, block) == offsetof(CUlaunchConfig, blockDimX));
static_assert(offsetof(LaunchConfig, shared_bytes) == offsetof(CUlaunchConfig, sharedMemBytes));
static_assert(offsetof(LaunchConfig, stream) == offsetof(CUlaunchConfig, hStream));
static_assert(offsetof(LaunchConfig, attributes) == offsetof(CUlaunchConfig, attrs));
static_assert(offsetof(LaunchConfig, attribute_count) == offsetof(CUlaunchConfig, numAttrs));

}  // namespace
}  // namespace onchip::cuda::abi
