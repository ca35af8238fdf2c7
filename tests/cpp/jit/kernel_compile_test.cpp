// Compiles a representative set of kernels, and reads the assembler's report for whatever would slow them down.
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <iterator>
#include <sstream>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "core/error.hpp"
#include "gpu/jit/compiler.hpp"
#include "gpu/jit/sources.hpp"
#include "gpu/launch/forward.hpp"
#include "gpu/launch/probe.hpp"
#include "gpu/plan/backward_tiles.hpp"
#include "gpu/plan/common.hpp"
#include "gpu/plan/forward_tiles.hpp"
#include "onchip/onchip.hpp"
#include "support/plan_random.hpp"
#include "support/sample_functions.hpp"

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

Lines faults_of(const cuda::KernelSource& source, const Arch& arch) {
  try {
    return faults_in(cuda::Compiler(arch).compile(source).report);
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
    if (score.mask) made.mask.dtype = ONCHIP_BOOL;
    made.bias.dtype = score.bias;
    return made;
  }
};

constexpr Variant kVariants[] = {
    {"BF16 64", kBFloat16, 64, 64},
    {"BF16 128", kBFloat16, 128, 128},
    {"BF16 192/128", kBFloat16, 192, 128},
    {"BF16 256", kBFloat16, 256, 256},
    {"BF16 512", kBFloat16, 512, 512},
    {"FP16 80, chunk", kFloat16, 80, 80, {}, 512},
    {"FP16 46, ALiBi, odd scale", kFloat16, 46, 46, {.alibi = true, .odd_scale = true}},
    {"BF16 128, softcap", kBFloat16, 128, 128, {.softcap = true}},
    {"BF16 128, dropout", kBFloat16, 128, 128, {.dropout = true}},
    {"BF16 128, mask", kBFloat16, 128, 128, {.mask = true}},
    {"FP16 64, bias", kFloat16, 64, 64, {.bias = kFloat16}},
};

// Options that meet a register rule of their own in forward_tiles.cpp, at the widest head that the rule allows.
constexpr Variant kForwardRules[] = {
    {"256, softcap", kBFloat16, 256, 256, {.softcap = true}},
    {"256, ALiBi and mask", kBFloat16, 256, 256, {.alibi = true, .mask = true}},
    {"128, softcap and mask", kBFloat16, 128, 128, {.softcap = true, .mask = true}},
    {"128, bias", kBFloat16, 128, 128, {.bias = kBFloat16}},
    {"64, mask and bias", kBFloat16, 64, 64, {.mask = true, .bias = kBFloat16}},
};

// Likewise for other_registers in backward_tiles.cpp.
constexpr Variant kBackwardRules[] = {
    {"64, mask", kBFloat16, 64, 64, {.mask = true}},
    {"96, dropout", kBFloat16, 96, 96, {.dropout = true}},
    {"128, bias", kBFloat16, 128, 128, {.bias = kBFloat16}},
    {"128, softcap and bias", kBFloat16, 128, 128, {.softcap = true, .bias = kBFloat16}},
    {"128, softcap and dropout", kBFloat16, 128, 128, {.softcap = true, .dropout = true}},
    {"64, dropout and bias", kBFloat16, 64, 64, {.dropout = true, .bias = kBFloat16}},
    {"128, dropout and bias", kBFloat16, 128, 128, {.dropout = true, .bias = kBFloat16}},
    {"256, softcap", kBFloat16, 256, 256, {.softcap = true}},
};

struct Job {
  std::string name;
  cuda::KernelSource source;
  size_t kind;  // its index in KernelConfig
  Arch arch;
};

// A big kernel takes seconds to compile, so each is here for something that no other shows.
class RepresentativeKernels {
 public:
  static RepresentativeKernels of_hopper() {
    RepresentativeKernels all;
    all.add_hoppers();
    return all;
  }

