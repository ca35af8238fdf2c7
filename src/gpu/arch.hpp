// What the planner, the compiler and the launchers need to know of a GPU.
#pragma once

#include <cstdint>

namespace onchip {

struct Arch {
  const char* target = "";  // NVRTC's name for it
  int shared_bytes = 0;     // the most that one block may have
  bool tma = false;
  bool pdl = false;  // programmatic dependent launch
  bool fp8 = false;  // on the tensor cores

  // Rough rates, per second. They only rank one plan against another.
  double sm_flops = 0;  // of one SM in the forward kernel
  double hbm_bytes = 0;
  double sm_bytes = 0;       // that one SM reads from HBM
  double combine_bytes = 0;  // of the kernel that follows split-KV
};

inline constexpr Arch kHopper{.target = "sm_90a",
                              .shared_bytes = 227 * 1024,
                              .tma = true,
                              .pdl = true,
                              .fp8 = true,
                              .sm_flops = 6e12,
                              .hbm_bytes = 3e12,
                              .sm_bytes = 40e9,
                              .combine_bytes = 2e12};

// Null for a compute capability that onchip has no kernels for.
constexpr const Arch* arch_of(int major, int minor) { return major == 9 && minor == 0 ? &kHopper : nullptr; }

// One GPU, or the part of it that a call may use. The defaults are an H100's.
struct Machine {
  int sms = 132;
  int64_t l2_bytes = int64_t{50} << 20;
  const Arch* arch = &kHopper;

  // 0 is no limit.
  [[nodiscard]] Machine limited_to(int max_sms) const {
    return {max_sms > 0 && max_sms < sms ? max_sms : sms, l2_bytes, arch};
  }
};

}  // namespace onchip
