find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT SKBUILD AND NOT nanobind_DIR AND NOT nanobind_ROOT)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(onchip_python NB_SUPPRESS_WARNINGS
                    binding/arguments.cpp binding/dlpack.cpp binding/module.cpp binding/tensor.cpp)
target_compile_options(onchip_python PRIVATE ${ONCHIP_WARNINGS})
target_link_libraries(onchip_python PRIVATE onchip)
set_target_properties(onchip_python PROPERTIES OUTPUT_NAME _core INSTALL_RPATH "$ORIGIN")

install(TARGETS onchip_python LIBRARY DESTINATION onchip COMPONENT python)
# A wheel cannot hold symbolic links, so the library goes in once, under the name that the loader asks for.
install(PROGRAMS $<TARGET_FILE:onchip> DESTINATION onchip RENAME $<TARGET_SONAME_FILE_NAME:onchip> COMPONENT python)
if(NOT SKBUILD)
  install(DIRECTORY onchip DESTINATION . COMPONENT python PATTERN __pycache__ EXCLUDE)
endif()