  // Those on mma.sync. The architectures share them out, and so each gets the tilings that are its own.
  static RepresentativeKernels of_other_archs() {
    RepresentativeKernels all;
    const auto add = [&](int capability, const Variant& variant) {
      all.arch_ = arch_of(capability).value_or(kHopper);
      Backward problem = backward_of(variant.problem());
      problem.d_bias = problem.forward.bias;
      all.add(variant.name, {cuda::config_of(plan::ForwardFamily(problem.forward, all.arch_).members().back().kernel)});
      for (const cuda::KernelConfig& config : cuda::backward_family(problem, all.arch_)) {
        if (cuda::source_of(config).text.find("sm80/") != std::string::npos) all.add(variant.name, {config});
      }
    };
    add(80, {"128", kBFloat16, 128, 128});
    add(80, {"64", kBFloat16, 64, 64});
    add(80, {"128, mask and bias", kBFloat16, 128, 128, {.mask = true, .bias = kBFloat16}});
    add(86, {"FP16 256", kFloat16, 256, 256});
    add(89, {"128", kBFloat16, 128, 128});
    add(90, {"512/448", kBFloat16, 512, 448});
    add(100, {"46, dropout and ALiBi", kFloat16, 46, 46, {.alibi = true, .dropout = true}});
    add(120, {"128, softcap", kBFloat16, 128, 128, {.softcap = true}});
    all.add_paged("pages of BF16 256", 256, kPlainCache, false, 2);
    all.arch_ = arch_of(86).value_or(kHopper);
    all.add_paged("pages of E4M3 128", 128, kDynamicFp8Cache, true, 1);
    Attention in_int8 = dense_problem(1, {1, 1}, 1, 1, 128, 128);
    in_int8.quantizes = true;
    in_int8.qk_type = kInt8;
    all.add("INT8 128", cuda::forward_family(in_int8, all.arch_));
    return all;
  }

  std::vector<Job> jobs;

 private:
  void add_hoppers() {
    for (const Variant& variant : kVariants) add_both_passes(variant);
    for (const Variant& rule : kForwardRules) {
      const plan::ForwardFamily family(rule.problem(), kHopper);
      add(rule.name, {family.members().back().kernel.hopper()});
    }
    for (const Variant& rule : kBackwardRules) {
      add(rule.name, {plan::backward_passes(backward_of(rule.problem()), kHopper).main});
    }
    Attention banded = dense_problem(1, {1, 1}, 1, 1, 64, 64);
    banded.visibility.left = 0;
    add("64, window", {plan::backward_passes(backward_of(banded), kHopper).main});
    // The narrowest loads with the most options.
    add("preprocess", {PreprocessConfig{kFloat16, 1, {.softcap = true, .alibi = true, .bias = kFloat32}}});
    add("merge of tensors", {CombineConfig{false, 1}});
    for (const int dim : {64, 128, 256}) {
      Attention problem = dense_problem(1, {1, 1}, 1, 1, dim, dim);
      problem.quantizes = true;
      for (const int type : {kE4M3, kInt8}) {
        problem.qk_type = type;
        add((type == kInt8 ? "INT8 " : "FP8 ") + std::to_string(dim), cuda::forward_family(problem, kHopper));
      }
    }
    Attention varied = dense_problem(1, {1, 1}, 1, 1, 128, 128);
    varied.qk_type = varied.q.dtype = kE4M3;
    add("E4M3 inputs", cuda::forward_family(varied, kHopper));
    varied.q.dtype = ONCHIP_QUANTIZED;
    varied.softcap = 30;
    varied.mask.dtype = ONCHIP_BOOL;
    add("FP8 operands, softcap, mask", cuda::forward_family(varied, kHopper));
    add_paged("pages of BF16 128", 128, kPlainCache, true, 1);
    add_paged("pages of E4M3 128, dynamic scales", 128, kDynamicFp8Cache, true, 2);
    add_paged("pages of BF16 256", 256, kPlainCache, false, 4);
    add_paged("pages of INT8 128", 128, kInt8Cache, false, 1);
    add_paged("pages of E4M3 256, static scales", 256, kStaticFp8Cache, false, 1);
    add("MLA", {MlaConfig{.source = {kPagedKeys}, .score = {}, .cluster = 2}, MlaCombineConfig{}});
    Attention drafts = dense_problem(1, {1, 1}, 1, 1, 256, 256);
    drafts.tree_mask.dtype = ONCHIP_BOOL;
    add("256, tree", {plan::ForwardFamily(drafts, kHopper, {kPagedKeys}).members().back().kernel.hopper()});
    add_functions();
    add("probe", cuda::probe_family());
    add("append", {AppendConfig{kBFloat16, true}, AppendConfig{kFloat16, false},
                   AppendConfig{.int8_cache = true, .offset_keys = true}});
  }

