cmake_minimum_required(VERSION 3.22)
project(onchip VERSION 0.1.0 DESCRIPTION "Exact attention on Hopper GPUs and on CPUs" LANGUAGES CXX)

option(ONCHIP_PYTHON "Build the Python extension" ${SKBUILD})
option(ONCHIP_TUNING "Let the environment overrule the planner, for tools/tune.py" OFF)
option(ONCHIP_TESTS "Build the C++ tests (needs GoogleTest)" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(ONCHIP_WARNINGS -Wall -Wextra -Wshadow)

include(GNUInstallDirs)
include(cmake/EmbedKernels.cmake)
find_package(Threads REQUIRED)

# All of the library, with its internals in reach of the tests.
file(GLOB core_sources CONFIGURE_DEPENDS src/api/*.cpp src/plan/*.cpp src/cuda/*.cpp)
add_library(onchip_core STATIC ${core_sources})
target_include_directories(onchip_core PUBLIC include src kernels)
target_compile_options(onchip_core PRIVATE ${ONCHIP_WARNINGS})
target_compile_definitions(onchip_core PRIVATE $<$<BOOL:${ONCHIP_TUNING}>:ONCHIP_TUNING>)
target_link_libraries(onchip_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
set_property(SOURCE src/api/info.cpp PROPERTY COMPILE_DEFINITIONS ONCHIP_VERSION="${PROJECT_VERSION}")
onchip_embed_kernels(onchip_core ${PROJECT_SOURCE_DIR}/kernels)
add_subdirectory(src/cpu)

include(cmake/SharedLibrary.cmake)

if(ONCHIP_PYTHON)
  add_subdirectory(python)
endif()

if(NOT SKBUILD)
  include(cmake/Install.cmake)
endif()

if(ONCHIP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
