cmake_minimum_required(VERSION 3.22)
project(onchip_cpp_example LANGUAGES CXX)

find_package(onchip 0.1 REQUIRED)

add_executable(attention_cpu attention_cpu.cpp)
target_compile_features(attention_cpu PRIVATE cxx_std_17)
target_link_libraries(attention_cpu PRIVATE onchip::onchip)
