// Compiled kernels on disk. An entry is a cubin followed by its checksum.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <system_error>
#include <vector>

#include "cuda/compiler.hpp"

namespace onchip::cuda {

// Empty when the environment names no place for it.
std::string cache_directory();

struct Cubin {
  std::string bytes;
  bool from_cache = false;
  std::error_code store_error;  // why a newly compiled one is not in the cache
};

class KernelCache {
 public:
  // Reads the cubins that are there and intact; compiles the others side by side, and tries to store them.
  [[nodiscard]] std::vector<Cubin> get(std::span<const KernelSource> sources) const;

  // Compiles, and tries to replace whatever the cache holds.
  [[nodiscard]] Cubin rebuild(const KernelSource& source) const;

 private:
  [[nodiscard]] std::string path_of(const KernelSource& source) const;
  [[nodiscard]] std::string checksum(const KernelSource& source, const std::string& cubin) const;
  [[nodiscard]] std::optional<std::string> read(const KernelSource& source) const;

  std::string directory_ = cache_directory();
  Compiler compiler_;
};

}  // namespace onchip::cuda
