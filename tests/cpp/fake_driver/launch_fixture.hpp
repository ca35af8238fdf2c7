// Runs calls through the C ABI on the fake driver, and keeps what each launch was given.
#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <tuple>
#include <vector>

#include "fake_driver.hpp"
#include "gpu/arch.hpp"
#include "sm90/common/tensor_map.h"
#include "support/cache_fixture.hpp"

namespace onchip::test {

template <typename Params>
struct Launch {
  Params params = Params();
  FakeKernel kernel;
  int blocks = 0;
  int threads = 0;
  int cluster = 1;
};

// Memory that a kernel will touch.
struct Region {
  const void* data;
  int64_t bytes;
};

inline FakeMap decoded(const TensorMap& map) {
  FakeMap found{};
  std::memcpy(&found, &map, sizeof found);
  return found;
}

// `map` must cover the whole of a [batch, tokens, heads, dim] tensor, in boxes of 64 columns.
inline void expect_map(const TensorMap& map, const onchip_tensor& of, int box_tokens, int box_heads = 1) {
  const FakeMap found = decoded(map);
  EXPECT_EQ(found.data, of.data);
  EXPECT_EQ(found.type,
            of.dtype == ONCHIP_FLOAT16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16);
  EXPECT_THAT(found.sizes, testing::ElementsAre(of.shape[3], of.shape[2], of.shape[1], of.shape[0]));
  const auto bytes = [&](int side) { return of.shape[side] > 1 ? 2 * of.strides[side] : 0; };
  EXPECT_THAT(found.stride_bytes, testing::ElementsAre(bytes(2), bytes(1), bytes(0)));
  EXPECT_THAT(found.box, testing::ElementsAre(64, box_heads, box_tokens, 1));
}

class WithFakeGpu : public WithEmptyCache {
 protected:
  static constexpr int kDevice = 1;
  static constexpr int kSms = 132;

  WithFakeGpu() { setenv("ONCHIP_NVRTC", ONCHIP_FAKE_NVRTC, 1); }
  ~WithFakeGpu() override { fake_driver() = {}; }
  void SetUp() override { ASSERT_STREQ(info().nvrtc_problem, ""); }

  // Nothing reads the memory, so each tensor is only an address of its own.
  onchip_tensor gpu(std::initializer_list<int64_t> shape, onchip_dtype dtype = ONCHIP_BFLOAT16) {
    next_address_ += uintptr_t{1} << 36;
    return tensor(reinterpret_cast<void*>(next_address_), dtype, shape, device_);
  }

  void set_sizes(int batch, int queries, int keys, int heads, int kv_heads, int dim = 128) {
    args_.q = gpu({batch, queries, heads, dim});
    args_.k = gpu({batch, keys, kv_heads, dim});
    args_.v = gpu({batch, keys, kv_heads, dim});
    args_.out = gpu({batch, queries, heads, dim});
    args_.lse = gpu({batch, heads, queries}, ONCHIP_FLOAT32);
  }

  template <typename Args>
  Workspace workspace_for(const Args& args) {
    workspace_.bytes = workspace_size(args);
    return workspace_;
  }

  // `call` must launch these kernels, in this order, and no others.
  template <typename... Params, typename Call>
  std::tuple<Launch<Params>...> launches(const std::vector<std::string>& names, const Call& call) {
    std::tuple<Launch<Params>...> found;
    std::vector<std::string> launched;
    fake_driver().on_launch = [&](const FakeKernel& kernel, const CUlaunchConfig& config, const void* argument) {
      check_launch(kernel, config);
      launched.push_back(kernel.name.substr(std::strlen("onchip_")));
      size_t index = 0;
      const auto keep = [&]<typename P>(Launch<P>& launch) {
        if (++index != launched.size() || launched.back() != names.at(index - 1)) return;
        launch = {*static_cast<const P*>(argument), kernel, int(config.gridDimX), int(config.blockDimX),
                  cluster_of(config)};
      };
      std::apply([&](auto&... each) { (keep(each), ...); }, found);
    };
    call();
    fake_driver().on_launch = nullptr;
    EXPECT_EQ(launched, names);
    EXPECT_THAT(fake_contexts(), testing::IsEmpty());
    return found;
  }

  // They must be aligned, lie apart, and end within the size that the library asked for.
  void expect_in_workspace(std::vector<Region> regions) const {
    std::ranges::sort(regions, {}, &Region::data);
    int64_t end = 0;
    for (const auto& [data, bytes] : regions) {
      const auto at = reinterpret_cast<intptr_t>(data) - reinterpret_cast<intptr_t>(workspace_.data);
      EXPECT_GT(bytes, 0);
      EXPECT_GE(at, end);
      EXPECT_EQ(at % 256, 0);
      end = at + bytes;
    }
    EXPECT_LE(end, workspace_.bytes);
  }

  AttentionArgs args_;
  Workspace workspace_{reinterpret_cast<void*>(uintptr_t{1} << 46)};
  // The GPU that the tensors are on, and what holds for every launch there.
  int device_ = kDevice;
  std::string target_ = "sm_90a";
  int shared_limit_ = kHopper.shared_bytes;
  bool has_pdl_ = true;
  void* const stream_ = CU_STREAM_PER_THREAD;

 private:
  static int cluster_of(const CUlaunchConfig& config) {
    if (config.numAttrs == 0) return 1;
    const CUlaunchAttribute& last = config.attrs[config.numAttrs - 1];
    if (last.id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) return 1;
    return static_cast<int>(last.value.clusterDim.x * last.value.clusterDim.y * last.value.clusterDim.z);
  }

  void check_launch(const FakeKernel& kernel, const CUlaunchConfig& config) const {
    SCOPED_TRACE(kernel.name);
    EXPECT_THAT(kernel.image, testing::HasSubstr("-arch=" + target_ + " "));
    EXPECT_THAT(fake_contexts(), testing::ElementsAre(kernel.loaded_on));
    EXPECT_EQ(kernel.loaded_on, device_);
    EXPECT_EQ(config.hStream, stream_);
    EXPECT_GT(config.gridDimX, 0U);
    EXPECT_EQ(config.gridDimY * config.gridDimZ * config.blockDimY * config.blockDimZ, 1U);
    EXPECT_TRUE(config.blockDimX > 0 && config.blockDimX <= 1024 && config.blockDimX % 32 == 0) << config.blockDimX;
    EXPECT_EQ(config.sharedMemBytes, kernel.shared_limit);
    EXPECT_LE(config.sharedMemBytes, shared_limit_);
    const bool has_clusters = target_ == "sm_90a" && cluster_of(config) > 1;
    EXPECT_EQ(config.gridDimX % cluster_of(config), 0U);
    ASSERT_EQ(config.numAttrs, unsigned{has_pdl_} + unsigned{has_clusters});
    if (!has_pdl_) return;
    EXPECT_EQ(config.attrs[0].id, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
    EXPECT_EQ(config.attrs[0].value.programmaticStreamSerializationAllowed, 1);
  }

  uintptr_t next_address_ = 0;
};

}  // namespace onchip::test
