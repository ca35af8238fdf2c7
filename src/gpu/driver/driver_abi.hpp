// The part of cuda.h that onchip uses, so that it builds without the CUDA toolkit. A test holds it against the header.
#pragma once

#include <cstddef>
#include <cstdint>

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
  alignas(8) int value[16];  // a union of 64 bytes, of which onchip sets only the first int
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
struct Functions {
  Result (*cuInit)(unsigned flags);
  Result (*cuGetErrorName)(Result result, const char** name);
  Result (*cuGetErrorString)(Result result, const char** text);

  Result (*cuDeviceGetCount)(int* count);
  Result (*cuDeviceGet)(int* device, int ordinal);
  Result (*cuDeviceGetName)(char* name, int capacity, int device);
  Result (*cuDeviceGetAttribute)(int* value, int attribute, int device);
  Result (*cuDeviceTotalMem_v2)(size_t* bytes, int device);

  Result (*cuDevicePrimaryCtxRetain)(void** context, int device);
  Result (*cuCtxGetCurrent)(void** context);
  Result (*cuCtxGetDevice)(int* device);
  Result (*cuCtxPushCurrent_v2)(void* context);
  Result (*cuCtxPopCurrent_v2)(void** context);

  Result (*cuLibraryLoadData)(void** library, const void* image, int* jit_options, void** jit_values,
                              unsigned jit_count, int* options, void** values, unsigned count);
  Result (*cuLibraryUnload)(void* library);
  Result (*cuLibraryGetKernel)(void** kernel, void* library, const char* name);
  Result (*cuKernelGetFunction)(void** function, void* kernel);
  Result (*cuKernelSetAttribute)(int attribute, int value, void* kernel, int device);
  Result (*cuLaunchKernelEx)(const LaunchConfig* config, void* kernel, void** params, void** extra);

  Result (*cuTensorMapEncodeTiled)(void* map, int type, uint32_t rank, void* data, const uint64_t* sizes,
                                   const uint64_t* stride_bytes, const uint32_t* box, const uint32_t* steps,
                                   int interleave, int swizzle, int l2_promotion, int fill);

  Result (*cuThreadExchangeStreamCaptureMode)(int* mode);
  Result (*cuStreamIsCapturing)(void* stream, int* status);
  Result (*cuStreamSynchronize)(void* stream);
  Result (*cuMemcpyDtoHAsync_v2)(void* to, unsigned long long from, size_t bytes, void* stream);
};

}  // namespace onchip::cuda::abi
