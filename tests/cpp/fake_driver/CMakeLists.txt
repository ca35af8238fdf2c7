# A stand-in for libcuda.so.1. Once it is linked in, dlopen finds it in place of the real one, so its tests get a
# program of their own.
add_library(onchip_fake_driver SHARED fake_driver.cpp)
target_include_directories(onchip_fake_driver SYSTEM PUBLIC ${ONCHIP_CUDA_INCLUDE})
set_target_properties(onchip_fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default)

onchip_add_tests(onchip_driver_tests abi_assertions.cpp runtime_test.cpp)
target_link_libraries(onchip_driver_tests PRIVATE onchip_fake_driver)
# RPATH, unlike RUNPATH, wins over a real driver on LD_LIBRARY_PATH.
target_link_options(onchip_driver_tests PRIVATE LINKER:--disable-new-dtags)
