#include "support/cpu_fixture.hpp"

namespace onchip::cpu_test {
namespace {

class CpuMerge : public CpuTest {
 protected:
  static void merge(std::vector<Case>& parts, Tensor& out, Tensor& lse) {
    const auto [batch, tokens, heads, dim] = out.shape();
    Merge problem = {ONCHIP_CPU, batch, tokens, heads, dim, {}, {out.view(), lse.view()}};
    for (Case& part : parts) problem.parts.push_back({part.out.view(), part.lse.view()});
    cpu::merge(problem, ops());
  }

  // The results over three ranges of the keys, the second of which is empty.
  static std::vector<Case> parts_of(const Case& whole) {
    std::vector<Case> parts;
    for (const Range keys : {Range{0, 7}, Range{7, 7}, Range{7, whole.options.keys}}) {
      Attention call = parts.emplace_back(whole).forward();
      call.kv_tokens = keys.size();
      for (View* view : {&call.k, &call.v}) {
        view->data = static_cast<float*>(view->data) + keys.begin * view->token_stride;
      }
      cpu::forward(call, ops());
    }
    return parts;
  }

  Case whole_{{.batch = 3, .queries = 70, .keys = 20, .heads = 3, .v_dim = 46, .layout = Layout::kPadded}};
};

INSTANTIATE_TEST_SUITE_P(Isa, CpuMerge, instruction_sets(), name_of);

TEST_P(CpuMerge, GivesAttentionOverAllKeysInAnyType) {
  std::vector<Case> parts = parts_of(whole_);
  parts[1].out.fill(kNan);
  const Reference reference(whole_);
  for (const int dtype : {ONCHIP_FLOAT32, ONCHIP_FLOAT16, ONCHIP_BFLOAT16}) {
    Tensor out(whole_.out.shape(), dtype, Layout::kReversedWithGaps);
    merge(parts, out, whole_.lse);
    EXPECT_TRUE(is_close(out, reference.out, 1e-5));
    EXPECT_TRUE(is_close(whole_.lse, reference.lse, 1e-5));
  }
}

TEST_P(CpuMerge, MayOverwriteAPart) {
  std::vector<Case> parts = parts_of(whole_);
  merge(parts, parts[0].out, parts[2].lse);
  const Reference reference(whole_);
  EXPECT_TRUE(is_close(parts[0].out, reference.out, 1e-5));
  EXPECT_TRUE(is_close(parts[2].lse, reference.lse, 1e-5));
}

TEST_P(CpuMerge, GivesZeroWhenNoPartHasKeys) {
  std::vector<Case> parts(2, whole_);
  for (Case& part : parts) part.lse.fill(-kInf);
  merge(parts, whole_.out, whole_.lse);
  EXPECT_TRUE(is_close(whole_.out, Expected(whole_.out.shape()), 0));
  EXPECT_EQ(whole_.lse.bytes(), parts[0].lse.bytes());
}

TEST_P(CpuMerge, ShowsANanLseInItsRowOnly) {
  std::vector<Case> parts = parts_of(whole_);
  parts[0].lse.set({}, kNan);
  merge(parts, whole_.out, whole_.lse);
  EXPECT_TRUE(std::isnan(whole_.out.get({})));
  EXPECT_TRUE(std::isnan(whole_.lse.get({})));
  EXPECT_TRUE(std::isfinite(whole_.out.get({0, 0, 1, 0})));
}

}  // namespace
}  // namespace onchip::cpu_test
