#include "support/call_fixture.hpp"

namespace onchip::test {
namespace {

class Explain : public WithValidCache {
 protected:
  Explain() {
    question_.paged = &paged_;
    question_.multiprocessors = 132;
    question_.l2_bytes = 50 << 20;
    question_.flops_per_second = 1e15;
    question_.bytes_per_second = 3e12;
    onchip_explanation_init(&answer_);
  }

  onchip_status run() override { return onchip_explain(&question_, &answer_); }

  ExplainArgs question_;
  onchip_explanation answer_{};
};

TEST_F(Explain, TakesTheLengthOfPagedSequencesFromTheHintOrTheTable) {
  constexpr int kFlopsForEachKey = 2 * (2 * 3 * 4) * (8 + 16);
  EXPECT_EQ(explain(question_).flops, 12 * kFlopsForEachKey);
  args_.max_seqlen_k = 7;
  EXPECT_EQ(explain(question_).flops, 7 * kFlopsForEachKey);
  EXPECT_STREQ(explain(question_).kernel, "decode");
}

TEST_F(Explain, PlansForTheMultiprocessorsThatTheCallMayTake) {
  args_.q = tensor(nullptr, ONCHIP_BFLOAT16, {2, 8192, 4, 8});
  args_.out = tensor(nullptr, ONCHIP_BFLOAT16, {2, 8192, 4, 16});
  args_.lse = {};
  const double waves = explain(question_).waves;
  args_.max_multiprocessors = 33;
  EXPECT_DOUBLE_EQ(explain(question_).waves, 4 * waves);
}

TEST_F(Explain, GivesZerosForACallWithoutQueries) {
  args_.q.shape[1] = args_.out.shape[1] = args_.lse.shape[2] = 0;
  answer_.seconds = 1;
  ASSERT_EQ(run(), ONCHIP_OK);
  EXPECT_EQ(answer_.seconds, 0);
  EXPECT_EQ(answer_.struct_size, sizeof answer_);
  EXPECT_STREQ(answer_.kernel, "");
}

TEST_F(Explain, RefusesBadArguments) {
  EXPECT_TRUE(refused(run_with(question_.paged, nullptr), "give exactly one"));
  EXPECT_TRUE(refused(run_with(question_.attention, &args_), "give exactly one"));
  EXPECT_TRUE(refused(run_with(question_.multiprocessors, 0), "multiprocessors is 0"));
  EXPECT_TRUE(refused(run_with(question_.bytes_per_second, NAN), "bytes_per_second"));
  EXPECT_TRUE(refused(run_with(answer_.struct_size, size_t{0}), "onchip_explanation_init"));
  question_.paged = nullptr;
  question_.attention = &args_;
  pack({0, 6}, {0, 10});
  EXPECT_TRUE(refused(run(), "packed batch", ONCHIP_UNSUPPORTED));
}

}  // namespace
}  // namespace onchip::test
