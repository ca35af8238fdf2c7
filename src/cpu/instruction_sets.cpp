#include "cpu/instruction_sets.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>
#include <string_view>

#include "core/error.hpp"
#include "cpu/backend.hpp"

namespace onchip::cpu {
namespace {

constexpr std::array<std::string_view, 3> kNamesByWidth = {"baseline", "avx2", "avx512"};

const TileOps& chosen_tile_ops() {
  static const TileOps& ops = widest_tile_ops(std::getenv("ONCHIP_CPU_ISA"));
  return ops;
}

}  // namespace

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
  const std::vector<const TileOps*> supported = supported_tile_ops();
  if (limit == nullptr || *limit == '\0') return *supported.back();
  const auto* named = std::find(kNamesByWidth.begin(), kNamesByWidth.end(), limit);
  if (named == kNamesByWidth.end()) {
    throw Failure(ONCHIP_INVALID_ARGUMENT,
                  "ONCHIP_CPU_ISA is '" + std::string(limit) + "'; it must be baseline, avx2 or avx512");
  }
  return *supported[std::min<size_t>(named - kNamesByWidth.begin(), supported.size() - 1)];
}

const char* instruction_set() { return chosen_tile_ops().name; }

void forward(const Attention& problem) { forward(problem, chosen_tile_ops()); }

void backward(const Backward& problem) { backward(problem, chosen_tile_ops()); }

void merge(const Merge& problem) { merge(problem, chosen_tile_ops()); }

void quantize(const Quantize& problem) { quantize(problem, chosen_tile_ops()); }

void paged(const Paged& problem) { paged(problem, chosen_tile_ops()); }

void append(const Append& problem) { append(problem, chosen_tile_ops()); }

}  // namespace onchip::cpu