  void add(const std::string& name, const cuda::KernelFamily& family) {
    for (const cuda::KernelConfig& config : family) {
      cuda::KernelSource source = cuda::source_of(config);
      const auto same = [&](const Job& job) { return job.source.text == source.text; };
      if (std::ranges::none_of(jobs, same)) jobs.push_back({name, std::move(source), config.index(), arch_});
    }
  }

  void add_functions() {
    const test::SampleFunctions sample;
    Backward problem = backward_of(dense_problem(1, {1, 1}, 1, 1, 128, 128));
    problem.d_out = problem.forward.out;
    problem.forward.mask_mod = sample.mask();
    add("mask function", cuda::forward_family(problem.forward, kHopper));
    add("mask function", cuda::backward_family(problem, kHopper));
    add("mask function", {ClassifyConfig{plan::score_kind(problem.forward).function}});
    problem.forward.mask_mod = {};
    problem.forward.score_mod = sample.score();
    problem.d_score_tensors = {&sample.table, 1};
    add("score function", cuda::forward_family(problem.forward, kHopper));
    add("score function", cuda::backward_family(problem, kHopper));
  }

  void add_both_passes(const Variant& variant) {
    Backward problem = backward_of(variant.problem());
    problem.d_out = problem.forward.out;
    problem.d_bias = problem.forward.bias;
    add(variant.name, cuda::forward_family(problem.forward, kHopper));
    add(variant.name, cuda::backward_family(problem, kHopper));
  }

  // The decode kernel for one number of warps to a head, the general forward kernel if asked, and the small ones around
  // them.
  void add_paged(const std::string& name, int dim, CacheFormat cache, bool with_forward, int head_warps) {
    Paged problem = paged_problem(dense_problem(1, {1, 16}, 1, 1, dim, dim), 16, cache);
    problem.share_prefixes = true;
    for (const cuda::KernelConfig& config : cuda::paged_family(problem, arch_)) {
      const auto* decode = std::get_if<DecodeConfig>(&config);
      if (decode != nullptr && decode->head_warps != head_warps) continue;
      const bool is_forward =
          std::holds_alternative<ForwardConfig>(config) || std::holds_alternative<sm80::ForwardConfig>(config);
      if (is_forward ? std::exchange(with_forward, false) : decode != nullptr || arch_.wgmma) add(name, {config});
    }
  }

  Arch arch_ = kHopper;
};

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

void expect_no_faults(const std::vector<Job>& jobs) {
  std::vector<Lines> faults(jobs.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < jobs.size(); i = next++) faults[i] = faults_of(jobs[i].source, jobs[i].arch);
  };
  std::future<void> helper = std::async(std::launch::async, work);
  work();
  helper.get();
  for (size_t i = 0; i < jobs.size(); ++i)
    EXPECT_THAT(faults[i], IsEmpty()) << jobs[i].arch.name() << ", " << jobs[i].name << "\n" << jobs[i].source.text;
}

TEST_F(KernelCompile, FindsNoSpillSerialisedWgmmaOrWarning) {
  expect_no_faults(RepresentativeKernels::of_hopper().jobs);
}

using OtherArchsCompile = KernelCompile;

TEST_F(OtherArchsCompile, WithNoSpillOrWarning) { expect_no_faults(RepresentativeKernels::of_other_archs().jobs); }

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
  EXPECT_THAT(faults_in(cuda::Compiler(kHopper).compile(source).report), Contains(HasSubstr("bytes spill stores")));
}

TEST(RepresentativeKernels, HaveOneOfEveryKind) {
  std::vector<Job> jobs = RepresentativeKernels::of_hopper().jobs;
  std::ranges::copy(RepresentativeKernels::of_other_archs().jobs, std::back_inserter(jobs));
  for (size_t kind = 0; kind < std::variant_size_v<cuda::KernelConfig>; ++kind) {
    EXPECT_GT(std::ranges::count(jobs, kind, &Job::kind), 0) << "alternative " << kind << " of KernelConfig";
  }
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
