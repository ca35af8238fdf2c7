#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "core/error.hpp"
#include "cpu/backend.hpp"

namespace onchip::cpu {

std::vector<const TileOps*> supported_tile_ops() {
  std::vector<const TileOps*> supported = {&baseline::kTileOps};
#ifdef ONCHIP_CPU_X86
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return supported;
  supported.push_back(&avx2::kTileOps);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    supported.push_back(&avx512::kTileOps);
  }
#endif
  return supported;
}

const TileOps& widest_tile_ops(const char* limit) {
  constexpr std::array<std::string_view, 3> kNamesByWidth = {"baseline", "avx2", "avx512"};
  const std::vector<const TileOps*> supported = supported_tile_ops();
  if (limit == nullptr || *limit == '\0') return *supported.back();
  const auto* named = std::find(kNamesByWidth.begin(), kNamesByWidth.end(), limit);
  if (named == kNamesByWidth.end()) refuse({"ONCHIP_CPU_ISA is '", limit, "'; it must be baseline, avx2 or avx512"});
  return *supported[std::min<size_t>(named - kNamesByWidth.begin(), supported.size() - 1)];
}

const TileOps& chosen_tile_ops() {
  static const TileOps& ops = widest_tile_ops(std::getenv("ONCHIP_CPU_ISA"));
  return ops;
}

}  // namespace onchip::cpu
