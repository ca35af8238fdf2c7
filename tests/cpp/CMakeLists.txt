find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(onchip_tests ${test_sources})
target_compile_options(onchip_tests PRIVATE ${ONCHIP_WARNINGS})
target_link_libraries(onchip_tests PRIVATE onchip_core GTest::gmock GTest::gtest_main)
gtest_discover_tests(onchip_tests DISCOVERY_MODE PRE_TEST)
