#include "gpu/jit/kernel_cache.hpp"

#include <atomic>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <future>
#include <set>
#include <thread>

#include "core/environment.hpp"
#include "gpu/driver/driver.hpp"
#include "gpu/jit/nvrtc.hpp"

namespace onchip::cuda {
namespace {

// Covers the name too, so that an intact entry under another's name does not pass.
std::string checksum(const std::string& name, const std::string& cubin) { return Hash().add(name).add(cubin).hex(); }

constexpr const char* kTrustRule =
    "an entry must be a regular file that belongs to this user or to root, and that nobody else can write";

}  // namespace

std::string cache_directory() {
  if (std::string chosen(environment("ONCHIP_CACHE_DIR")); !chosen.empty()) return chosen;
  if (const std::string caches(environment("XDG_CACHE_HOME")); !caches.empty()) return caches + "/onchip";
  if (const std::string home(environment("HOME")); !home.empty()) return home + "/.cache/onchip";
  return "";
}

std::vector<Cubin> KernelCache::get(std::span<const KernelSource> sources) const {
  std::vector<Cubin> cubins(sources.size());
  int nvrtc_version = 0;
  try {
    nvrtc_version = nvrtc().version;
  } catch (const Failure& no_nvrtc) {
    for (size_t i = 0; i < sources.size(); ++i) cubins[i] = read_without_nvrtc(sources[i], no_nvrtc);
    return cubins;
  }
  std::vector<size_t> missing;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (std::optional<std::string> bytes = read(name_of(sources[i], nvrtc_version))) {
      cubins[i] = {std::move(*bytes), true, {}};
    } else {
      missing.push_back(i);
    }
  }
  std::atomic<size_t> next = 0;
  const auto compile = [&] {
    for (size_t i = next++; i < missing.size(); i = next++) cubins[missing[i]] = rebuild(sources[missing[i]]);
  };
  // Where no thread can be had, std::async leaves the work to get().
  std::vector<std::future<void>> workers(
      std::min<size_t>(missing.size(), std::max(std::thread::hardware_concurrency(), 1U)));
  for (std::future<void>& worker : workers) worker = std::async(compile);
  for (std::future<void>& worker : workers) worker.get();
  return cubins;
}

Cubin KernelCache::rebuild(const KernelSource& source) const {
  Cubin cubin = {compiler_.compile(source).cubin, false, {}};
  const std::string name = name_of(source, nvrtc().version);
  if (directory_.empty()) {
    cubin.store_error = "the environment names no folder";
  } else if (const auto error =
                 replace_file(directory_ + "/" + name, cubin.bytes + checksum(name, cubin.bytes), readers_)) {
    cubin.store_error = error.message();
  } else if (!read(name)) {
    cubin.store_error = std::string("its file system does not keep owners or modes, and ") + kTrustRule;
  }
  return cubin;
}

std::string KernelCache::stem_of(const KernelSource& source) const {
  return source.entry + "-" + compiler_.fingerprint(source) + "-nvrtc";
}

std::string KernelCache::name_of(const KernelSource& source, int nvrtc_version) const {
  return stem_of(source) + version_text(nvrtc_version) + ".cubin";
}

std::optional<std::string> KernelCache::read(const std::string& name) const {
  if (directory_.empty()) return std::nullopt;
  const std::optional<std::string> entry = read_trusted_file(directory_ + "/" + name);
  if (!entry || entry->size() <= Hash::kDigits) return std::nullopt;
  std::string cubin = entry->substr(0, entry->size() - Hash::kDigits);
  if (!entry->ends_with(checksum(name, cubin))) return std::nullopt;
  return cubin;
}

Cubin KernelCache::read_without_nvrtc(const KernelSource& source, const Failure& no_nvrtc) const {
  const std::string stem = stem_of(source);
  std::set<int, std::greater<>> newest_first;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(directory_, unreadable)) {
    const std::string name = entry.path().filename();
    int major = 0;
    int minor = 0;
    if (name.starts_with(stem) && std::sscanf(name.c_str() + stem.size(), "%3d.%2d", &major, &minor) == 2) {
      newest_first.insert(cuda_version(major, minor));
    }
  }
  const int driver_version = installed_driver_version();
  std::string refusals;
  for (const int version : newest_first) {
    const std::string name = name_of(source, version);
    if (driver_version != 0 && major_version(version) > major_version(driver_version)) {
      refusals += joined({" ", name, " is too new for the driver."});
    } else if (std::optional<std::string> bytes = read(name)) {
      return {std::move(*bytes), true, {}};
    } else {
      refusals += joined({" ", name, " is damaged, unreadable or not trusted: ", kTrustRule, "."});
    }
  }
  throw Failure(no_nvrtc.status(), std::string(no_nvrtc.what()) + ". The kernel cache at '" + directory_ +
                                       "' has no usable " + source.entry + " for this call." + refusals);
}

// A cache that root fills while an image is built must serve the user who runs it.
void fill_cache(std::span<const KernelSource> sources, const Arch& arch) {
  for (const Cubin& cubin : KernelCache(arch, Readers::kAll).get(sources)) {
    if (cubin.store_error.empty()) continue;
    throw Failure(ONCHIP_INVALID_ARGUMENT, "cannot write the kernel cache at '" + cache_directory() + "': " +
                                               cubin.store_error + "; set ONCHIP_CACHE_DIR to a writable folder");
  }
}

}  // namespace onchip::cuda
