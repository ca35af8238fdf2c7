#include "gpu/jit/compiler.hpp"

#include <cstring>
#include <memory>

#include "core/environment.hpp"
#include "core/error.hpp"
#include "gpu/jit/nvrtc.hpp"

namespace onchip::cuda {
namespace {

constexpr int kOldestCachingNvrtc = cuda_version(12, 9);

void check_nvrtc(int result, const std::string& action = "NVRTC", const std::string& log = "") {
  if (result == 0) return;
  refuse({action, " failed: ", nvrtc().nvrtcGetErrorString(result), log.empty() ? "" : "\n", log},
         result == Nvrtc::kOutOfMemory ? ONCHIP_OUT_OF_MEMORY : ONCHIP_INTERNAL_ERROR);
}

std::string fetch(void* program, int (*get_size)(void*, size_t*), int (*get)(void*, char*)) {
  size_t bytes = 0;
  check_nvrtc(get_size(program, &bytes));
  std::string contents(bytes, '\0');
  check_nvrtc(get(program, contents.data()));
  return contents;
}

}  // namespace

Compiler::Compiler(const Arch& arch)
    : arch_(arch),
      files_(kernel_files()),
      options_{"-arch=" + arch.target(), "-std=c++20", "-default-device", "--ptxas-options=-v"} {
  if (environment_flag("ONCHIP_DEBUG_KERNELS")) {
    options_.emplace_back("-DONCHIP_DEBUG=1");
    options_.emplace_back("-lineinfo");
  }
  for (const KernelFile& file : files_) hash_.add(file.path).add(file.text);
  for (const std::string& option : options_) hash_.add(option);
}

std::string Compiler::fingerprint(const KernelSource& source) const {
  return Hash(hash_).add(source.entry).add(source.text).hex();
}

Compiled Compiler::compile(const KernelSource& source) const {
  const Nvrtc& library = nvrtc();
  std::vector<const char*> paths, texts, options;
  options.reserve(options_.size() + 1);
  for (const KernelFile& file : files_) {
    paths.push_back(file.path.c_str());
    texts.push_back(file.text.c_str());
  }
  for (const std::string& option : options_) options.push_back(option.c_str());
  // A hit in NVRTC's own cache skips the assembler, and so its report.
  if (library.version >= kOldestCachingNvrtc) options.push_back("--no-cache");

  void* program = nullptr;
  check_nvrtc(library.nvrtcCreateProgram(&program, source.text.c_str(), (source.entry + ".cu").c_str(),
                                         static_cast<int>(paths.size()), texts.data(), paths.data()));
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, library.nvrtcDestroyProgram);
  const int result = library.nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
  std::string log = fetch(program, library.nvrtcGetProgramLogSize, library.nvrtcGetProgramLog);
  log.resize(std::strlen(log.c_str()));
  if (result == Nvrtc::kBuiltinsFailure) {
    refuse({library.path, " needs libnvrtc-builtins beside it; install NVRTC again.\n", log},
           ONCHIP_MISSING_DEPENDENCY);
  }
  if (result == Nvrtc::kInvalidOption) {
    refuse({library.path, " is NVRTC ", version_text(library.version), ", which cannot compile for ", arch_.target(),
            "; install a newer one.\n", log},
           ONCHIP_MISSING_DEPENDENCY);
  }
  check_nvrtc(result, "compiling " + source.entry + " with " + library.path, log);
  if (arch_.ptx != 0) return {fetch(program, library.nvrtcGetPTXSize, library.nvrtcGetPTX), log};
  return {fetch(program, library.nvrtcGetCUBINSize, library.nvrtcGetCUBIN), log};
}

}  // namespace onchip::cuda
