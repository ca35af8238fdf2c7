// What is known of each architecture, and that every call has a kernel within its limits.
#include <gmock/gmock.h>

#include <cstdlib>

#include "core/error.hpp"
#include "gpu/jit/sources.hpp"
#include "gpu/launch/families.hpp"
#include "support/plan_random.hpp"

namespace onchip::plan_test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

Arch known(int capability) { return arch_of(capability).value_or(Arch{}); }

TEST(Archs, AreEmulatedFromTheirOwnPtxWhereTheGpuCanLoadIt) {
  const Arch ampere = emulated(known(80), kHopper), blackwell = emulated(known(120), kHopper);
  EXPECT_EQ(ampere.target(), "compute_80");
  EXPECT_EQ(ampere.shared_bytes, 163 * 1024);
  EXPECT_FALSE(ampere.pdl || ampere.wgmma);
  EXPECT_EQ(blackwell.target(), "compute_90");
  EXPECT_EQ(blackwell.shared_bytes, 99 * 1024);
  EXPECT_EQ(emulated(kHopper, kHopper).target(), "sm_90a");
  EXPECT_FALSE(emulated(known(120), known(89)).pdl);
  EXPECT_THAT([] { emulated(kHopper, known(100)); }, ThrowsMessage<Failure>(HasSubstr("need Hopper")));
  EXPECT_THAT([] { emulated(known(80), known(89)); }, ThrowsMessage<Failure>(HasSubstr("more shared memory")));
}

TEST(Archs, AreNamedByTheEnvironment) {
  setenv("ONCHIP_ARCH", "sm89", 1);
  EXPECT_EQ(wanted_arch().value_or(kHopper).target(), "sm_89");
  setenv("ONCHIP_ARCH", "sm75", 1);
  EXPECT_THAT(wanted_arch, ThrowsMessage<Failure>(HasSubstr("ONCHIP_ARCH is sm75; it must be")));
  unsetenv("ONCHIP_ARCH");
  EXPECT_FALSE(wanted_arch().has_value());
}

void expect_within(const cuda::KernelFamily& family, const Arch& arch) {
  for (const cuda::KernelConfig& config : family) {
    const auto bytes = []<typename Config>(const Config& own) {
      if constexpr (requires { own.shared_bytes(); }) return own.shared_bytes();
      return 0;
    };
    if (const auto* forward = std::get_if<sm80::ForwardConfig>(&config)) {
      ASSERT_TRUE(forward->sharers() == 1 || forward->tiling.warp_rows == 16) << cuda::source_of(config).text;
      ASSERT_LE(forward->rows(), 256) << "ForwardWork::row_from_first is exact for no more";
    }
    ASSERT_LE(std::visit(bytes, config), arch.shared_bytes) << arch.name() << cuda::source_of(config).text;
  }
}

TEST(Archs, HaveKernelsForEveryHeadDimWithinTheirSharedMemory) {
  for (const Arch& arch : {known(80), known(89), kHopper, known(100)}) {
    for (int dim = 16; dim <= 576; dim += 16) {
      for (int v_dim = 16; v_dim <= 576; v_dim += 16) {
        Attention problem = dense_problem(1, {1, 16}, 1, 1, dim, v_dim);
        for (const CacheFormat format : {kPlainCache, kDynamicFp8Cache}) {
          expect_within(cuda::paged_family(paged_problem(problem, 16, format), arch), arch);
        }
        const auto expect_both_passes = [&](const Attention& forward) {
          Backward gradients = backward_of(forward);
          gradients.d_bias = forward.bias;
          expect_within(cuda::forward_family(forward, arch), arch);
          expect_within(cuda::backward_family(gradients, arch), arch);
        };
        expect_both_passes(problem);
        Attention sparse = problem;
        sparse.indices.dtype = ONCHIP_INT32;
        expect_both_passes(sparse);
        problem.bias.dtype = kFloat32;
        expect_both_passes(with_score(problem, {.softcap = true, .dropout = true}));
      }
    }
  }
}

}  // namespace
}  // namespace onchip::plan_test
