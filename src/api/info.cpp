// The entry points that describe and set up the library.
#include <string>
#include <vector>

#include "api/status.hpp"
#include "api/struct_size.hpp"
#include "core/error.hpp"
#include "cpu/backend.hpp"
#include "gpu/driver/device.hpp"
#include "gpu/driver/driver.hpp"
#include "gpu/jit/kernel_cache.hpp"
#include "gpu/jit/nvrtc.hpp"

namespace onchip::api {
namespace {

// Owns what an onchip_info points to.
struct Inventory {
  int driver_version = 0;
  std::string driver_problem;
  std::vector<onchip_gpu_info> gpus;
  int nvrtc_version = 0;
  std::string nvrtc_path;
  std::string nvrtc_problem;
  std::string cache_directory;
};

Inventory inspect_machine() {
  Inventory machine;
  try {
    for (const cuda::Device& gpu : cuda::devices()) {
      machine.gpus.push_back(
          {gpu.name.c_str(), gpu.major, gpu.minor, gpu.machine.sms, gpu.machine.arch != nullptr ? 1 : 0});
    }
    machine.driver_version = cuda::driver().version;
  } catch (const Failure& failure) {
    machine.driver_problem = failure.what();
  }
  try {
    machine.nvrtc_version = cuda::nvrtc().version;
    machine.nvrtc_path = cuda::nvrtc().path;
  } catch (const Failure& failure) {
    machine.nvrtc_problem = failure.what();
  }
  machine.cache_directory = cuda::cache_directory();
  return machine;
}

void get_info(onchip_info* info) {
  check_struct_size("info", info, "onchip_info_init");
  thread_local Inventory machine;
  machine = inspect_machine();
  info->cpu_instruction_set = cpu::instruction_set();
  info->cpu_threads = cpu::thread_count();
  info->driver_version = machine.driver_version;
  info->driver_problem = machine.driver_problem.c_str();
  info->gpu_count = static_cast<int32_t>(machine.gpus.size());
  info->gpus = machine.gpus.data();
  info->nvrtc_version = machine.nvrtc_version;
  info->nvrtc_path = machine.nvrtc_path.c_str();
  info->nvrtc_problem = machine.nvrtc_problem.c_str();
  info->cache_directory = machine.cache_directory.c_str();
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
    if (directory == nullptr || *directory == 0) api::refuse({"directory is null or empty; it must name a folder"});
    cuda::add_nvrtc_directory(directory);
  });
}

const char* onchip_version() { return ONCHIP_VERSION; }
