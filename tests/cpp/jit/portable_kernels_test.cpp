// kernels/common and kernels/portable must not come to need Hopper.
#include <gmock/gmock.h>

#include <cstdlib>
#include <set>
#include <string>

#include "gpu/jit/compiler.hpp"
#include "gpu/jit/sources.hpp"
#include "onchip/onchip.hpp"

namespace onchip::portable_test {
namespace {

constexpr Arch kAmpere{.capability = 80};
constexpr ScoreKind kEveryTerm{.softcap = true, .alibi = true};

// One of each portable kernel, with the options that need the newest instructions.
constexpr cuda::KernelConfig kPortableKernels[] = {
    DecodeConfig{kBFloat16, {kPagedKeys, kDynamicFp8Cache}, kEveryTerm, 64, 64},
    DecodeConfig{kBFloat16, {kPagedKeys, kInt8Cache, 0, true}, kEveryTerm, 64, 64},
    DecodeCombineConfig{},
    PrefixConfig{true},
    UnpageConfig{kBFloat16, kMicroscaledCache, 64, 64},
    UnpageConfig{kFloat16, kInt8Cache, 64, 64, true},
    AppendConfig{kBFloat16, true},
    CombineConfig{true, 4},
    PreprocessConfig{kBFloat16, 8, kEveryTerm},
    PostprocessConfig{8, 64, 1},
    ValueCentresConfig{kBFloat16},
    QuantizeQueriesConfig{kBFloat16, kInt8, 32},
    QuantizeConfig{kBFloat16, kInt8, 32, 32, true},
    PrepareMaskConfig{},
    ListBlocksConfig{true},
    AlignBiasConfig{},
    ScreenKeysConfig{},
    SummariseConfig{},
    ClassifyConfig{},
    FinishCapturedConfig{},
};

bool is_portable(const std::string& path) { return path.starts_with("common/") || path.starts_with("portable/"); }

TEST(PortableKernels, IncludeNothingOfHopper) {
  for (const cuda::KernelFile& file : cuda::kernel_files()) {
    if (!is_portable(file.path) && !file.path.starts_with("sm80/")) continue;
    for (const std::string header : {"sm90/", "ptx/tma", "ptx/wgmma", "ptx/mbarrier"}) {
      EXPECT_EQ(file.text.find("#include \"" + header), std::string::npos) << file.path << " includes " << header;
    }
  }
}

TEST(PortableKernels, AreAllListedHere) {
  std::set<std::string> listed, present;
  for (const cuda::KernelConfig& config : kPortableKernels) {
    listed.insert(std::visit([]<typename Config>(const Config&) { return Config::kKernel.file; }, config));
  }
  for (const cuda::KernelFile& file : cuda::kernel_files()) {
    if (is_portable(file.path) && file.text.find("__global__") != std::string::npos) present.insert(file.path);
  }
  EXPECT_EQ(listed, present);
}

TEST(PortableKernels, CompileForSm80) {
  if (const onchip_info machine = info(); machine.nvrtc_version == 0) {
    ASSERT_STRNE(std::getenv("CI"), "true") << "CI must compile the kernels. " << machine.nvrtc_problem;
    GTEST_SKIP() << machine.nvrtc_problem;
  }
  const cuda::Compiler compiler(kAmpere);
  const auto expect_compiles = [&](const cuda::KernelSource& source) {
    EXPECT_THAT(compiler.compile(source).report, ::testing::HasSubstr("'" + source.entry + "' for 'sm_80'"));
  };
  for (const cuda::KernelConfig& config : kPortableKernels) expect_compiles(cuda::source_of(config));

  // The parts of common/ that only Hopper's kernels use so far.
  expect_compiles({"rest", R"(
    #include "common/mask_bits.cuh"
    #include "common/scaled_softmax.cuh"
    using namespace onchip;
    extern "C" __global__ void rest(float (*data)[16], PreparedMask mask, ScoreLine line, u32 (*p)[4]) {
      KeyBits<32> keys;
      ScaledSoftmax<true> softmax;
      keys.fetch<false>(PartialBlock<false>{{mask, {}, {}}, {}}, 0, 0);
      keys.hide(data[1], 0);
      softmax.reset();
      const auto rescale = [&](const float (&correction)[2], bool) { data[0][0] = correction[0]; };
      softmax.follow(data[1], line, {}, rescale);
      softmax.round(*p, data[1], line);
    })"});
}

}  // namespace
}  // namespace onchip::portable_test
