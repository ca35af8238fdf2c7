#include <gmock/gmock.h>

#include <cstring>
#include <thread>

#include "api/checks.hpp"
#include "core/error.hpp"
#include "fake_driver.hpp"
#include "support/cache_fixture.hpp"
#include "support/call_fixture.hpp"
#include "support/sample_kernel.hpp"

namespace onchip::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

constexpr int kH100 = 1;
constexpr int kOtherH100 = 2;

TEST(Devices, AreListedAndThoseBeforeTheA100AreRefused) {
  const onchip_info machine = info();
  EXPECT_EQ(machine.driver_version, CUDA_VERSION);
  ASSERT_EQ(machine.gpu_count, 8);
  EXPECT_EQ(machine.gpus[0].supported, 0);
  EXPECT_EQ(machine.gpus[kH100].supported, 1);
  EXPECT_STREQ(machine.gpus[kH100].name, "H100");
  EXPECT_EQ(cuda::supported_device(kH100).machine.sms, 132);
  EXPECT_EQ(cuda::supported_device(kH100).machine.l2_bytes, 50 << 20);
  EXPECT_THAT([] { cuda::supported_device(0); }, ThrowsMessage<Failure>(HasSubstr("T4, of compute capability 7.5")));
  EXPECT_THAT([] { cuda::supported_device(8); }, ThrowsMessage<Failure>(HasSubstr("device is 8")));
}

TEST(GpuMemory, ComesFromTheDriverForEveryGpu) {
  const onchip_gpu_memory memory = gpu_memory(kH100);
  EXPECT_EQ(memory.bytes, int64_t{80} << 30);
  EXPECT_EQ(memory.l2_bytes, 50 << 20);
  EXPECT_NEAR(memory.bytes_per_second, 3.35e12, 0.005e12);  // an H100's datasheet
  EXPECT_EQ(gpu_memory(0).bytes, int64_t{40} << 30);
  EXPECT_THAT([] { gpu_memory(8); }, ThrowsMessage<std::exception>(HasSubstr("device is 8")));
}

TEST(DeviceScope, PushesOnlyWhenNeededAndRestores) {
  std::thread([] {
    {
      const cuda::DeviceScope without_context(kH100);
      {
        const cuda::DeviceScope same(kH100);
        const cuda::DeviceScope other(kOtherH100);
        EXPECT_THAT(fake_contexts(), ElementsAre(kH100, kOtherH100));
      }
      EXPECT_THAT(fake_contexts(), ElementsAre(kH100));
    }
    EXPECT_THAT(fake_contexts(), IsEmpty());
  }).join();
}

class Loading : public WithEmptyCache {
 protected:
  Loading() { fake_driver() = {}; }

  static cuda::Kernel load() {
    const cuda::KernelSource sources[] = {sample_kernel()};
    return cuda::load(kOtherH100, sources).at(0);
  }

  const cuda::DeviceScope scope_{kOtherH100};
};

