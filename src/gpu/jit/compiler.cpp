#include "gpu/jit/compiler.hpp"

#include <algorithm>
#include <cstring>

#include "core/environment.hpp"
#include "core/error.hpp"
#include "gpu/jit/nvrtc.hpp"

namespace onchip::cuda {
namespace {

class Program {
 public:
  Program(const KernelSource& source, const std::vector<KernelFile>& files) {
    std::vector<const char*> paths;
    std::vector<const char*> texts;
    for (const KernelFile& file : files) {
      paths.push_back(file.path.c_str());
      texts.push_back(file.text.c_str());
    }
    check(nvrtc_.nvrtcCreateProgram(&handle_, source.text.c_str(), (source.entry + ".cu").c_str(),
                                    static_cast<int>(files.size()), texts.data(), paths.data()));
  }
  ~Program() { nvrtc_.nvrtcDestroyProgram(&handle_); }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  int compile(const std::vector<std::string>& options) {
    std::vector<const char*> texts(options.size());
    std::ranges::transform(options, texts.begin(), [](const std::string& option) { return option.c_str(); });
    return nvrtc_.nvrtcCompileProgram(handle_, static_cast<int>(texts.size()), texts.data());
  }

  [[nodiscard]] std::string log() const {
    std::string text = fetch(nvrtc_.nvrtcGetProgramLogSize, nvrtc_.nvrtcGetProgramLog);
    text.resize(std::strlen(text.c_str()));
    return text;
  }

  [[nodiscard]] std::string cubin() const { return fetch(nvrtc_.nvrtcGetCUBINSize, nvrtc_.nvrtcGetCUBIN); }

 private:
  void check(int result) const {
    if (result == 0) return;
    throw Failure(result == Nvrtc::kOutOfMemory ? ONCHIP_OUT_OF_MEMORY : ONCHIP_INTERNAL_ERROR,
                  std::string("NVRTC failed: ") + nvrtc_.nvrtcGetErrorString(result));
  }

  std::string fetch(int (*get_size)(void*, size_t*), int (*get)(void*, char*)) const {
    size_t bytes = 0;
    check(get_size(handle_, &bytes));
    std::string contents(bytes, '\0');
    check(get(handle_, contents.data()));
    return contents;
  }

  const Nvrtc& nvrtc_ = nvrtc();
  void* handle_ = nullptr;
};

Compiled finish(const Program& program, int result, const std::string& entry) {
  if (result == 0) return {program.cubin(), program.log()};
  if (result == Nvrtc::kBuiltinsFailure) {
    throw Failure(ONCHIP_MISSING_DEPENDENCY,
                  nvrtc().path + " needs libnvrtc-builtins beside it; install NVRTC again.\n" + program.log());
  }
  throw Failure(result == Nvrtc::kOutOfMemory ? ONCHIP_OUT_OF_MEMORY : ONCHIP_INTERNAL_ERROR,
                "compiling " + entry + " with " + nvrtc().path + " failed: " + nvrtc().nvrtcGetErrorString(result) +
                    "\n" + program.log());
}

}  // namespace

Compiler::Compiler(const Arch& arch)
    : files_(kernel_files()),
      options_{std::string("-arch=") + arch.target, "-std=c++20", "-default-device", "--ptxas-options=-v"} {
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
  // A hit in NVRTC's own cache skips the assembler, and so its report. Versions without a cache refuse the option.
  std::vector<std::string> uncached = options_;
  uncached.emplace_back("--no-cache");
  Program program(source, files_);
  const int result = program.compile(uncached);
  if (result != Nvrtc::kInvalidOption) return finish(program, result, source.entry);

  Program plain(source, files_);
  return finish(plain, plain.compile(options_), source.entry);
}

}  // namespace onchip::cuda
