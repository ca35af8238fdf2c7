#include <cmath>

#include "support/call_fixture.hpp"

namespace onchip::test {
namespace {

class MergeChecks : public WithValidCall {
 protected:
  MergeChecks() {
    for (int part = 0; part < ONCHIP_MAX_MERGE_PARTS; ++part) {
      outs_[part] = zeros({3, 4, 8}, part % 2 == 0 ? ONCHIP_FLOAT32 : ONCHIP_FLOAT16);
      lses_[part] = zeros({4, 3}, ONCHIP_FLOAT32);
    }
    merge_.parts = 2;
    merge_.outs = outs_;
    merge_.lses = lses_;
    merge_.out = zeros({3, 4, 8});
    merge_.lse = zeros({4, 3}, ONCHIP_FLOAT32);
  }

  onchip_status run_merge() { return onchip_merge(&merge_, nullptr); }

  onchip_tensor outs_[ONCHIP_MAX_MERGE_PARTS];
  onchip_tensor lses_[ONCHIP_MAX_MERGE_PARTS];
  MergeArgs merge_;
};

TEST_F(MergeChecks, TakesOneToTheMostParts) {
  for (const int parts : {ONCHIP_MAX_MERGE_PARTS, 1}) {
    merge_.parts = parts;
    ASSERT_EQ(run_merge(), ONCHIP_OK);
    EXPECT_NEAR(*static_cast<float*>(merge_.lse.data), std::log(parts), 1e-5);
  }
  for (const int parts : {0, ONCHIP_MAX_MERGE_PARTS + 1}) {
    merge_.parts = parts;
    EXPECT_TRUE(refused(run_merge(), "; it must be from 1 to 32"));
  }
}

TEST_F(MergeChecks, NamesThePartThatDoesNotFit) {
  lses_[1] = zeros({3, 4}, ONCHIP_FLOAT32);
  EXPECT_TRUE(refused(run_merge(), "lses[1] has shape [3, 4]; it must have shape [4, 3]"));
  outs_[1].device = 0;
  EXPECT_TRUE(refused(run_merge(), "outs[1] is on GPU 0; it must be on the CPU, the device of outs[0]"));
  outs_[0].rank = 2;
  EXPECT_TRUE(refused(run_merge(), "outs[0] has rank 2"));
  merge_.lses = nullptr;
  EXPECT_TRUE(refused(run_merge(), "lses is null"));
}

TEST_F(MergeChecks, ResultMayBeExactlyOneOfTheParts) {
  merge_.out = outs_[0];
  merge_.lse = lses_[1];
  EXPECT_EQ(run_merge(), ONCHIP_OK);
  merge_.out.dtype = ONCHIP_FLOAT16;
  EXPECT_TRUE(refused(run_merge(), "overlaps outs[0]"));
  merge_.out = outs_[0];
  shift(merge_.lse, 4);
  EXPECT_TRUE(refused(run_merge(), "overlaps lses[1]"));
}

}  // namespace
}  // namespace onchip::test
