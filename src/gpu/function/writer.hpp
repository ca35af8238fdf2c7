// Writes a function's nodes as lines of CUDA C++. They hold nothing of the caller's but checked integers.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "gpu/function/analysis.hpp"
#include "gpu/function/numbers.hpp"

namespace onchip::function {

// Puts the n-th argument in the place of each "$n".
std::string filled(std::string_view pattern, std::initializer_list<std::string> arguments);

// Straight-line code, from which each generated function takes what it needs.
class Lines {
 public:
  // Returns the name of the new value.
  std::string add(std::string_view type, const std::string& expression);
  [[nodiscard]] std::string body(const std::string& ending) const;

 private:
  std::vector<std::string> lines_;
};

// Each product and sum says how it rounds, so that all kernels compute the same bits.
class Writer {
 public:
  struct Options {
    Role role;
    int first_tensor;
    bool small;  // see is_small
  };

  // `function` is `given`, or that with its derivatives.
  Writer(const Function& given, const Function& function, const std::vector<NodeFacts>& facts, Options options,
         Numbers& numbers);

  [[nodiscard]] const std::string& name_of(int node) const { return values_[node].name; }
  [[nodiscard]] const std::string& place_of(int load) const { return values_[load].place; }
  [[nodiscard]] const std::vector<std::string>& head_terms() const { return head_terms_; }
  [[nodiscard]] const Lines& lines() const { return lines_; }

 private:
  static constexpr int kNone = -1;

  struct Value {
    std::string name;
    int number = kNone;  // its place in Numbers, if the host knows it
    // A real that is a product, which a sum can fuse. If `factor` is set, it is the number that `right` names.
    std::string left{}, right{};
    int factor = kNone;
    // An int is `base`, plus these multiples of the site's offsets.
    std::string base{};
    int rows = 0, keys = 0;
    std::string as_real{};  // of an int, if that is cheaper than a conversion
    std::string place{};    // of a load
  };

  [[nodiscard]] std::string_view type_of(int place) const;
  Value write(int place);
  Value operand(int place, int at);
  Value argument(int op);
  Value number(int place);
  Value real_number(const RealRecipe& recipe);
  Value load(int place);
  Value cast(int place);
  Value linear(const std::string& base, int rows, int keys);
  Value integer(int place, const Value& a, const Value& b);
  Value real(int place, const Value& a, const Value& b);
  Value product(const Value& a, const Value& b);
  Value sum(const Value& a, const Value& b, bool subtracts);

  const Function given_, function_;
  const std::vector<NodeFacts>& facts_;
  const Options options_;
  Numbers& numbers_;
  Lines lines_;
  std::vector<Value> values_;
  std::vector<std::string> head_terms_;
};

// The body of bounds_of_keeps. `integers` must hold the mask function's numbers.
std::string bounds_body(const Function& mask, int first_tensor, const std::vector<int>& summarised_sides,
                        const std::vector<GivenNumber>& integers);

}  // namespace onchip::function
