#include "gpu/jit/kernel_table.hpp"

#include <mutex>
#include <optional>
#include <shared_mutex>

namespace onchip::cuda {
namespace {

struct Entry {
  int device;
  KernelConfig config;
  Kernel kernel;
};

struct Table {
  std::shared_mutex entries_mutex;
  std::mutex loading_mutex;  // apart from the other, so that a compile does not hold up calls that need none
  std::vector<Entry> entries;
};

// Never destroyed: other threads may still call while the process exits.
Table& table() {
  static auto* const instance = new Table;
  return *instance;
}

std::vector<KernelSource> sources_of(const KernelFamily& family) {
  std::vector<KernelSource> sources;
  for (const KernelConfig& config : family) sources.push_back(source_of(config));
  return sources;
}

std::optional<Kernel> find_kernel(int device, const KernelConfig& config) {
  const std::shared_lock lock(table().entries_mutex);
  for (const Entry& entry : table().entries) {
    if (entry.device == device && entry.config == config) return entry.kernel;
  }
  return std::nullopt;
}

}  // namespace

Kernel kernel_for(int device, const KernelConfig& config, const std::function<KernelFamily()>& family) {
  if (const std::optional<Kernel> kernel = find_kernel(device, config)) return *kernel;
  const std::lock_guard loading(table().loading_mutex);
  KernelFamily missing = family ? family() : KernelFamily{config};
  std::erase_if(missing, [&](const KernelConfig& member) { return find_kernel(device, member).has_value(); });
  const std::vector<Kernel> kernels = load(device, sources_of(missing));
  for (size_t i = 0; i < missing.size(); ++i) {
    const std::lock_guard lock(table().entries_mutex);
    table().entries.push_back({device, missing[i], kernels[i]});
  }
  return find_kernel(device, config).value();
}

void precompile_family(const KernelFamily& family, const Arch& arch) { fill_cache(sources_of(family), arch); }

}  // namespace onchip::cuda
