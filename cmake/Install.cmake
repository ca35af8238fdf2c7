# The library, its headers and the package that find_package(onchip) reads.
include(CMakePackageConfigHelpers)
set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/onchip)

install(TARGETS onchip EXPORT onchip COMPONENT library)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/onchip TYPE INCLUDE COMPONENT library)
install(EXPORT onchip NAMESPACE onchip:: FILE onchipConfig.cmake DESTINATION ${package_directory} COMPONENT library)

write_basic_package_version_file(${PROJECT_BINARY_DIR}/onchipConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/onchipConfigVersion.cmake DESTINATION ${package_directory} COMPONENT library)
