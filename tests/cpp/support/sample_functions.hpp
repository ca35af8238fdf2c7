// A score function and a mask function with captured tensors, for tests that run neither.
#pragma once

#include <array>

#include "core/problem.hpp"
#include "onchip/onchip.hpp"

namespace onchip::test {

struct SampleFunctions {
  static constexpr int kReal = ONCHIP_VALUE_REAL, kInteger = ONCHIP_VALUE_INTEGER, kBool = ONCHIP_VALUE_BOOL;

  // score * 0.5 + table[head, row - key]
  std::array<onchip_node, 9> score_nodes = {{{ONCHIP_OP_SCORE, kReal, 0, {}},
                                             {ONCHIP_OP_NUMBER, kReal, 0, {}},
                                             {ONCHIP_OP_MULTIPLY, kReal, 0, {0, 1}},
                                             {ONCHIP_OP_HEAD, kInteger, 0, {}},
                                             {ONCHIP_OP_ROW, kInteger, 0, {}},
                                             {ONCHIP_OP_KEY, kInteger, 0, {}},
                                             {ONCHIP_OP_SUBTRACT, kInteger, 0, {4, 5}},
                                             {ONCHIP_OP_LOAD, kReal, 0, {3, 6}},
                                             {ONCHIP_OP_ADD, kReal, 0, {2, 7}}}};
  // document[row] == key // 7
  std::array<onchip_node, 6> mask_nodes = {{{ONCHIP_OP_ROW, kInteger, 0, {}},
                                            {ONCHIP_OP_LOAD, kInteger, 0, {0}},
                                            {ONCHIP_OP_KEY, kInteger, 0, {}},
                                            {ONCHIP_OP_NUMBER, kInteger, 0, {}},
                                            {ONCHIP_OP_FLOOR_DIVIDE, kInteger, 0, {2, 3}},
                                            {ONCHIP_OP_EQUAL, kBool, 0, {1, 4}}}};
  float real = 0.5F;
  int64_t integer = 7;
  onchip_tensor table = tensor(nullptr, ONCHIP_FLOAT32, {8, 999});
  onchip_tensor document = tensor(nullptr, ONCHIP_INT64, {1000});

  [[nodiscard]] Function score() const { return {score_nodes, &integer, &real, {&table, 1}}; }
  [[nodiscard]] Function mask() const { return {mask_nodes, &integer, &real, {&document, 1}}; }

  static FunctionArgs for_c(const Function& function) {
    FunctionArgs args;
    args.nodes = function.nodes.data();
    args.node_count = function.size();
    args.integers = function.integers;
    args.reals = function.reals;
    args.tensors = function.tensors.data();
    args.integer_count = args.real_count = args.tensor_count = 1;
    return args;
  }
};

}  // namespace onchip::test
