#include "gpu/arch.hpp"

#include <algorithm>
#include <array>

#include "core/environment.hpp"
#include "core/error.hpp"

namespace onchip {
namespace {

struct KnownArch {
  int capability, shared_kilobytes;
  // From the datasheets of an A100, an RTX 3090, an AGX Orin, an RTX 4090, a B200, an AGX Thor, an RTX 5090 and a GB10.
  // The FLOPs are a guess at what mma.sync reaches.
  double sm_flops, hbm_bytes;
};

constexpr std::array<KnownArch, 9> kKnownArchs{{{80, 163, 2e12, 1.8e12},
                                                {86, 99, 0.8e12, 0.9e12},
                                                {87, 163, 1.8e12, 0.2e12},
                                                {89, 99, 1.2e12, 1e12},
                                                {100, 227, 2.7e12, 7e12},
                                                {103, 227, 2.7e12, 7e12},
                                                {110, 227, 2e12, 0.27e12},
                                                {120, 99, 1.2e12, 1.7e12},
                                                {121, 99, 1.8e12, 0.27e12}}};

}  // namespace

std::string Arch::name() const { return joined({"sm", capability}); }

std::string Arch::target() const {
  return ptx != 0 ? joined({"compute_", ptx}) : joined({"sm_", capability, wgmma ? "a" : ""});
}

std::optional<Arch> arch_of(int capability) {
  if (capability < kOldestCapability) return std::nullopt;
  if (capability == kHopper.capability) return kHopper;
  const auto* found = std::ranges::find(kKnownArchs, capability, &KnownArch::capability);
  // No GPU since the A100 has had less shared memory than an RTX 5090.
  if (found == kKnownArchs.end()) found = std::ranges::find(kKnownArchs, 120, &KnownArch::capability);
  return Arch{.capability = capability,
              .shared_bytes = found->shared_kilobytes * 1024,
              .pdl = capability > kHopper.capability,
              .sm_flops = found->sm_flops,
              .hbm_bytes = found->hbm_bytes,
              .sm_bytes = kHopper.sm_bytes,
              .combine_bytes = found->hbm_bytes};
}

std::optional<Arch> wanted_arch() {
  const std::string name(environment("ONCHIP_ARCH"));
  if (name.empty()) return std::nullopt;
  if (name == kHopper.name()) return kHopper;
  for (const KnownArch& known : kKnownArchs) {
    if (name == joined({"sm", known.capability})) return arch_of(known.capability);
  }
  refuse({"ONCHIP_ARCH is ", name, "; it must be sm80, sm86, sm87, sm89, sm90, sm100, sm103, sm110, sm120 or sm121"});
}

Arch emulated(Arch wanted, const Arch& present) {
  if (wanted.capability == present.capability) return present;
  if (wanted.wgmma || wanted.shared_bytes > present.shared_bytes) {
    refuse({"ONCHIP_ARCH is ", wanted.name(), ", whose kernels need ", wanted.wgmma ? "Hopper" : "more shared memory",
            "; a GPU here is ", present.name()});
  }
  wanted.ptx = std::min(wanted.capability, present.capability);
  wanted.pdl = wanted.pdl && present.pdl;
  return wanted;
}

}  // namespace onchip
