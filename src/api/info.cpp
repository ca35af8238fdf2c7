// The entry points that describe and set up the library.
#include <string>
#include <vector>

#include "api/status.hpp"
#include "api/struct_size.hpp"
#include "cpu/backend.hpp"
#include "gpu/driver/device.hpp"
#include "gpu/driver/driver.hpp"
#include "gpu/jit/kernel_cache.hpp"
#include "gpu/jit/nvrtc.hpp"

namespace onchip::api {
namespace {

// Why `find` fails; empty if it does not.
template <typename Find>
std::string problem_of(const Find& find) {
  try {
    find();
    return "";
  } catch (const Failure& failure) {
    return failure.what();
  }
}

void get_info(onchip_info* info) {
  check_struct_size("info", info, "onchip_info_init");
  // These own what `info` points to.
  thread_local std::string driver_problem, nvrtc_problem, cache_directory;
  thread_local std::vector<onchip_gpu_info> gpus;
  gpus.clear();
  driver_problem = problem_of([&] {
    for (const cuda::Device& gpu : cuda::devices()) {
      gpus.push_back({gpu.name.c_str(), gpu.major, gpu.minor, gpu.machine.sms, gpu.machine.arch != nullptr ? 1 : 0});
    }
  });
  nvrtc_problem = problem_of(cuda::nvrtc);
  cache_directory = cuda::cache_directory();

  info->cpu_instruction_set = cpu::chosen_tile_ops().name;
  info->cpu_threads = cpu::thread_count();
  info->driver_version = driver_problem.empty() ? cuda::driver().version : 0;
  info->driver_problem = driver_problem.c_str();
  info->gpu_count = static_cast<int32_t>(gpus.size());
  info->gpus = gpus.data();
  info->nvrtc_version = nvrtc_problem.empty() ? cuda::nvrtc().version : 0;
  info->nvrtc_path = nvrtc_problem.empty() ? cuda::nvrtc().path.c_str() : "";
  info->nvrtc_problem = nvrtc_problem.c_str();
  info->cache_directory = cache_directory.c_str();
}

}  // namespace
}  // namespace onchip::api

using namespace onchip;

onchip_status onchip_get_info(onchip_info* info) {
  return api::guarded([&] { api::get_info(info); });
}

onchip_status onchip_get_gpu_memory(int32_t device, onchip_gpu_memory* memory) {
  return api::guarded([&] {
    api::check_struct_size("memory", memory, "onchip_gpu_memory_init");
    cuda::describe_memory(device, *memory);
  });
}

onchip_status onchip_add_nvrtc_directory(const char* directory) {
  return api::guarded([&] {
    if (directory == nullptr || *directory == 0) refuse({"directory is null or empty; it must name a folder"});
    cuda::add_nvrtc_directory(directory);
  });
}

const char* onchip_version() { return ONCHIP_VERSION; }
