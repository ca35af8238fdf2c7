// NVRTC, found and opened at run time.
#pragma once

#include <cstddef>
#include <string>

#include "gpu/driver/shared_library.hpp"

namespace onchip::cuda {

// The part of nvrtc.h that onchip uses. Each function is named as its symbol, and returns 0 on success.
struct Nvrtc : SharedLibrary {
  static constexpr int kOutOfMemory = 1;
  static constexpr int kInvalidOption = 5;
  static constexpr int kBuiltinsFailure = 7;

  int (*nvrtcVersion)(int* major, int* minor) = find("nvrtcVersion");
  const char* (*nvrtcGetErrorString)(int result) = find("nvrtcGetErrorString");
  int (*nvrtcCreateProgram)(void** program, const char* text, const char* name, int header_count,
                            const char* const* headers, const char* const* header_names) = find("nvrtcCreateProgram");
  int (*nvrtcDestroyProgram)(void** program) = find("nvrtcDestroyProgram");
  int (*nvrtcCompileProgram)(void* program, int option_count, const char* const* options) = find("nvrtcCompileProgram");
  int (*nvrtcGetProgramLogSize)(void* program, size_t* bytes) = find("nvrtcGetProgramLogSize");
  int (*nvrtcGetProgramLog)(void* program, char* log) = find("nvrtcGetProgramLog");
  int (*nvrtcGetCUBINSize)(void* program, size_t* bytes) = find("nvrtcGetCUBINSize");
  int (*nvrtcGetCUBIN)(void* program, char* cubin) = find("nvrtcGetCUBIN");
  int (*nvrtcGetPTXSize)(void* program, size_t* bytes) = find("nvrtcGetPTXSize");
  int (*nvrtcGetPTX)(void* program, char* ptx) = find("nvrtcGetPTX");

  int version = 0;
  std::string path{};
};

// Throws, saying what to install, while no usable NVRTC can be found; each such call searches again.
const Nvrtc& nvrtc();

void add_nvrtc_directory(const std::string& directory);

}  // namespace onchip::cuda
