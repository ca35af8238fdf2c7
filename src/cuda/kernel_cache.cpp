#include "cuda/kernel_cache.hpp"

#include <atomic>
#include <exception>
#include <thread>

#include "core/environment.hpp"
#include "core/error.hpp"
#include "cuda/files.hpp"

namespace onchip::cuda {
namespace {

// Runs task(0) to task(count - 1) on this thread and on helpers, and rethrows the first failure.
template <typename Task>
void side_by_side(size_t count, const Task& task) {
  std::vector<std::exception_ptr> failures(count);
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < count; i = next++) {
      try {
        task(i);
      } catch (...) {
        failures[i] = std::current_exception();
      }
    }
  };
  std::vector<std::thread> helpers;
  helpers.reserve(count);
  try {
    while (helpers.size() + 1 < count && helpers.size() + 1 < std::thread::hardware_concurrency()) {
      helpers.emplace_back(work);
    }
  } catch (const std::exception&) {
    // No more threads to be had; those that run take all of the work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace

std::string cache_directory() {
  if (std::string chosen(environment("ONCHIP_CACHE_DIR")); !chosen.empty()) return chosen;
  if (const std::string caches(environment("XDG_CACHE_HOME")); !caches.empty()) return caches + "/onchip";
  if (const std::string home(environment("HOME")); !home.empty()) return home + "/.cache/onchip";
  return "";
}

std::vector<Cubin> KernelCache::get(std::span<const KernelSource> sources) const {
  std::vector<Cubin> cubins(sources.size());
  std::vector<size_t> missing;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (std::optional<std::string> bytes = read(sources[i])) {
      cubins[i] = {std::move(*bytes), true, {}};
    } else {
      missing.push_back(i);
    }
  }
  side_by_side(missing.size(), [&](size_t i) { cubins[missing[i]] = rebuild(sources[missing[i]]); });
  return cubins;
}

Cubin KernelCache::rebuild(const KernelSource& source) const {
  std::string bytes = compiler_.compile(source).cubin;
  const std::error_code error = directory_.empty() ? std::make_error_code(std::errc::no_such_file_or_directory)
                                                   : replace_file(path_of(source), bytes + checksum(source, bytes));
  return {std::move(bytes), false, error};
}

std::string KernelCache::path_of(const KernelSource& source) const {
  return directory_ + "/" + source.entry + "-" + compiler_.fingerprint(source) + ".cubin";
}

// Covers the fingerprint too, so that an intact entry under another's name does not pass.
std::string KernelCache::checksum(const KernelSource& source, const std::string& cubin) const {
  return Hash().add(compiler_.fingerprint(source)).add(cubin).hex();
}

std::optional<std::string> KernelCache::read(const KernelSource& source) const {
  if (directory_.empty()) return std::nullopt;
  const std::optional<std::string> entry = read_file(path_of(source));
  if (!entry || entry->size() <= Hash::kDigits) return std::nullopt;
  std::string cubin = entry->substr(0, entry->size() - Hash::kDigits);
  if (!entry->ends_with(checksum(source, cubin))) return std::nullopt;
  return cubin;
}

void fill_cache(std::span<const KernelSource> sources) {
  for (const Cubin& cubin : KernelCache().get(sources)) {
    if (!cubin.store_error) continue;
    throw Failure(ONCHIP_INVALID_ARGUMENT, "cannot write the kernel cache at '" + cache_directory() +
                                               "': " + cubin.store_error.message() +
                                               "; set ONCHIP_CACHE_DIR to a writable folder");
  }
}

}  // namespace onchip::cuda
