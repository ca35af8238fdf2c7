// Programs built against an older onchip.h, whose structs end sooner.
#include "support/call_fixture.hpp"

namespace onchip::test {
namespace {

using StructSize = WithValidCache;

// What follows the older struct in memory is not 0, and must not be read as the field that was added.
TEST_F(StructSize, FieldsThatAnOlderCallerLacksAreUnset) {
  paged_.struct_size = offsetof(onchip_paged_args, unit_scales);
  paged_.unit_scales = 1;
  EXPECT_EQ(run(), ONCHIP_OK);
  args_.k.dtype = args_.v.dtype = ONCHIP_FLOAT8_E4M3;
  EXPECT_TRUE(refused(run(), "k_scale and v_scale are not given"));
  paged_.struct_size -= 8;
  EXPECT_TRUE(refused(run(), "as set by onchip_paged_args_init"));
}

TEST_F(StructSize, AnOlderCallerHasNoIndices) {
  args_.indices = zeros({7}, ONCHIP_INT32);
  EXPECT_TRUE(refused(run(), "indices has shape [7]"));
  args_.struct_size = offsetof(onchip_attention_args, indices);
  EXPECT_EQ(run(), ONCHIP_OK);
}

}  // namespace
}  // namespace onchip::test
