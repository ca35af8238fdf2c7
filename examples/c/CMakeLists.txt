cmake_minimum_required(VERSION 3.22)
project(onchip_c_examples LANGUAGES C)

set(CMAKE_C_STANDARD 99)
find_package(onchip 0.1 REQUIRED)

add_executable(paged_decode paged_decode.c)
target_link_libraries(paged_decode PRIVATE onchip::onchip m)

find_package(CUDAToolkit)
if(CUDAToolkit_FOUND)
  add_executable(attention_gpu attention_gpu.c)
  target_link_libraries(attention_gpu PRIVATE onchip::onchip CUDA::cudart m)
endif()
