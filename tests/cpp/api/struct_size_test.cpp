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

}  // namespace
}  // namespace onchip::test
