#include "gpu/function/writer.hpp"

#include <algorithm>
#include <cctype>
#include <cstdlib>

namespace onchip::function {
namespace {

using std::to_string;

// Two ways to write an operation: for integers, in 32 and in 64 bits; for reals, quickly and accurately.
struct Spelling {
  int op;
  const char* quick;
  const char* full;
};

constexpr Spelling kLogic[] = {{ONCHIP_OP_LESS, "$0 < $1", nullptr},   {ONCHIP_OP_LESS_EQUAL, "$0 <= $1", nullptr},
                               {ONCHIP_OP_EQUAL, "$0 == $1", nullptr}, {ONCHIP_OP_NOT, "!$0", nullptr},
                               {ONCHIP_OP_AND, "$0 & $1", nullptr},    {ONCHIP_OP_OR, "$0 | $1", nullptr},
                               {ONCHIP_OP_XOR, "$0 ^ $1", nullptr}};

constexpr Spelling kOnIntegers[] = {
    {ONCHIP_OP_NOT, "~$0", "~$0"},
    {ONCHIP_OP_AND, "$0 & $1", "$0 & $1"},
    {ONCHIP_OP_OR, "$0 | $1", "$0 | $1"},
    {ONCHIP_OP_XOR, "$0 ^ $1", "$0 ^ $1"},
    {ONCHIP_OP_ABS, "abs($0)", "$0 < 0 ? wrapping_subtract(0, $0) : $0"},
    {ONCHIP_OP_ADD, "$0 + $1", "wrapping_add($0, $1)"},
    {ONCHIP_OP_SUBTRACT, "$0 - $1", "wrapping_subtract($0, $1)"},
    {ONCHIP_OP_MULTIPLY, "$0 * $1", "wrapping_multiply($0, $1)"},
    {ONCHIP_OP_MINIMUM, "min<int>($0, $1)", "min<i64>($0, $1)"},
    {ONCHIP_OP_MAXIMUM, "max<int>($0, $1)", "max<i64>($0, $1)"},
    {ONCHIP_OP_POWER, "integer_power($0, $1)", "integer_power($0, $1)"},
    {ONCHIP_OP_FLOOR_DIVIDE, "small_quotient($0, $1)", "floor_quotient($0, $1)"},
    {ONCHIP_OP_REMAINDER, "small_remainder($0, $1)", "floor_remainder($0, $1, floor_quotient($0, $1))"},
    {ONCHIP_OP_SHIFT_LEFT, "shifted_left($0, $1)", "shifted_left($0, $1)"},
    {ONCHIP_OP_SHIFT_RIGHT, "$0 >> min<u32>($1, 31)", "shifted_right($0, $1)"},
};

constexpr Spelling kOnReals[] = {
    {ONCHIP_OP_ABS, "fabsf($0)", "fabsf($0)"},
    {ONCHIP_OP_ADD, "__fadd_rn($0, $1)", "__fadd_rn($0, $1)"},
    {ONCHIP_OP_SUBTRACT, "__fsub_rn($0, $1)", "__fsub_rn($0, $1)"},
    {ONCHIP_OP_MULTIPLY, "__fmul_rn($0, $1)", "__fmul_rn($0, $1)"},
    {ONCHIP_OP_MINIMUM, "ptx::min_or_nan($0, $1)", "ptx::min_or_nan($0, $1)"},
    {ONCHIP_OP_MAXIMUM, "ptx::max_or_nan($0, $1)", "ptx::max_or_nan($0, $1)"},
    {ONCHIP_OP_POWER, "fast_power($0, $1)", "powf($0, $1)"},
    {ONCHIP_OP_DIVIDE, "__fmul_rn($0, ptx::reciprocal($1))", "__fdiv_rn($0, $1)"},
    {ONCHIP_OP_FLOOR, "floorf($0)", "floorf($0)"},
    {ONCHIP_OP_ROUND, "rintf($0)", "rintf($0)"},
    {ONCHIP_OP_SQRT, "ptx::sqrt($0)", "__fsqrt_rn($0)"},
    {ONCHIP_OP_EXP, "fast_exp($0)", "expf($0)"},
    {ONCHIP_OP_EXP2, "ptx::exp2($0)", "exp2f($0)"},
    {ONCHIP_OP_EXPM1, "expm1f($0)", "expm1f($0)"},
    {ONCHIP_OP_LOG, "fast_log($0)", "logf($0)"},
    {ONCHIP_OP_LOG2, "ptx::log2($0)", "log2f($0)"},
    {ONCHIP_OP_LOG1P, "log1pf($0)", "log1pf($0)"},
    {ONCHIP_OP_TANH, "ptx::tanh($0)", "tanhf($0)"},
    {ONCHIP_OP_SIGMOID, "fast_sigmoid($0)", "__frcp_rn(__fadd_rn(1, expf(-$0)))"},
    {ONCHIP_OP_SIN, "__sinf(within_a_turn($0))", "sinf($0)"},
    {ONCHIP_OP_COS, "__cosf(within_a_turn($0))", "cosf($0)"},
    {ONCHIP_OP_ERF, "erff($0)", "erff($0)"},
};

const char* spelling(std::span<const Spelling> table, int op, bool quick) {
  const Spelling& found = *std::ranges::find(table, op, &Spelling::op);
  return quick ? found.quick : found.full;
}

// Leaves room for the offsets within a fragment.
constexpr i64 kMostLinear = kMostSmallOffset - (1 << 20);

std::string integer_name(size_t index) { return "values.integers[" + to_string(index) + "]"; }
std::string tensor_name(int index) { return "values.tensors[" + to_string(index) + "]"; }

}  // namespace

std::string filled(std::string_view pattern, std::initializer_list<std::string> arguments) {
  std::string text;
  for (size_t at = 0; at < pattern.size(); ++at) {
    pattern[at] == '$' ? text += arguments.begin()[pattern[++at] - '0'] : text += pattern[at];
  }
  return text;
}

std::string Lines::add(std::string_view type, const std::string& expression) {
  std::string name = "_" + to_string(lines_.size());
  lines_.push_back(filled("  const $0 $1 = $2;\n", {std::string(type), name, expression}));
  return name;
}

std::string Lines::body(const std::string& ending) const {
  std::vector<bool> is_used(lines_.size());
  const auto mark = [&](const std::string& text) {
    for (size_t at = text.find('_'); at != std::string::npos; at = text.find('_', at + 1)) {
      if (std::isdigit(text[at + 1]) != 0) is_used[std::strtoul(&text[at + 1], nullptr, 10)] = true;
    }
  };
  mark(ending);
  for (size_t line = lines_.size(); line-- > 0;) {
    if (is_used[line]) mark(lines_[line]);
  }
  std::string text = " {\n";
  for (size_t line = 0; line < lines_.size(); ++line) {
    if (is_used[line]) text += lines_[line];
  }
  return text + "  " + ending + "\n}\n";
}

Writer::Writer(const Function& given, const Function& function, const std::vector<NodeFacts>& facts, Options options,
               Numbers& numbers)
    : given_(given), function_(function), facts_(facts), options_(options), numbers_(numbers) {
  for (int place = 0; place < function.size(); ++place) {
    Value value = write(place);
    if (value.base.empty()) value.base = value.name;
    values_.push_back(std::move(value));
  }
}

std::string_view Writer::type_of(int place) const {
  const int type = function_.nodes[place].type;
  if (type == ONCHIP_VALUE_INTEGER) return facts_[place].fits_int() ? "int" : "i64";
  return type == ONCHIP_VALUE_BOOL ? "bool" : "float";
}

Writer::Value Writer::write(int place) {
  const onchip_node& node = function_.nodes[place];
  if (node.op <= ONCHIP_OP_KEY) return argument(node.op);
  if (node.op == ONCHIP_OP_NUMBER) return number(place);
  if (node.op == ONCHIP_OP_LOAD) return load(place);
  if (node.op == ONCHIP_OP_CAST) return cast(place);
  const Value a = operand(place, 0);
  const Value b = function_.operands_of(node).size() > 1 ? operand(place, 1) : a;
  if (node.op == ONCHIP_OP_WHERE)
    return {lines_.add(type_of(place), filled("$0 ? $1 : $2", {a.name, b.name, operand(place, 2).name}))};
  if (node.type == ONCHIP_VALUE_BOOL)
    return {lines_.add("bool", filled(spelling(kLogic, node.op, true), {a.name, b.name}))};
  return node.type == ONCHIP_VALUE_INTEGER ? integer(place, a, b) : real(place, a, b);
}

Writer::Value Writer::operand(int place, int at) {
  const int source = function_.nodes[place].operands[at];
  const Value& value = values_[source];
  const unsigned uses = facts_[source].uses;
  const bool is_term = options_.role == kScoreFunction && function_.nodes[source].type == ONCHIP_VALUE_REAL &&
                       uses != 0 && (uses & kVaries) == 0 && (facts_[place].uses & kVaries) != 0;
  const auto term = std::ranges::find(head_terms_, value.name) - head_terms_.begin();
  if (!is_term || term == kHeadTerms) return value;
  if (term == std::ssize(head_terms_)) head_terms_.push_back(value.name);
  return {"terms.reals[" + to_string(term) + "]"};
}

Writer::Value Writer::argument(int op) {
  if (op == ONCHIP_OP_SCORE) return product({"input"}, real_number({RealRecipe::kScoreUnit}));
  if (op == ONCHIP_OP_BATCH) return {"at.batch"};
  if (op == ONCHIP_OP_HEAD) return {"at.head"};
  if (op == ONCHIP_OP_KEY) return linear("at.key", 0, 1);
  return linear(op == ONCHIP_OP_ROW ? "at.row" : lines_.add("int", "at.row + at.first_position"), 1, 0);
}

Writer::Value Writer::number(int place) {
  const onchip_node& node = function_.nodes[place];
  if (place >= given_.size()) return real_number({.constant = function_.reals[node.slot]});
  const GivenNumber given{options_.role, given_.nodes[place].slot};
  if (node.type == ONCHIP_VALUE_REAL) return real_number({RealRecipe::kGiven, given});
  const size_t index = numbers_.integers.size();
  numbers_.integers.push_back(given);
  return {lines_.add(type_of(place), integer_name(index)), static_cast<int>(index)};
}

Writer::Value Writer::real_number(const RealRecipe& recipe) {
  const int index = static_cast<int>(numbers_.reals.size());
  numbers_.reals.push_back(recipe);
  return {"values.reals[" + to_string(index) + "]", index};
}

Writer::Value Writer::load(int place) {
  const onchip_node& node = function_.nodes[place];
  const std::string tensor = tensor_name(options_.first_tensor + node.slot), offset = options_.small ? "int" : "i64";
  std::string arguments = tensor;
  int side = 0;
  for (const int index : function_.operands_of(node)) {
    const char* pattern = facts_[index].range.least >= 0 ? ", $0" : ", from_start<$1>($0, $2.sizes[$3])";
    arguments += filled(pattern, {name_of(index), offset, tensor, to_string(side++)});
  }
  const std::string dtype = to_string(function_.tensors[node.slot].dtype);
  return {.name = lines_.add(type_of(place), filled("load<$0, $1>($2)", {dtype, offset, arguments})),
          .place = filled("locate<$0>($1)", {offset, arguments})};
}

Writer::Value Writer::cast(int place) {
  const onchip_node& node = function_.nodes[place];
  const Value from = operand(place, 0);
  if (node.type == ONCHIP_VALUE_REAL && !facts_[place].decides && !from.as_real.empty()) return {from.as_real};
  const bool cuts = node.type == ONCHIP_VALUE_INTEGER && function_.nodes[node.operands[0]].type == ONCHIP_VALUE_REAL;
  return {lines_.add(type_of(place), cuts ? "saturated(" + from.name + ")" : from.name)};
}

Writer::Value Writer::linear(const std::string& base, int rows, int keys) {
  const std::string offset =
      lines_.add("int", filled("$0 * at.row_offset + $1 * at.key_offset", {to_string(rows), to_string(keys)}));
  return {.name = lines_.add("int", base + " + " + offset),
          .base = base,
          .rows = rows,
          .keys = keys,
          .as_real = lines_.add("float", filled("real_of($0, $1)", {base, offset}))};
}

Writer::Value Writer::integer(int place, const Value& a, const Value& b) {
  const onchip_node& node = function_.nodes[place];
  const bool divides = node.op == ONCHIP_OP_FLOOR_DIVIDE || node.op == ONCHIP_OP_REMAINDER;
  const bool narrow = facts_[place].fits_int() && std::ranges::all_of(function_.operands_of(node), [&](int at) {
                        return divides ? facts_[at].range.is_within(kMostSmallOffset) : facts_[at].fits_int();
                      });
  const bool adds = node.op == ONCHIP_OP_ADD || node.op == ONCHIP_OP_SUBTRACT;
  if (narrow && adds && facts_[place].range.is_within(kMostLinear)) {
    const int sign = node.op == ONCHIP_OP_ADD ? 1 : -1;
    return linear(lines_.add("int", filled(spelling(kOnIntegers, node.op, true), {a.base, b.base})),
                  a.rows + sign * b.rows, a.keys + sign * b.keys);
  }
  if (narrow && divides && b.number != kNone) {
    const char* pattern = node.op == ONCHIP_OP_REMAINDER ? "values.dividers[$0].remainder($1)"  //
                                                         : "values.dividers[$0].quotient($1)";
    numbers_.dividers.push_back(numbers_.integers[b.number]);
    return {lines_.add("int", filled(pattern, {to_string(numbers_.dividers.size() - 1), a.name}))};
  }
  Value value{lines_.add(type_of(place), filled(spelling(kOnIntegers, node.op, narrow), {a.name, b.name}))};
  if (node.op == ONCHIP_OP_ABS && !a.as_real.empty()) value.as_real = lines_.add("float", "fabsf(" + a.as_real + ")");
  if (node.op == ONCHIP_OP_MULTIPLY && !a.as_real.empty() && facts_[node.operands[1]].fits_int() &&
      facts_[node.operands[0]].fits_int())
    value.as_real = lines_.add("float", filled("__fmul_rn($0, $1)", {a.as_real, b.name}));
  return value;
}

Writer::Value Writer::real(int place, const Value& a, const Value& b) {
  const int op = function_.nodes[place].op;
  const NodeFacts& own = facts_[place];
  if (!own.decides) {
    if (op == ONCHIP_OP_MULTIPLY) return product(a, b);
    if (op == ONCHIP_OP_ADD || op == ONCHIP_OP_SUBTRACT) return sum(a, b, op == ONCHIP_OP_SUBTRACT);
    if (op == ONCHIP_OP_DIVIDE && b.number != kNone)
      return product(a, real_number({.source = RealRecipe::kReciprocal, .operands = {b.number}}));
  }
  // The quick tanh has only 11 bits, and so is kept for what a softcap would also use it for.
  const bool quick = !own.decides && (op != ONCHIP_OP_TANH || (own.uses & kUsesScore) != 0);
  return {lines_.add("float", filled(spelling(kOnReals, op, quick), {a.name, b.name}))};
}

// Numbers that follow one another are multiplied on the host.
Writer::Value Writer::product(const Value& a, const Value& b) {
  if (a.number != kNone && b.number != kNone)
    return real_number({.source = RealRecipe::kProduct, .operands = {a.number, b.number}});
  const Value& other = a.number != kNone ? b : a;
  Value factor = a.number != kNone ? a : b;
  const bool joins = factor.number != kNone && other.factor != kNone;
  if (joins) factor = real_number({.source = RealRecipe::kProduct, .operands = {other.factor, factor.number}});
  const std::string& left = joins ? other.left : other.name;
  return {.name = lines_.add("float", filled("__fmul_rn($0, $1)", {left, factor.name})),
          .left = left,
          .right = factor.name,
          .factor = factor.number};
}

Writer::Value Writer::sum(const Value& a, const Value& b, bool subtracts) {
  const std::string sign = subtracts ? "-" : "";
  if (!a.left.empty()) return {lines_.add("float", filled("fmaf($0, $1, $2$3)", {a.left, a.right, sign, b.name}))};
  if (!b.left.empty()) return {lines_.add("float", filled("fmaf($0$1, $2, $3)", {sign, b.left, b.right, a.name}))};
  return {lines_.add("float", filled("__fadd_rn($0, $1$2)", {a.name, sign, b.name}))};
}

std::string bounds_body(const Function& mask, int first_tensor, const std::vector<int>& summarised_sides,
                        const std::vector<GivenNumber>& integers) {
  Lines lines;
  std::vector<std::string> names;
  const auto expression = [&](const onchip_node& node) -> std::string {
    const auto operand = [&](size_t at) {
      return at < mask.operands_of(node).size() ? names[node.operands[at]] : "{}";
    };
    // That leaves every comparison and cast of a real undecided.
    if (node.type == ONCHIP_VALUE_REAL) return "Interval::any_integer()";
    if (node.op <= ONCHIP_OP_KEY) return std::string("box.") + signature_of(node.op)->name;
    const bool is_bool = node.type == ONCHIP_VALUE_BOOL;
    if (node.op == ONCHIP_OP_NUMBER) {
      const auto is_own = [&](GivenNumber given) { return given.role == kMaskFunction && given.slot == node.slot; };
      return filled(is_bool ? "{$0 != 0, $0 != 0}" : "{$0, $0}",
                    {integer_name(std::ranges::find_if(integers, is_own) - integers.begin())});
    }
    if (node.op != ONCHIP_OP_LOAD) {
      return filled("interval_of($0, $1, $2, $3, $4)",
                    {to_string(node.op), is_bool ? "true" : "false", operand(0), operand(1), operand(2)});
    }
    const onchip_tensor& tensor = mask.tensors[node.slot];
    return filled("bounds_of_load<$0, $1, $2>($3, {$4, $5, $6, $7})",
                  {to_string(tensor.dtype), to_string(tensor.rank), to_string(summarised_sides[node.slot]),
                   tensor_name(first_tensor + node.slot), operand(0), operand(1), operand(2), operand(3)});
  };
  for (const onchip_node& node : mask.nodes) names.push_back(lines.add("Interval", expression(node)));
  return lines.body("return " + names.back() + ";");
}

}  // namespace onchip::function
