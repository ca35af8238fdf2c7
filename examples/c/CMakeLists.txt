cmake_minimum_required(VERSION 3.22)
project(onchip_c_example LANGUAGES C)

find_package(onchip 0.1 REQUIRED)
find_package(CUDAToolkit REQUIRED)

add_executable(attention_gpu attention_gpu.c)
target_compile_features(attention_gpu PRIVATE c_std_99)
target_link_libraries(attention_gpu PRIVATE onchip::onchip CUDA::cudart m)
