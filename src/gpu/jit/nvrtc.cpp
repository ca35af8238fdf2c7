#include "gpu/jit/nvrtc.hpp"

#include <algorithm>
#include <mutex>
#include <vector>

#include "core/environment.hpp"
#include "gpu/driver/driver.hpp"
#include "gpu/jit/files.hpp"

namespace onchip::cuda {
namespace {

constexpr int kOldestNvrtc = cuda_version(12, 0);  // the first with TMA and wgmma
constexpr const char* kNames[] = {"libnvrtc.so.13", "libnvrtc.so.12"};

struct Search {
  std::mutex mutex;
  std::vector<std::string> added_directories;
  const Nvrtc* found = nullptr;
};

Search& search() {
  static auto* const state = new Search;  // never destroyed: threads may compile while the process exits
  return *state;
}

struct Candidate {
  std::string path;
  int flags = 0;
};

std::vector<Candidate> candidates(const std::string& chosen, const std::vector<std::string>& added_directories) {
  std::vector<Candidate> all;
  const auto add = [&](const std::string& prefix, int flags = 0) {
    for (const char* name : kNames) all.push_back({prefix + name, flags});
  };
  const auto add_toolkit = [&](const std::string& root) {
    add(root + "/lib64/");
    add(root + "/lib/");
  };
  if (!chosen.empty()) {
    if (!is_directory(chosen)) return {{chosen}};
    add(chosen + "/");
    return all;
  }
  add("", RTLD_NOLOAD);
  for (const std::string& directory : added_directories) add(directory + "/");
  add("");
  if (const std::string home(environment("CUDA_HOME")); !home.empty()) add_toolkit(home);
  add_toolkit("/usr/local/cuda");
  return all;
}

Nvrtc bind(void* library, int driver_version) {
  Nvrtc bound{{library}};
  int major = 0;
  int minor = 0;
  bound.nvrtcVersion(&major, &minor);
  bound.version = cuda_version(major, minor);
  const std::string version = "version " + version_text(bound.version);
  if (bound.version < kOldestNvrtc) throw Failure(ONCHIP_MISSING_DEPENDENCY, version + " is too old for onchip");
  if (driver_version != 0 && major > major_version(driver_version)) {
    throw Failure(ONCHIP_MISSING_DEPENDENCY, version + " is newer than the driver's " + version_text(driver_version));
  }
  Dl_info origin{};
  if (dladdr(reinterpret_cast<void*>(bound.nvrtcVersion), &origin) != 0) bound.path = origin.dli_fname;
  return bound;
}

// NVRTC opens its builtins by bare name, and so misses the file beside it unless that is already loaded.
void preload_builtins(const Nvrtc& library) {
  const std::string directory = library.path.substr(0, library.path.rfind('/') + 1);
  dlopen((directory + "libnvrtc-builtins.so." + version_text(library.version)).c_str(), RTLD_NOW | RTLD_LOCAL);
}

std::string what_to_install(int driver_version) {
  if (driver_version != 0 && major_version(driver_version) < 13) {
    return "Install NVRTC 12 with `pip install nvidia-cuda-nvrtc-cu12` or the CUDA 12 toolkit";
  }
  return "Install NVRTC with `pip install nvidia-cuda-nvrtc` or the CUDA toolkit (12 or 13)";
}

Nvrtc find(const std::vector<std::string>& added_directories) {
  const int driver_version = installed_driver_version();
  const std::string chosen(environment("ONCHIP_NVRTC"));
  std::string refusals;
  for (const Candidate& candidate : candidates(chosen, added_directories)) {
    void* library = dlopen(candidate.path.c_str(), RTLD_NOW | RTLD_LOCAL | candidate.flags);
    if (library == nullptr) {
      if (!chosen.empty()) refusals += joined({" ", loader_error(), "."});
      continue;
    }
    try {
      Nvrtc found = bind(library, driver_version);
      preload_builtins(found);
      return found;
    } catch (const Failure& failure) {
      const bool is_new = refusals.find(failure.what()) == std::string::npos;  // many paths lead to one library
      if (is_new) refusals += joined({" ", candidate.path, ": ", failure.what(), "."});
      dlclose(library);
    }
  }
  throw Failure(ONCHIP_MISSING_DEPENDENCY, "no usable NVRTC, which compiles the GPU kernels, was found" +
                                               (chosen.empty() ? "" : " at ONCHIP_NVRTC=" + chosen) + "." + refusals +
                                               " " + what_to_install(driver_version) +
                                               ", or set ONCHIP_NVRTC to the path of libnvrtc");
}

}  // namespace

const Nvrtc& nvrtc() {
  Search& state = search();
  const std::lock_guard lock(state.mutex);
  if (state.found == nullptr) state.found = new Nvrtc(find(state.added_directories));
  return *state.found;
}

void add_nvrtc_directory(const std::string& directory) {
  Search& state = search();
  const std::lock_guard lock(state.mutex);
  if (std::ranges::count(state.added_directories, directory) == 0) state.added_directories.push_back(directory);
}

}  // namespace onchip::cuda
