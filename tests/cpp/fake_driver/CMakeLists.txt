# A stand-in for libcuda.so.1. Once it is linked in, dlopen finds it in place of the real one, so its tests get a
# program of their own.
add_library(onchip_fake_driver SHARED fake_driver.cpp)
target_include_directories(onchip_fake_driver SYSTEM PUBLIC ${ONCHIP_CUDA_INCLUDE})
set_target_properties(onchip_fake_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default)

add_library(onchip_fake_nvrtc MODULE fake_nvrtc.cpp)
target_include_directories(onchip_fake_nvrtc SYSTEM PRIVATE ${ONCHIP_CUDA_INCLUDE})
set_target_properties(onchip_fake_nvrtc PROPERTIES CXX_VISIBILITY_PRESET default)

# A process keeps the NVRTC that it finds first, so the tests with the fake one are a further program.
onchip_add_tests(onchip_driver_tests abi_assertions.cpp runtime_test.cpp)
onchip_add_tests(onchip_launch_tests arch_launch_test.cpp backward_launch_test.cpp forward_launch_test.cpp
                 mla_launch_test.cpp paged_launch_test.cpp)
add_dependencies(onchip_launch_tests onchip_fake_nvrtc)
target_compile_definitions(onchip_launch_tests PRIVATE ONCHIP_FAKE_NVRTC="$<TARGET_FILE:onchip_fake_nvrtc>")
foreach(tests onchip_driver_tests onchip_launch_tests)
  target_link_libraries(${tests} PRIVATE onchip_fake_driver)
  # RPATH, unlike RUNPATH, wins over a real driver on LD_LIBRARY_PATH.
  target_link_options(${tests} PRIVATE LINKER:--disable-new-dtags)
endforeach()
