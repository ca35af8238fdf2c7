#include "gpu/driver/device.hpp"

#include <atomic>
#include <vector>

#include "core/error.hpp"
#include "gpu/driver/driver.hpp"

namespace onchip::cuda {
namespace {

int attribute_of(const Device& device, int which) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, which, device.handle), "reading a GPU's properties");
  return value;
}

std::vector<Device> inspect_all() {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "counting GPUs");
  const std::optional<Arch> wanted = wanted_arch();
  std::vector<Device> all(count);
  for (int ordinal = 0; Device & device : all) {
    check(driver().cuDeviceGet(&device.handle, ordinal++), "finding a GPU");
    char name[256] = {};
    check(driver().cuDeviceGetName(name, sizeof name - 1, device.handle), "reading a GPU's name");
    device.name = name;
    device.major = attribute_of(device, abi::kComputeCapabilityMajor);
    device.minor = attribute_of(device, abi::kComputeCapabilityMinor);
    device.arch = arch_of(10 * device.major + device.minor);
    if (device.arch && wanted) device.arch = emulated(*wanted, *device.arch);
    device.machine = {attribute_of(device, abi::kMultiprocessorCount), attribute_of(device, abi::kL2CacheSize),
                      device.arch ? &*device.arch : nullptr};
  }
  return all;
}

// Retained on first use and never released, because the loaded kernels live in it.
void* primary_context(int ordinal) {
  static auto* const contexts = new std::atomic<void*>[devices().size()]();
  void* context = contexts[ordinal].load();
  if (context == nullptr) {
    const RelaxedCapture relaxed;
    check(driver().cuDevicePrimaryCtxRetain(&context, devices()[ordinal].handle), "creating a CUDA context");
    contexts[ordinal].store(context);  // threads that race here all get the same context
  }
  return context;
}

bool is_current(const Device& device) {
  void* context = nullptr;
  check(driver().cuCtxGetCurrent(&context), "reading the current CUDA context");
  int current = 0;
  return context != nullptr && driver().cuCtxGetDevice(&current) == abi::kSuccess && current == device.handle;
}

const Device& device_at(int ordinal) {
  const std::span<const Device> all = devices();
  if (ordinal < 0 || static_cast<size_t>(ordinal) >= all.size()) {
    refuse({"device is ", ordinal, "; it must be less than ", all.size(), ", the number of visible GPUs"});
  }
  return all[ordinal];
}

}  // namespace

std::span<const Device> devices() {
  // Never destroyed: other threads may still be calling while the process exits.
  static const auto* const all = new std::vector<Device>(inspect_all());
  return *all;
}

void describe_memory(int ordinal, onchip_gpu_memory& memory) {
  const Device& device = device_at(ordinal);
  size_t bytes = 0;
  check(driver().cuDeviceTotalMem_v2(&bytes, device.handle), "reading the size of a GPU's memory");
  const double transfers_per_second = 2e3 * attribute_of(device, abi::kMemoryKilohertz);  // two a cycle
  memory.bytes_per_second = transfers_per_second * attribute_of(device, abi::kMemoryBusBits) / 8;
  memory.bytes = static_cast<int64_t>(bytes);
  memory.l2_bytes = device.machine.l2_bytes;
}

const Device& supported_device(int ordinal) {
  const Device& device = device_at(ordinal);
  if (device.machine.arch == nullptr) {
    refuse({"GPU ", ordinal, " is ", device.name, ", of compute capability ", device.major, ".", device.minor,
            "; onchip needs 8.0 or later, as an A100 has"},
           ONCHIP_UNSUPPORTED);
  }
  return device;
}

void require_hopper(int ordinal, const char* what) {
  const Device& device = supported_device(ordinal);
  if (device.machine.arch->wgmma) return;
  refuse({"GPU ", ordinal, " is ", device.name, ", which runs the kernels of ", device.machine.arch->name(), "; ", what,
          " needs a Hopper GPU, such as an H100 or H200"},
         ONCHIP_UNSUPPORTED);
}

Arch arch_to_precompile(int ordinal) {
  const Arch otherwise = wanted_arch().value_or(kHopper);
  std::span<const Device> all;
  try {
    all = devices();
  } catch (const Failure& failure) {
    if (failure.status() == ONCHIP_INVALID_ARGUMENT) throw;  // else there is no driver, or it shows no GPU
  }
  return ordinal >= 0 && static_cast<size_t>(ordinal) < all.size() ? all[ordinal].arch.value_or(otherwise) : otherwise;
}

DeviceScope::DeviceScope(int device) {
  if (is_current(supported_device(device))) return;
  check(driver().cuCtxPushCurrent_v2(primary_context(device)), "making a CUDA context current");
  pushed_ = true;
}

DeviceScope::~DeviceScope() {
  void* popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent_v2(&popped);
}

}  // namespace onchip::cuda
