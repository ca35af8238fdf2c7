// NVRTC, found and opened at run time.
#pragma once

#include <cstddef>
#include <string>

namespace onchip::cuda {

// The part of nvrtc.h that onchip uses. Each function is named as its symbol, and returns 0 on success.
struct Nvrtc {
  static constexpr int kOutOfMemory = 1;
  static constexpr int kInvalidOption = 5;
  static constexpr int kBuiltinsFailure = 7;

  int (*nvrtcVersion)(int* major, int* minor);
  const char* (*nvrtcGetErrorString)(int result);
  int (*nvrtcCreateProgram)(void** program, const char* text, const char* name, int header_count,
                            const char* const* headers, const char* const* header_names);
  int (*nvrtcDestroyProgram)(void** program);
  int (*nvrtcCompileProgram)(void* program, int option_count, const char* const* options);
  int (*nvrtcGetProgramLogSize)(void* program, size_t* bytes);
  int (*nvrtcGetProgramLog)(void* program, char* log);
  int (*nvrtcGetCUBINSize)(void* program, size_t* bytes);
  int (*nvrtcGetCUBIN)(void* program, char* cubin);

  int version;
  std::string path;
};

// Throws, saying what to install, while no usable NVRTC can be found; each such call searches again.
const Nvrtc& nvrtc();

void add_nvrtc_directory(const std::string& directory);

}  // namespace onchip::cuda
