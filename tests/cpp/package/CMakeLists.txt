add_test(NAME Package.ExportsExactlyTheHeadersFunctions
         COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DLIBRARY=$<TARGET_FILE:onchip>
                 -DHEADER=${PROJECT_SOURCE_DIR}/include/onchip/onchip.h -P ${CMAKE_CURRENT_SOURCE_DIR}/exports.cmake)

set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
add_test(NAME Package.Installs
         COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component library --prefix ${prefix})
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)

# Builds examples/`folder` against the installed package; further arguments go to `ctest --build-and-test`.
function(onchip_add_example_test name folder)
  add_test(NAME ${name}
           COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/examples/${folder}
                   ${CMAKE_CURRENT_BINARY_DIR}/${folder} --build-generator ${CMAKE_GENERATOR}
                   --build-makeprogram ${CMAKE_MAKE_PROGRAM} --build-options -DCMAKE_PREFIX_PATH=${prefix}
                   "-DCMAKE_C_FLAGS=-Wall -Wextra -Wpedantic -Werror" "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Wpedantic -Werror"
                   ${ARGN})
  set_tests_properties(${name} PROPERTIES FIXTURES_REQUIRED installed)
endfunction()

onchip_add_example_test(Package.CppExampleRuns cpp --test-command attention_cpu)
if(ONCHIP_CUDA_INCLUDE)
  onchip_add_example_test(Package.CExamplesBuild c -DCUDAToolkit_ROOT=${ONCHIP_CUDA_INCLUDE}/..
                          -DCMAKE_REQUIRE_FIND_PACKAGE_CUDAToolkit=ON --test-command paged_decode)
endif()