TEST_F(Loading, FinishesDuringACaptureAndRestoresItsMode) {
  fake_driver().capturing = true;
  load();
  const FakeKernel& kernel = *fake_driver().kernel;
  EXPECT_EQ(kernel.name, "sample");
  EXPECT_EQ(kernel.loaded_on, kOtherH100);
  EXPECT_EQ(kernel.shared_limit, sample_kernel().shared_bytes);
  EXPECT_EQ(kernel.shared_limit_device, kOtherH100);
  EXPECT_EQ(cuStreamSynchronize(nullptr), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

TEST_F(Loading, RecompilesARejectedEntryOnce) {
  load();
  fake_driver().images_to_reject = 1;
  const void* handle = load().handle;
  EXPECT_EQ(handle, fake_driver().kernel);
  fake_driver().images_to_reject = 2;
  EXPECT_THAT(load, ThrowsMessage<Failure>(ContainsRegex("loading sample .* failed: refused .FAKE_ERROR")));
  EXPECT_EQ(fake_driver().libraries, 2);
}

TEST_F(Loading, AsksForPdlOnlyIfTheKernelHasIt) {
  cuda::Kernel kernel = load();
  std::vector<unsigned> attributes;
  fake_driver().on_launch = [&](auto&, const CUlaunchConfig& config, auto) { attributes.push_back(config.numAttrs); };
  cuda::launch(kernel, 1, 32, &kernel, nullptr);
  kernel.pdl = false;
  cuda::launch(kernel, 1, 32, &kernel, nullptr);
  fake_driver() = {};
  EXPECT_THAT(attributes, ElementsAre(1, 0));
}

TEST(NvrtcDeathTest, IsRefusedWhenNewerThanTheDriver) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a new process, which has not found NVRTC yet
  const auto report = [] {
    fake_driver().version = 11080;
    std::fputs(info().nvrtc_problem, stderr);
    std::_Exit(0);
  };
  EXPECT_EXIT(report(), ::testing::ExitedWithCode(0), "no usable NVRTC.*pip install nvidia-cuda-nvrtc-cu12");
}

TEST(TensorMap, PassesSidesAndModes) {
  CUtensorMap map;
  cuda::TensorMapShape shape{&map, ONCHIP_BFLOAT16, {128, 4, 300, 2}, {256, 1024, 307'200}, {64, 1, 80, 1}};
  cuda::encode_tensor_map(&map, shape);
  FakeMap seen{};
  std::memcpy(&seen, &map, sizeof seen);
  EXPECT_EQ(seen.type, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
  EXPECT_THAT(seen.steps, ElementsAre(1, 1, 1, 1));
  EXPECT_EQ(seen.swizzle, CU_TENSOR_MAP_SWIZZLE_128B);
  EXPECT_EQ(seen.l2_promotion, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);

  shape.sizes[2] = 0;
  EXPECT_THAT([&] { cuda::encode_tensor_map(&map, shape); }, ThrowsMessage<Failure>(HasSubstr("(0, 1024, 80)")));
}

using GpuCall = WithValidCall;

TEST_F(GpuCall, SequencesAreVerifiedOnlyOnRequestAndOutsideCaptures) {
  pack({0, 2, 6}, {0, 99, 4, 99, 11});
  args_.cu_seqlens_k.shape[0] = 3;
  args_.cu_seqlens_k.strides[0] = 2;
  move_to_gpu(kH100);
  const auto verify = [&] { api::check_contents(api::check(&args_, api::Purpose::kRun), nullptr); };
  fake_driver() = {};
  const ScopedVariable off("ONCHIP_CHECK", "0");
  EXPECT_NO_THROW(verify());
  const ScopedVariable on("ONCHIP_CHECK", "1");
  EXPECT_TRUE(refused(run(), "cu_seqlens_k[2] is 11; it must be at most 10"));
  fake_driver().capturing = true;
  EXPECT_NO_THROW(verify());
}

using GpuPagedCall = WithValidCache;

TEST_F(GpuPagedCall, PagesAreVerifiedInAnyLayoutOnlyOnRequestAndOutsideCaptures) {
  paged_.kv_lens = offsets({7, 9});
  move_cache_to_gpu(kH100);
  const auto verify = [&] { api::check_contents(api::check(&paged_, api::Purpose::kRun), nullptr); };
  fake_driver() = {};
  const ScopedVariable off("ONCHIP_CHECK", "0");
  EXPECT_NO_THROW(verify());
  const ScopedVariable on("ONCHIP_CHECK", "1");
  EXPECT_TRUE(refused(run(), "page_table[1, 2] is 99"));
  EXPECT_TRUE(refused(run_with(paged_.page_table.strides[0], 0), "page_table[1, 2] is -1"));
  paged_.page_table.strides[0] = 1;
  EXPECT_TRUE(refused(run_with(paged_.page_table.strides[1], 2), "page_table[0, 1] is -1"));
  fake_driver().capturing = true;
  EXPECT_NO_THROW(verify());
}

}  // namespace
}  // namespace onchip::test
