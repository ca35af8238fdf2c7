#include "support/call_fixture.hpp"

namespace onchip::test {
namespace {

TEST(Info, GivesEachPartOrWhyItIsMissing) {
  const onchip_info machine = info();
  EXPECT_STRNE(machine.cpu_instruction_set, "");
  EXPECT_GE(machine.cpu_threads, 1);
  EXPECT_EQ(machine.driver_version == 0, *machine.driver_problem != 0);
  EXPECT_EQ(machine.nvrtc_version == 0, *machine.nvrtc_problem != 0);
  EXPECT_EQ(machine.nvrtc_version == 0, *machine.nvrtc_path == 0);
}

TEST(Info, RefusesBadArguments) {
  onchip_info uninitialised{};
  EXPECT_TRUE(refused(onchip_get_info(&uninitialised), "onchip_info_init"));
  EXPECT_TRUE(refused(onchip_get_info(nullptr), "info is null"));
  EXPECT_TRUE(refused(onchip_add_nvrtc_directory(nullptr), "directory is null"));
}

}  // namespace
}  // namespace onchip::test
