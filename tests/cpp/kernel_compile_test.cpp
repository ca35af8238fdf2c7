// Compiles a representative set of kernels, and reads the assembler's report for whatever would slow them down.
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <sstream>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "cuda/merge.hpp"
#include "cuda/sources.hpp"
#include "onchip/onchip.hpp"
#include "plan/backward_tiles.hpp"
#include "plan/forward_tiles.hpp"
#include "plan_random.hpp"

namespace onchip::plan_test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

using Lines = std::vector<std::string>;

Lines faults_in(const std::string& report) {
  Lines faults;
  bool has_resources = false;
  std::istringstream lines(report);
  for (std::string line; std::getline(lines, line);) {
    const auto has = [&](const char* text) { return line.find(text) != std::string::npos; };
    has_resources = has_resources || has("stack frame");
    const bool uses_stack =
        has("stack frame") && !has(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads");
    // C7508 is an ignored setmaxnreg; the others are serialised wgmmas.
    const auto signs = {"C7508", "C7510", "C7512", "C7520", "Performance Loss", "warning"};
    if (uses_stack || std::ranges::any_of(signs, has)) faults.push_back(line);
  }
  if (!has_resources) faults.push_back("no report of resources in: " + report);
  return faults;
}

Lines faults_of(const cuda::KernelSource& source) {
  try {
    return faults_in(cuda::compile(source).report);
  } catch (const Failure& failure) {
    return {failure.what()};
  }
}

struct Variant {
  const char* name;
  int dtype, dim, v_dim;
  ScoreKind score = {};
  int chunk = 0;

  [[nodiscard]] Attention problem() const {
    Attention made = with_score(dense_problem(1, {1, 1}, 1, 1, dim, v_dim), score);
    made.q.dtype = made.k.dtype = made.v.dtype = made.out.dtype = dtype;
    made.visibility.chunk = chunk;
    return made;
  }
};

constexpr Variant kVariants[] = {
    {"BF16 64", kBFloat16, 64, 64},
    {"BF16 128", kBFloat16, 128, 128},
    {"BF16 192/128", kBFloat16, 192, 128},
    {"BF16 256", kBFloat16, 256, 256},
    {"FP16 80, chunk", kFloat16, 80, 80, {}, 512},
    {"FP16 46, ALiBi, odd scale", kFloat16, 46, 46, {.alibi = true, .odd_scale = true}},
    {"BF16 128, softcap", kBFloat16, 128, 128, {.softcap = true}},
    {"FP16 128, ALiBi", kFloat16, 128, 128, {.alibi = true}},
    {"BF16 128, dropout", kBFloat16, 128, 128, {.dropout = true}},
};

struct Job {
  std::string name;
  cuda::KernelSource source;
};

std::vector<Job> representative_kernels() {
  std::vector<Job> jobs;
  for (const Variant& variant : kVariants) {
    const auto add = [&](const std::string& role, const auto& config) {
      jobs.push_back({role + ": " + variant.name, cuda::source_of(config)});
    };
    const plan::ForwardFamily family(variant.problem());
    for (const plan::ForwardChoice& choice : family.members())
      add("forward, " + std::to_string(choice.config.tiling.rows()) + " rows", choice.config);
    const auto [main, values] = plan::backward_passes(backward_of(variant.problem()));
    add("backward", main);
    if (values) add("backward for dV", *values);
    // The narrowest stores, and the most registers.
    if (!main.aligned_out || main.slabs() == 4) {
      const int width = main.aligned_out ? 8 : 1;
      add("delta", cuda::Specialised{"delta", {{{"kWidth", width}}}});
      add("gather",
          cuda::Specialised{"gather", {{{"kWidth", width}, {"kRows", main.tiling.rows}, {"kSlabs", main.slabs()}}}});
    }
  }
  jobs.push_back({"merge of splits", cuda::source_of(cuda::merge_kernel(true, 4))});
  jobs.push_back({"merge of tensors", cuda::source_of(cuda::merge_kernel(false, 1))});
  return jobs;
}

class KernelCompile : public ::testing::Test {
 protected:
  void SetUp() override {
    const onchip_info machine = info();
    if (machine.nvrtc_version != 0) return;
    const char* ci = std::getenv("CI");
    ASSERT_STRNE(ci, "true") << "CI must compile the kernels. " << machine.nvrtc_problem;
    GTEST_SKIP() << machine.nvrtc_problem;
  }
};

TEST_F(KernelCompile, FindsNoSpillSerialisedWgmmaOrWarning) {
  const std::vector<Job> jobs = representative_kernels();
  std::vector<Lines> faults(jobs.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < jobs.size(); i = next++) faults[i] = faults_of(jobs[i].source);
  };
  std::future<void> helper = std::async(std::launch::async, work);
  work();
  helper.get();
  for (size_t i = 0; i < jobs.size(); ++i)
    EXPECT_THAT(faults[i], IsEmpty()) << jobs[i].name << "\n" << jobs[i].source.text;
}

TEST_F(KernelCompile, CatchesAKernelThatSpills) {
  // Two blocks of 1,024 threads leave each thread 32 registers, and volatile keeps all 64 values alive.
  const cuda::KernelSource source{"spills", R"(
    extern "C" __global__ void __launch_bounds__(1024, 2) spills(volatile float* data) {
      float held[64];
      #pragma unroll
      for (int i = 0; i < 64; ++i) held[i] = data[i];
      #pragma unroll
      for (int i = 0; i < 64; ++i) data[i] = held[63 - i];
    })"};
  EXPECT_THAT(faults_in(cuda::compile(source).report), Contains(HasSubstr("bytes spill stores")));
}

TEST(AssemblerReport, IsCleanOnlyWithResourcesAndNoComplaint) {
  const std::string clean = "ptxas         .     0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n";
  EXPECT_THAT(faults_in(clean), IsEmpty());
  EXPECT_THAT(faults_in(""), SizeIs(1));
  for (const char* line :
       {"    80 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads",
        "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized",
        "ptxas info    : (C7508) 'setmaxnreg' ignored", "a.cu(3): warning #177-D: never referenced"}) {
    EXPECT_THAT(faults_in(clean + line), SizeIs(1)) << line;
  }
}

}  // namespace
}  // namespace onchip::plan_test
