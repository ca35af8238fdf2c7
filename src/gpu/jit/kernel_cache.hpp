// Compiled kernels on disk. An entry is a cubin followed by its checksum, in a file named
// <entry point>-<fingerprint>-nvrtc<version>.cubin.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "gpu/jit/compiler.hpp"
#include "gpu/jit/files.hpp"

namespace onchip::cuda {

// Empty when the environment names no place for it.
std::string cache_directory();

struct Cubin {
  std::string bytes;
  bool from_cache = false;
  std::string store_error;  // why a newly compiled one is not in the cache; else empty
};

class KernelCache {
 public:
  explicit KernelCache(const Arch& arch, Readers readers = Readers::kOwner) : readers_(readers), compiler_(arch) {}

  // Reads the cubins that this machine's NVRTC has made; compiles the others in parallel, and tries to store them.
  // Without NVRTC it takes the cubins of the newest version that the driver can load.
  [[nodiscard]] std::vector<Cubin> get(std::span<const KernelSource> sources) const;

  // Compiles, and tries to replace whatever the cache holds.
  [[nodiscard]] Cubin rebuild(const KernelSource& source) const;

 private:
  [[nodiscard]] std::string stem_of(const KernelSource& source) const;
  [[nodiscard]] std::string name_of(const KernelSource& source, int nvrtc_version) const;
  [[nodiscard]] std::optional<std::string> read(const std::string& name) const;
  [[nodiscard]] Cubin read_without_nvrtc(const KernelSource& source, const Failure& no_nvrtc) const;

  Readers readers_;
  std::string directory_ = cache_directory();
  Compiler compiler_;
};

}  // namespace onchip::cuda
