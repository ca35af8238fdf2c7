#pragma once

#include <string>
#include <vector>

#include "gpu/jit/hash.hpp"
#include "gpu/jit/kernel_files.hpp"
#include "gpu/runtime.hpp"

namespace onchip::cuda {

struct Compiled {
  std::string cubin;   // or PTX, for an emulated architecture
  std::string report;  // NVRTC's log, with the resources that ptxas reports
};

// Holds one reading of the kernel files and the options, so that a fingerprint and a cubin always belong together.
class Compiler {
 public:
  explicit Compiler(const Arch& arch);

  // Covers all that goes into the cubin except NVRTC's version, so that a machine without NVRTC can compute it.
  [[nodiscard]] std::string fingerprint(const KernelSource& source) const;

  [[nodiscard]] Compiled compile(const KernelSource& source) const;

 private:
  Arch arch_;
  std::vector<KernelFile> files_;
  std::vector<std::string> options_;
  Hash hash_;  // of the files and options
};

}  // namespace onchip::cuda
