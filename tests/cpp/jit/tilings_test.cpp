// Every tiling that the planner can choose must be chosen by a case of tests/tilings.txt, which the GPU tests run.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "gpu/plan/backward_plan.hpp"
#include "gpu/plan/forward_call.hpp"
#include "gpu/plan/forward_tiles.hpp"
#include "gpu/plan/paged_plan.hpp"
#include "support/plan_random.hpp"

namespace onchip::tilings_test {
namespace {

// What kernels are specialised on.
struct Kind {
  std::string call;
  int dim = 0;
  int v_dim = 0;
  std::vector<std::string> options;

  [[nodiscard]] bool has(std::string_view option) const { return std::ranges::count(options, option) > 0; }
  [[nodiscard]] bool paged() const { return call == "paged"; }
  [[nodiscard]] bool has_backward() const { return call == "attention" && !has("no_gradients"); }
};

struct Shape {
  std::string call;
  int batch = 0;
  Lengths lengths;
  int heads = 0;
  int kv_heads = 0;
  int sms = 0;
};

struct Cases {
  std::vector<Kind> kinds;
  std::vector<Shape> shapes;
};

struct Tiling {
  std::string_view of;
  std::variant<ForwardTiling, BackwardTiling, std::array<int, 5>> numbers;
  KeySource source = {};

