#include "gpu/function/program.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <unordered_map>

#include "core/derivatives.hpp"
#include "gpu/function/writer.hpp"
#include "gpu/jit/hash.hpp"

namespace onchip::function {
namespace {

static_assert(kInt32 == ONCHIP_INT32 && kInt64 == ONCHIP_INT64 && kBool == ONCHIP_BOOL &&
              kMostSides == ONCHIP_MAX_RANK);

std::string score_code(const Function& score, bool small, Program& program) {
  const Derivatives derivatives(score);
  const Function all = derivatives.extended();
  const std::vector<NodeFacts> facts = analyse(all, score.size(), small);
  const Writer writer(score, all, facts, {kScoreFunction, 0, small}, program.numbers);
  program.kind = score_traits(score, facts);
  program.kind.nonlinear = !derivatives.is_one(derivatives.by_score());

  std::string terms, by_loads, places;
  for (const std::string& term : writer.head_terms()) terms += term + ", ";
  for (int place = 0; place < score.size(); ++place) {
    const onchip_node& node = score.nodes[place];
    if (node.op != ONCHIP_OP_LOAD || derivatives.by_node(place) == Derivatives::kNone) continue;
    program.loads.push_back({node.slot, {place, walk_of(score, facts, node)}});
    const char* const branch = "if (kNode == $0) return $1;\n  ";
    by_loads += filled(branch, {std::to_string(place), writer.name_of(derivatives.by_node(place))});
    places += filled(branch, {std::to_string(place), writer.place_of(place)});
  }
  const bool ignores_score = derivatives.by_score() == Derivatives::kNone;
  const std::string results =
      writer.name_of(score.result()) + ", " + (ignores_score ? "0" : writer.name_of(derivatives.by_score()));
  const Lines& lines = writer.lines();
  const auto define = [&](const char* prefix, const char* type, const char* name, const std::string& ending) {
    const char* const pattern =
        program.kind.is_long
            ? "$0ONCHIP_INLINE $1 $2$3 {\nreturn []$3 __attribute__((noinline)) -> $1$4(values, at, terms, input);\n}\n"
            : "$0ONCHIP_INLINE $1 $2$3$4";
    return filled(pattern,
                  {prefix, type, name, "(const Values& values, const Site& at, const Terms& terms, float input)",
                   lines.body(ending)});
  };
  return "ONCHIP_INLINE Terms head_terms(const Values& values, const Site& at)" +
         lines.body("return {{" + terms + "}};") + define("", "Score", "score", "return {" + results + "};") +
         define("template <int kNode>\n", "float", "derivative_by", by_loads + "return 0;") +
         define("template <int kNode>\n", "i64", "place_of", places + "return -1;");
}

std::string mask_code(const Function& mask, int first_tensor, bool small, Program& program) {
  const std::vector<NodeFacts> facts = analyse(mask, mask.size(), small);
  const Writer writer(mask, mask, facts, {kMaskFunction, first_tensor, small}, program.numbers);
  program.kind.masks = true;
  program.mask_uses = facts.back().uses;
  program.summarised_sides = summarised_sides(mask, facts);
  return filled(
      "ONCHIP_INLINE bool keeps(const Values& values, const Site& at)$0"
      "ONCHIP_INLINE Interval bounds_of_keeps(const Values& values, const Box& box)$1",
      {writer.lines().body("return " + writer.name_of(mask.result()) + ";"),
       bounds_body(mask, first_tensor, program.summarised_sides, program.numbers.integers)});
}

Program generate(const Functions& functions) {
  const auto& [score, mask] = functions;
  Program program;
  std::string code;
  if (score.present()) code += score_code(score, is_small(score), program);
  if (mask.present()) code += mask_code(mask, static_cast<int>(score.tensors.size()), is_small(mask), program);
  const auto count = [](size_t size) { return std::to_string(max<size_t>(size, 1)); };
  const Numbers& numbers = program.numbers;
  program.code = filled(
      "$5$6#include \"common/function/bounds.cuh\"\nnamespace onchip::function {\n"
      "struct Values : ValuesOf<$0, $1, $2, $3> {};\n$4}\n",
      {count(score.tensors.size() + mask.tensors.size()), count(numbers.integers.size()),
       count(numbers.dividers.size()), count(numbers.reals.size()), code,
       score.present() ? "#define ONCHIP_SCORE_FUNCTION\n" : "",
       mask.present() ? "#define ONCHIP_MASK_FUNCTION\n" : ""});
  return program;
}

std::string structure_of(const Functions& functions) {
  std::string key;
  for (const Function& function : functions) {
    key += std::to_string(function.size()) + (is_small(function) ? "s" : "l");
    key.append(reinterpret_cast<const char*>(function.nodes.data()), function.nodes.size_bytes());
    for (const onchip_tensor& tensor : function.tensors) key += std::to_string(tensor.dtype * 10 + tensor.rank) + ",";
    key += ";";
  }
  return key;
}

struct Programs {
  std::mutex mutex;
  std::unordered_map<std::string, Program> by_structure;
  std::map<i64, const Program*> by_code;
};

// Never destroyed: other threads may still call while the process exits.
Programs& programs() {
  static auto* const instance = new Programs;
  return *instance;
}

// An array of ValuesOf has at least one element.
template <typename T>
void append_array(std::vector<std::byte>& bytes, std::vector<T> array) {
  if (array.empty()) array.emplace_back();
  const std::span<const std::byte> own = std::as_bytes(std::span(array));
  bytes.insert(bytes.end(), own.begin(), own.end());
}

std::vector<float> reals_of(const Numbers& numbers, const Functions& functions, float score_unit) {
  std::vector<float> reals;
  reals.reserve(numbers.reals.size());
  for (const auto& [source, given, constant, operands] : numbers.reals) {
    float value = source == RealRecipe::kScoreUnit ? score_unit : constant;
    if (source == RealRecipe::kGiven) value = functions[given.role].reals[given.slot];
    if (source == RealRecipe::kProduct) value = reals[operands[0]] * reals[operands[1]];
    if (source == RealRecipe::kReciprocal) value = 1 / reals[operands[0]];
    reals.push_back(value);
  }
  return reals;
}

}  // namespace

const Program& program_of(const Functions& functions) {
  const std::string structure = structure_of(functions);
  const std::lock_guard lock(programs().mutex);
  if (const auto known = programs().by_structure.find(structure); known != programs().by_structure.end())
    return known->second;
  Program& program = programs().by_structure.emplace(structure, generate(functions)).first->second;
  program.kind.code = std::stol(cuda::Hash().add(program.code).hex().substr(8, 15), nullptr, 16) | 1;
  programs().by_code.emplace(program.kind.code, &program);
  return program;
}

const Program& program_of(const Kind& kind) {
  const std::lock_guard lock(programs().mutex);
  return *programs().by_code.at(kind.code);
}

Tensor tensor_of(const onchip_tensor& tensor) {
  Tensor own{tensor.data};
  std::copy_n(tensor.shape, tensor.rank, own.sizes);
  std::copy_n(tensor.strides, tensor.rank, own.strides);
  return own;
}

std::vector<std::byte> values_of(const Functions& functions, float score_unit, std::span<Interval* const> summaries) {
  const Numbers& numbers = program_of(functions).numbers;
  std::vector<Tensor> tensors;
  for (const onchip_tensor& tensor : functions[kScoreFunction].tensors) tensors.push_back(tensor_of(tensor));
  for (size_t slot = 0; slot < summaries.size(); ++slot)
    tensors.emplace_back(tensor_of(functions[kMaskFunction].tensors[slot])).summary = summaries[slot];
  const auto integer = [&](GivenNumber given) { return functions[given.role].integers[given.slot]; };
  std::vector<i64> integers(numbers.integers.size());
  std::ranges::transform(numbers.integers, integers.begin(), integer);
  std::vector<Divider> dividers(numbers.dividers.size());
  std::ranges::transform(numbers.dividers, dividers.begin(),
                         [&](GivenNumber given) { return Divider::of(static_cast<int>(integer(given))); });

  std::vector<std::byte> bytes;
  append_array(bytes, std::move(tensors));
  append_array(bytes, std::move(integers));
  append_array(bytes, std::move(dividers));
  append_array(bytes, reals_of(numbers, functions, score_unit));
  return bytes;
}

}  // namespace onchip::function
