// A stand-in for NVRTC that compiles nothing, so that the tests of the launchers take milliseconds.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
#include <nvrtc.h>

#include <string>

namespace {

// A program is its own "cubin": an ELF mark, its source and its options.
std::string& image(nvrtcProgram program) { return *reinterpret_cast<std::string*>(program); }

template <typename To, typename From>
nvrtcResult answer(To* to, From value) {
  *to = value;
  return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 12;
  return answer(minor, 0);
}

const char* nvrtcGetErrorString(nvrtcResult) { return "refused"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* text, const char*, int, const char* const*,
                               const char* const*) {
  return answer(program, reinterpret_cast<nvrtcProgram>(new std::string(std::string("\177ELF") + text)));
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete &image(*program);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  for (int i = 0; i < count; ++i) image(program).append(options[i]).append(" ");
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* bytes) { return answer(bytes, 1); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* log) { return answer(log, '\0'); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* bytes) { return answer(bytes, image(program).size()); }

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  image(program).copy(cubin, std::string::npos);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* bytes) { return nvrtcGetCUBINSize(program, bytes); }
nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* ptx) { return nvrtcGetCUBIN(program, ptx); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
