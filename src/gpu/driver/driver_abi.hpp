// The part of cuda.h that onchip uses, so that it builds without the CUDA toolkit. A test holds it against the header.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/driver/shared_library.hpp"

namespace onchip::cuda::abi {

using Result = int;
inline constexpr Result kSuccess = 0;
inline constexpr Result kOutOfMemory = 2;
inline constexpr Result kStreamCaptureImplicit = 906;

inline constexpr int kMultiprocessorCount = 16;
inline constexpr int kMemoryKilohertz = 36;
inline constexpr int kMemoryBusBits = 37;
inline constexpr int kL2CacheSize = 38;
inline constexpr int kComputeCapabilityMajor = 75;
inline constexpr int kComputeCapabilityMinor = 76;

inline constexpr int kMaxDynamicSharedBytes = 8;
inline constexpr int kPreferredSharedPercent = 9;
inline constexpr int kClusterDimension = 4;
inline constexpr int kProgrammaticStreamSerialization = 6;

inline constexpr int kCaptureModeRelaxed = 2;
inline constexpr int kCaptureStatusNone = 0;

inline constexpr int kMapFloat16 = 6;
inline constexpr int kMapBfloat16 = 9;
inline constexpr int kMapNoInterleave = 0;
inline constexpr int kMapSwizzle128 = 3;
inline constexpr int kMapL2Promotion128 = 2;
inline constexpr int kMapZeroFill = 0;

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];  // a union of 64 bytes, of which onchip sets only the first ints
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// Each is named as its symbol. Handles are void*, enumerations and devices are int.
struct Functions : SharedLibrary {
  Result (*cuInit)(unsigned flags) = find("cuInit");
  Result (*cuGetErrorName)(Result result, const char** name) = find("cuGetErrorName");
  Result (*cuGetErrorString)(Result result, const char** text) = find("cuGetErrorString");

  Result (*cuDeviceGetCount)(int* count) = find("cuDeviceGetCount");
  Result (*cuDeviceGet)(int* device, int ordinal) = find("cuDeviceGet");
  Result (*cuDeviceGetName)(char* name, int capacity, int device) = find("cuDeviceGetName");
  Result (*cuDeviceGetAttribute)(int* value, int attribute, int device) = find("cuDeviceGetAttribute");
  Result (*cuDeviceTotalMem_v2)(size_t* bytes, int device) = find("cuDeviceTotalMem_v2");

  Result (*cuDevicePrimaryCtxRetain)(void** context, int device) = find("cuDevicePrimaryCtxRetain");
  Result (*cuCtxGetCurrent)(void** context) = find("cuCtxGetCurrent");
  Result (*cuCtxGetDevice)(int* device) = find("cuCtxGetDevice");
  Result (*cuCtxPushCurrent_v2)(void* context) = find("cuCtxPushCurrent_v2");
  Result (*cuCtxPopCurrent_v2)(void** context) = find("cuCtxPopCurrent_v2");

  Result (*cuLibraryLoadData)(void** library, const void* image, int* jit_options, void** jit_values,
                              unsigned jit_count, int* options, void** values,
                              unsigned count) = find("cuLibraryLoadData");
  Result (*cuLibraryUnload)(void* library) = find("cuLibraryUnload");
  Result (*cuLibraryGetKernel)(void** kernel, void* library, const char* name) = find("cuLibraryGetKernel");
  Result (*cuKernelGetFunction)(void** function, void* kernel) = find("cuKernelGetFunction");
  Result (*cuKernelSetAttribute)(int attribute, int value, void* kernel, int device) = find("cuKernelSetAttribute");
  Result (*cuLaunchKernelEx)(const LaunchConfig* config, void* kernel, void** params,
                             void** extra) = find("cuLaunchKernelEx");

  Result (*cuTensorMapEncodeTiled)(void* map, int type, uint32_t rank, void* data, const uint64_t* sizes,
                                   const uint64_t* stride_bytes, const uint32_t* box, const uint32_t* steps,
                                   int interleave, int swizzle, int l2_promotion,
                                   int fill) = find("cuTensorMapEncodeTiled");

  Result (*cuThreadExchangeStreamCaptureMode)(int* mode) = find("cuThreadExchangeStreamCaptureMode");
  Result (*cuStreamIsCapturing)(void* stream, int* status) = find("cuStreamIsCapturing");
  Result (*cuStreamSynchronize)(void* stream) = find("cuStreamSynchronize");
  Result (*cuMemcpyDtoHAsync_v2)(void* to, unsigned long long from, size_t bytes,
                                 void* stream) = find("cuMemcpyDtoHAsync_v2");
};

}  // namespace onchip::cuda::abi
