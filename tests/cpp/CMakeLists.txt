find_package(GTest REQUIRED)
include(GoogleTest)

# The fake driver is written against the real headers. Without a toolkit, `make test` takes them from wheels.
find_path(ONCHIP_CUDA_INCLUDE cuda.h HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)

function(onchip_add_tests name)
  add_executable(${name} ${ARGN})
  # The tests take longer to compile than to run. The library keeps its own optimisation level.
  target_compile_options(${name} PRIVATE ${ONCHIP_WARNINGS} $<$<CONFIG:Release>:-O1>)
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  target_link_libraries(${name} PRIVATE onchip_core GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST)
endfunction()

file(GLOB test_sources CONFIGURE_DEPENDS */*_test.cpp)
list(FILTER test_sources EXCLUDE REGEX /fake_driver/)
onchip_add_tests(onchip_tests ${test_sources})
if(NOT CMAKE_UNITY_BUILD)
  target_precompile_headers(onchip_tests PRIVATE <gmock/gmock.h>)
endif()

add_executable(onchip_cache_probe jit/cache_probe.cpp)
target_include_directories(onchip_cache_probe PRIVATE .)
target_link_libraries(onchip_cache_probe PRIVATE onchip_core)
add_dependencies(onchip_tests onchip_cache_probe)
target_compile_definitions(onchip_tests PRIVATE ONCHIP_CACHE_PROBE="$<TARGET_FILE:onchip_cache_probe>"
                                                ONCHIP_TILING_CASES="${PROJECT_SOURCE_DIR}/tests/tilings.txt"
                                                ONCHIP_KERNEL_SOURCES="${PROJECT_SOURCE_DIR}/kernels")

add_subdirectory(package)
if(ONCHIP_CUDA_INCLUDE)
  add_subdirectory(fake_driver)
elseif("$ENV{CI}" STREQUAL true)
  message(FATAL_ERROR "No cuda.h: CI must run the tests of the CUDA driver calls")
else()
  message(WARNING "No cuda.h: the tests of the CUDA driver calls are left out")
endif()