  bool operator==(const Tiling&) const = default;
};

using Tilings = std::vector<Tiling>;

void add(Tilings& tilings, const Tiling& tiling) {
  if (std::ranges::find(tilings, tiling) == tilings.end()) tilings.push_back(tiling);
}

// Each source of keys and each width of a bias has loading code of its own, which must meet every size of block too.
void add(Tilings& tilings, const ForwardConfig& config) {
  const ForwardTiling& tiling = config.tiling;
  const int type = config.eight_bits.type;
  add(tilings, Tiling{type == kE4M3 ? "FP8" : type == kInt8 ? "INT8" : "forward", tiling});
  if (type != 0) return;
  const std::array<int, 5> block{tiling.rows(), tiling.keys, bias_width(config.score.bias)};
  add(tilings, Tiling{"forward", block, config.source});
}

void add(Tilings& tilings, const BackwardConfig& config) {
  const std::string_view pass = !config.for_keys ? "dV" : config.for_values ? "backward" : "dK and dQ";
  add(tilings, Tiling{pass, config.tiling});
  add(tilings, Tiling{pass, std::array<int, 5>{config.tiling.rows, bias_width(config.score.bias)}});
}

void add(Tilings& tilings, const DecodeConfig& shape) {
  add(tilings, Tiling{"decode", std::array{int{shape.source.format}, shape.head_warps, shape.warps, shape.warp_keys,
                                           shape.stages}});
}

void add(Tilings& tilings, const plan::BackwardPasses& passes) {
  add(tilings, passes.main);
  if (passes.values) add(tilings, *passes.values);
}

// As tests/python/generated/test_tilings.py makes the call.
Attention attention_of(const Kind& kind, const Shape& shape) {
  Attention problem = plan_test::with_score(
      plan_test::dense_problem(shape.batch, shape.lengths, shape.heads, shape.kv_heads, kind.dim, kind.v_dim),
      {kind.has("softcap"), kind.has("alibi"), kind.has("odd_scale"), kind.has("dropout")});
  if (kind.has("float16")) problem.q.dtype = problem.k.dtype = problem.v.dtype = problem.out.dtype = kFloat16;
  if (kind.has("mask")) problem.mask = {.dtype = ONCHIP_BOOL, .token_stride = shape.lengths.keys, .dim_stride = 1};
  if (kind.has("bias") || kind.has("float32_bias")) {
    const int dtype = kind.has("bias") ? problem.q.dtype : kFloat32;
    problem.bias = {.dtype = dtype, .token_stride = shape.lengths.keys, .dim_stride = 1};
  }
  if (kind.has("window")) problem.visibility.left = shape.lengths.keys * 3 / 4;
  if (kind.has("chunk")) problem.visibility.chunk = shape.lengths.keys * 3 / 4;
  problem.qk_type = kind.call == "fp8" ? kE4M3 : kind.call == "int8" ? kInt8 : 0;
  problem.quantizes = problem.eight_bits();
  return problem;
}

Paged paged_of(const Kind& kind, const Shape& shape) {
  const CacheFormat cache = kind.has("static_fp8")    ? kStaticFp8Cache
                            : kind.has("dynamic_fp8") ? kDynamicFp8Cache
                                                      : kPlainCache;
  return plan_test::paged_problem(attention_of(kind, shape), kind.has("small_pages") ? 2 : 16, cache);
}

// What calls of this kind can run on, whatever their shape.
Tilings possible(const Kind& kind) {
  const Shape any{kind.call, 1, {1024, 1024}, 1, 1, 1};
  const Paged paged = paged_of(kind, any);
  Tilings tilings;
  const plan::ForwardFamily family(paged.attention, kHopper, kind.paged() ? plan::key_source(paged) : KeySource{});
  for (const plan::ForwardChoice& choice : family.members()) add(tilings, choice.kernel.hopper());
  if (kind.has_backward()) add(tilings, plan::backward_passes(plan_test::backward_of(paged.attention), kHopper));
  if (kind.paged()) {
    for (const int warps : plan::kHeadWarpCounts) add(tilings, *plan::decode_config(paged, warps, kHopper));
  }
  return tilings;
}

void add_chosen(Tilings& tilings, const Kind& kind, const Shape& shape) {
  const Machine machine{.sms = shape.sms};
  if (kind.paged()) {
    const plan::PagedPlan plan = plan::plan_paged(paged_of(kind, shape), machine);
    if (plan.decode.blocks > 0) add(tilings, plan.decode.config);
    if (plan.prefill.blocks > 0) add(tilings, plan.prefill.kernel.hopper());
    return;
  }
  const Attention problem = attention_of(kind, shape);
  add(tilings, plan::plan_forward_call(problem, machine).body.plan.kernel.hopper());
  if (kind.has_backward()) add(tilings, plan::plan_backward(plan_test::backward_of(problem), machine).passes);
}

Tilings chosen(const Cases& cases) {
  Tilings tilings;
  for (const Kind& kind : cases.kinds) {
    for (const Shape& shape : cases.shapes) {
      if (shape.call == kind.call) add_chosen(tilings, kind, shape);
    }
  }
  return tilings;
}

// Every way to take at most one option from each group, those with the fewest first.
std::vector<std::vector<std::string>> option_sets(const std::string& call) {
  std::vector<std::vector<std::string>> groups{{"window"},    {"softcap"}, {"alibi"},
                                               {"odd_scale"}, {"chunk"},   {"float16"}};
  if (call == "attention") groups.insert(groups.end(), {{"mask"}, {"bias", "float32_bias"}, {"dropout"}});
  if (call == "fp8" || call == "int8") groups.push_back({"mask"});
  if (call == "paged") groups.insert(groups.end(), {{"small_pages"}, {"static_fp8", "dynamic_fp8"}});
  std::vector<std::vector<std::string>> sets(1);
  for (const auto& group : groups) {
    const auto without = sets;
    for (const std::string& option : group) {
      for (auto set : without) {
        set.push_back(option);
        sets.push_back(set);
      }
    }
  }
  std::ranges::stable_sort(sets, {}, [](const auto& set) { return set.size(); });
  return sets;
}

// Tiles hold head dims padded to a multiple of 16.
template <typename Visit>
void for_each_kind(const Visit& visit) {
  for (const std::string call : {"attention", "fp8", "int8", "paged"}) {
    for (const auto& options : option_sets(call)) {
      Kind kind{call, 0, 0, options};
      for (kind.dim = 16; kind.dim <= ONCHIP_MAX_FP8_HEAD_DIM; kind.dim += 16) {
        for (kind.v_dim = 16; kind.v_dim <= ONCHIP_MAX_FP8_HEAD_DIM; kind.v_dim += 16) visit(kind);
      }
    }
  }
}

std::string line_of(const Kind& kind) {
  std::string line = "kind " + kind.call + " " + std::to_string(kind.dim) + " " + std::to_string(kind.v_dim);
  for (const std::string& option : kind.options) line += " " + option;
  return line + "\n";
}

// Few lines that would reach the tilings that are not `covered`: kinds that bring the most come first.
std::string missing_lines(Tilings covered) {
  const auto news = [&](const Tilings& tilings) {
    return std::ranges::count_if(tilings, [&](const Tiling& one) { return std::ranges::count(covered, one) == 0; });
  };
  std::vector<std::pair<Kind, Tilings>> candidates;
  for_each_kind([&](const Kind& kind) {
    const Tilings tilings = possible(kind);
    const auto same = [&](const auto& one) { return one.second == tilings; };
    if (news(tilings) > 0 && std::ranges::none_of(candidates, same)) candidates.emplace_back(kind, tilings);
  });
  std::string lines;
  while (!candidates.empty()) {
    const auto best = std::ranges::max_element(candidates, {}, [&](const auto& one) { return news(one.second); });
    Kind forward = best->first;
    forward.options.emplace_back("no_gradients");  // which spares one or two kernels
    lines +=
        line_of(best->first.has_backward() && news(possible(forward)) == news(best->second) ? forward : best->first);
    for (const Tiling& tiling : best->second) add(covered, tiling);
    std::erase_if(candidates, [&](const auto& one) { return news(one.second) == 0; });
  }
  return lines;
}

std::vector<int> dims_in(const std::string& list) {
  std::vector<int> dims;
  std::istringstream words(list);
  for (std::string word; std::getline(words, word, ',');) dims.push_back(std::stoi(word));
  return dims;
}

Cases listed_cases() {
  Cases cases;
  std::ifstream file(ONCHIP_TILING_CASES);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string what;
    std::string call;
    words >> what >> call;
    if (what == "shape") {
      Shape& shape = cases.shapes.emplace_back(Shape{.call = call, .lengths = {}});
      words >> shape.batch >> shape.lengths.queries >> shape.lengths.keys >> shape.heads >> shape.kv_heads >> shape.sms;
      if (!words) throw std::runtime_error("a shape needs six numbers: " + line);
    } else if (what == "kind") {
      std::string dims;
      std::string v_dims;
      words >> dims >> v_dims;
      std::vector<std::string> options;
      for (std::string option; words >> option;) options.push_back(option);
      for (const int dim : dims_in(dims)) {
        for (const int v_dim : dims_in(v_dims)) cases.kinds.push_back({call, dim, v_dim, options});
      }
    }
  }
  return cases;
}

TEST(Tilings, TheGpuTestsChooseEveryOne) {
  const Tilings covered = chosen(listed_cases());
  RecordProperty("tilings", static_cast<int>(covered.size()));
  const std::string lines = missing_lines(covered);
  EXPECT_TRUE(lines.empty()) << "Add these to tests/tilings.txt. One that is there already needs another shape.\n"
                             << lines;
}

TEST(Tilings, ALostShapeIsNoticed) {
  Cases cases = listed_cases();
  std::erase_if(cases.shapes, [](const Shape& shape) { return shape.call == "fp8" && shape.lengths.keys > 1000; });
  EXPECT_THAT(missing_lines(chosen(cases)), testing::HasSubstr("kind fp8 "));
}

}  // namespace
}  // namespace onchip::tilings_test
