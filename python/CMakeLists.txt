find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT SKBUILD AND NOT nanobind_DIR AND NOT nanobind_ROOT)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

# The sources of older nanobind versions cannot be compiled as one.
set(unity_build ${CMAKE_UNITY_BUILD})
set(CMAKE_UNITY_BUILD OFF)
nanobind_add_module(onchip_python NB_SUPPRESS_WARNINGS NOMINSIZE
                    binding/arguments.cpp binding/function.cpp binding/memory.cpp binding/module.cpp binding/pytorch.cpp
                    binding/tensor.cpp)
target_compile_options(onchip_python PRIVATE ${ONCHIP_WARNINGS})
target_link_libraries(onchip_python PRIVATE onchip)
set_target_properties(onchip_python PROPERTIES OUTPUT_NAME _core INSTALL_RPATH "$ORIGIN" UNITY_BUILD "${unity_build}")

# A process holds one copy of each runtime library, so the import must not load a system copy that is too old for a
# PyTorch imported later. Unlike RUNPATH, RPATH leaves the interpreter's own search path in force, which in a conda
# environment finds that environment's libraries.
target_link_options(onchip_python PRIVATE LINKER:--disable-new-dtags)
# The environment's libstdc++ may in turn be too old for this compiler. No C++ type crosses either library's border,
# so each takes a private copy where the toolchain has one.
include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ ONCHIP_HAS_STATIC_LIBSTDCXX)
if(ONCHIP_HAS_STATIC_LIBSTDCXX)
  foreach(target onchip onchip_python)
    target_link_options(${target} PRIVATE -static-libstdc++ LINKER:--exclude-libs,libstdc++.a,--gc-sections)
  endforeach()
endif()

install(TARGETS onchip_python LIBRARY DESTINATION onchip COMPONENT python)
# A wheel cannot hold symbolic links, so the library goes in once, under the name that the loader asks for.
install(PROGRAMS $<TARGET_FILE:onchip> DESTINATION onchip RENAME $<TARGET_SONAME_FILE_NAME:onchip> COMPONENT python)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION onchip COMPONENT python)
if(NOT SKBUILD)
  install(DIRECTORY onchip DESTINATION . COMPONENT python PATTERN __pycache__ EXCLUDE)
endif()
