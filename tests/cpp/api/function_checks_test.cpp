// The checks of score and mask functions, on which the backends rely.
#include <array>

#include "support/call_fixture.hpp"

namespace onchip::test {
namespace {

class FunctionChecks : public WithValidCall {
 protected:
  // score + table[head, key] * 0.5, where key < 2
  FunctionChecks() {
    tensors_ = {zeros({4, 5}, ONCHIP_FLOAT32)};
    score_.nodes = score_nodes_.data();
    score_.node_count = static_cast<int>(score_nodes_.size());
    score_.reals = &half_;
    score_.real_count = 1;
    score_.tensors = tensors_.data();
    score_.tensor_count = 1;
    mask_.nodes = mask_nodes_.data();
    mask_.node_count = static_cast<int>(mask_nodes_.size());
    mask_.integers = &limit_;
    mask_.integer_count = 1;
    args_.score_mod = &score_;
    args_.mask_mod = &mask_;
  }

  std::array<onchip_node, 7> score_nodes_ = {{{ONCHIP_OP_SCORE, ONCHIP_VALUE_REAL, 0, {}},
                                              {ONCHIP_OP_HEAD, ONCHIP_VALUE_INTEGER, 0, {}},
                                              {ONCHIP_OP_KEY, ONCHIP_VALUE_INTEGER, 0, {}},
                                              {ONCHIP_OP_LOAD, ONCHIP_VALUE_REAL, 0, {1, 2}},
                                              {ONCHIP_OP_NUMBER, ONCHIP_VALUE_REAL, 0, {}},
                                              {ONCHIP_OP_MULTIPLY, ONCHIP_VALUE_REAL, 0, {3, 4}},
                                              {ONCHIP_OP_ADD, ONCHIP_VALUE_REAL, 0, {0, 5}}}};
  std::array<onchip_node, 3> mask_nodes_ = {{{ONCHIP_OP_KEY, ONCHIP_VALUE_INTEGER, 0, {}},
                                             {ONCHIP_OP_NUMBER, ONCHIP_VALUE_INTEGER, 0, {}},
                                             {ONCHIP_OP_LESS, ONCHIP_VALUE_BOOL, 0, {0, 1}}}};
  float half_ = 0.5F;
  int64_t limit_ = 2;
  std::array<onchip_tensor, 1> tensors_{};
  FunctionArgs score_, mask_;
};

TEST_F(FunctionChecks, BothFunctionsApply) {
  static_cast<float*>(tensors_[0].data)[1] = 2;
  ASSERT_EQ(run(), ONCHIP_OK);
  const auto* lse = static_cast<float*>(args_.lse.data);
  EXPECT_NEAR(lse[0], std::log(1 + std::exp(1.0)), 1e-6);
  EXPECT_NEAR(lse[3], std::log(2.0), 1e-6);
}

TEST_F(FunctionChecks, Arrays) {
  EXPECT_TRUE(refused(run_with(score_.struct_size, 8), "as set by onchip_function_init"));
  EXPECT_TRUE(refused(run_with(score_.node_count, 0), "score_mod->node_count is 0; it must be from 1 to 512"));
  EXPECT_TRUE(refused(run_with(mask_.node_count, 513), "mask_mod->node_count is 513"));
  EXPECT_TRUE(refused(run_with(score_.tensor_count, 17), "tensor_count is 17; it must be from 0 to 16"));
  EXPECT_TRUE(refused(run_with(score_.real_count, -1), "real_count is -1"));
  EXPECT_TRUE(refused(run_with(score_.nodes, nullptr), "score_mod->nodes is null"));
  EXPECT_TRUE(refused(run_with(mask_.integers, nullptr), "mask_mod->integers is null"));
}

TEST_F(FunctionChecks, OperationsAndSlots) {
  EXPECT_TRUE(refused(run_with(score_nodes_[5].op, 0), "score_mod->nodes[5] has op 0"));
  EXPECT_TRUE(refused(run_with(score_nodes_[5].op, ONCHIP_OP_ERF + 1), "it must be an onchip_op"));
  EXPECT_TRUE(refused(run_with(mask_nodes_[0].op, ONCHIP_OP_SCORE), "which a mask function cannot use"));
  EXPECT_TRUE(refused(run_with(score_nodes_[3].slot, 1), "has slot 1, but there are 1 tensors"));
  EXPECT_TRUE(refused(run_with(score_nodes_[4].slot, -1), "has slot -1, but there are 1 reals"));
  EXPECT_TRUE(refused(run_with(mask_nodes_[1].slot, 1), "there are 1 integers"));
  EXPECT_TRUE(refused(run_with(score_nodes_[6].slot, 1), "it must be 0, except in a number or a load"));
}

TEST_F(FunctionChecks, OperandsAreEarlierNodes) {
  EXPECT_TRUE(refused(run_with(score_nodes_[5].operands[1], 5), "has node 5 as operand 1; it must be an earlier"));
  EXPECT_TRUE(refused(run_with(score_nodes_[5].operands[0], -1), "has node -1 as operand 0"));
  EXPECT_TRUE(refused(run_with(score_nodes_[3].operands[2], 1), "(load) takes 2 operands, so operand 2 must be 0"));
}

TEST_F(FunctionChecks, Types) {
  EXPECT_TRUE(refused(run_with(score_nodes_[5].type, 77), "(multiply) has type 77; it must be integer or real"));
  EXPECT_TRUE(refused(run_with(score_nodes_[5].op, ONCHIP_OP_XOR), "has type real; it must be bool or integer"));
  EXPECT_TRUE(refused(run_with(score_nodes_[5].operands[0], 1), "operand 0 of type integer; it must be real"));
  EXPECT_TRUE(refused(run_with(score_nodes_[3].operands[0], 0), "(load) has operand 0 of type real"));
  EXPECT_TRUE(refused(run_with(score_nodes_[5].op, ONCHIP_OP_WHERE), "operand 0 of type real; it must be bool"));
  EXPECT_TRUE(refused(run_with(score_nodes_[5].op, ONCHIP_OP_CAST), "of type real; it must be bool or integer"));
  EXPECT_TRUE(refused(run_with(mask_nodes_[1].type, ONCHIP_VALUE_BOOL), "operand 1 of type bool; it must be integer"));
  EXPECT_TRUE(refused(run_with(tensors_[0].dtype, ONCHIP_INT32), "(load) has type real; it must be integer"));
  EXPECT_TRUE(refused(run_with(mask_.node_count, 2), "ends in a node of type integer; its result must be bool"));
}

TEST_F(FunctionChecks, Tensors) {
  EXPECT_TRUE(refused(run_with(tensors_[0].dtype, ONCHIP_FLOAT8_E4M3), "score_mod->tensors[0] has dtype float8_e4m3"));
  EXPECT_TRUE(refused(run_with(tensors_[0].rank, 5), "has rank 5"));
  EXPECT_TRUE(refused(run_with(tensors_[0].shape[0], -4), "each side must be from 0"));
  EXPECT_TRUE(refused(run_with(tensors_[0].data, nullptr), "null data"));
  EXPECT_TRUE(refused(run_with(tensors_[0].device, 0), "is on GPU 0"));
  EXPECT_TRUE(refused(run_with(tensors_[0].data, args_.out.data), "overlaps score_mod->tensors[0]"));
}

TEST_F(FunctionChecks, GradientsAreWrittenOrAdded) {
  ASSERT_EQ(run(), ONCHIP_OK);
  onchip_tensor gradient = zeros({4, 5}, ONCHIP_FLOAT32);
  auto* values = static_cast<float*>(gradient.data);
  std::fill_n(values, 20, 7.0F);
  BackwardArgs backward(args_);
  backward.d_out = zeros({2, 3, 4, 16});
  backward.d_lse = filled({2, 4, 3}, {1.0F});
  backward.d_score_tensors = &gradient;
  const auto run_backward = [&] { return onchip_backward(&backward, nullptr, 0, nullptr); };
  for (const int accumulate : {0, 1}) {
    backward.accumulate = accumulate;
    ASSERT_EQ(run_backward(), ONCHIP_OK);
    EXPECT_NEAR(values[1], 0.25 * (1 + accumulate), 1e-6);
    EXPECT_EQ(values[2], 0);
  }
  gradient.shape[1] = 4;
  EXPECT_TRUE(refused(run_backward(), "d_score_tensors[0] has shape [4, 4]"));
  args_.score_mod = nullptr;
  EXPECT_TRUE(refused(run_backward(), "d_score_tensors is given without score_mod"));
  backward.struct_size = offsetof(onchip_backward_args, d_score_tensors);
  EXPECT_EQ(run_backward(), ONCHIP_OK);
}

TEST_F(FunctionChecks, ClassifiesTiles) {
  limit_ = 3;
  ClassifyArgs classify;
  classify.mask_mod = &mask_;
  classify.q_len = classify.tile_rows = 3;
  classify.kv_len = 5;
  classify.tile_keys = 2;
  classify.any_kept = zeros({1, 1, 1, 3}, ONCHIP_BOOL);
  classify.all_kept = zeros({1, 1, 1, 3}, ONCHIP_BOOL);
  classify_tiles(classify);
  EXPECT_EQ(std::string(static_cast<char*>(classify.any_kept.data), 3), std::string({1, 1, 0}));
  EXPECT_EQ(std::string(static_cast<char*>(classify.all_kept.data), 3), std::string({1, 0, 0}));
  classify.kv_len = 7;
  EXPECT_TRUE(refused(onchip_classify_tiles(&classify, nullptr), "it must have shape [1, 1, 1, 4]"));
  classify.tile_keys = 0;
  EXPECT_TRUE(refused(onchip_classify_tiles(&classify, nullptr), "tile_keys is 0"));
}

}  // namespace
}  // namespace onchip::test
