# libonchip: all of onchip_core behind the C ABI.
set(empty_source ${PROJECT_BINARY_DIR}/shared_library.cpp)
file(CONFIGURE OUTPUT ${empty_source} CONTENT "// CMake wants a source; the code is in onchip_core.\n")
add_library(onchip SHARED ${empty_source})
add_library(onchip::onchip ALIAS onchip)

set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
target_link_options(onchip PRIVATE LINKER:--version-script=${exports}
                    LINKER:--whole-archive,$<TARGET_FILE:onchip_core>,--no-whole-archive)
target_link_libraries(onchip PRIVATE onchip_core)
target_include_directories(onchip INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(onchip PROPERTIES LINK_DEPENDS ${exports} VERSION ${PROJECT_VERSION}
                                        SOVERSION ${PROJECT_VERSION_MAJOR})
