// What the planner, the compiler and the launchers need to know of a GPU.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace onchip {

struct Arch {
  int capability = 0;    // ten times the major number, plus the minor
  int shared_bytes = 0;  // the most that one CTA may have; an SM has 1 KB more
  bool wgmma = false;    // with TMA: it runs the kernels of sm90/, and FP8 attention
  bool pdl = false;      // programmatic dependent launch
  // Unless 0, its kernels run on another GPU, whose driver compiles them from the PTX of this capability.
  int ptx = 0;

  // Rough rates, per second. They only rank one plan against another.
  double sm_flops = 0;  // of one SM in the forward kernel
  double hbm_bytes = 0;
  double sm_bytes = 0;       // that one SM reads from HBM
  double combine_bytes = 0;  // of the kernel that follows split-KV

  [[nodiscard]] std::string name() const;    // as ONCHIP_ARCH takes it
  [[nodiscard]] std::string target() const;  // as NVRTC does
};

inline constexpr Arch kHopper{.capability = 90,
                              .shared_bytes = 227 * 1024,
                              .wgmma = true,
                              .pdl = true,
                              .sm_flops = 6e12,
                              .hbm_bytes = 3e12,
                              .sm_bytes = 40e9,
                              .combine_bytes = 2e12};

inline constexpr int kOldestCapability = 80;

// Nothing for a GPU older than that.
std::optional<Arch> arch_of(int capability);

// What ONCHIP_ARCH names, if it is set. Refuses a name that is no architecture's.
std::optional<Arch> wanted_arch();

// The kernels and limits of `wanted`, on a GPU that has the other. Refuses what that GPU cannot run.
Arch emulated(Arch wanted, const Arch& present);

// One GPU, or the part of it that a call may use. The defaults are an H100's.
struct Machine {
  int sms = 132;
  int64_t l2_bytes = int64_t{50} << 20;
  const Arch* arch = &kHopper;

  // 0 is no limit.
  [[nodiscard]] Machine limited_to(int max_sms) const {
    return {max_sms > 0 && max_sms < sms ? max_sms : sms, l2_bytes, arch};
  }

  // For a kernel that runs in clusters, which then stand for SMs.
  [[nodiscard]] Machine in_clusters_of(int ctas) const { return {sms / ctas, l2_bytes, arch}; }
};

}  // namespace onchip
