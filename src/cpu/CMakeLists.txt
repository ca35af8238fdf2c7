find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB cpu_sources CONFIGURE_DEPENDS *.cpp function/*.cpp)
target_sources(onchip_core PRIVATE ${cpu_sources})
target_link_libraries(onchip_core PUBLIC OpenMP::OpenMP_CXX)

# Builds simd/ for one instruction set; further arguments are the compiler flags that select it.
function(onchip_add_instruction_set name)
  set(objects onchip_cpu_${name})
  add_library(${objects} OBJECT simd/table.cpp)
  target_include_directories(${objects} PRIVATE $<TARGET_PROPERTY:onchip_core,INCLUDE_DIRECTORIES>)
  target_compile_definitions(${objects} PRIVATE ONCHIP_CPU_ISA=${name} ONCHIP_CPU_ISA_NAME="${name}")
  # Optimised in every build type and never at link time: inlining here is what keeps wide code out of shared symbols.
  target_compile_options(${objects} PRIVATE ${ONCHIP_WARNINGS} -O3 -fno-lto -ffp-contract=fast -fno-trapping-math
                                            -fopenmp-simd -Wno-psabi ${ARGN})
  target_sources(onchip_core PRIVATE $<TARGET_OBJECTS:${objects}>)
  if(ONCHIP_TESTS AND ARGN)
    add_test(NAME CpuSymbols.${name}
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DOBJECT=$<TARGET_OBJECTS:${objects}> -DNAMESPACE=${name} -P
                     ${CMAKE_CURRENT_SOURCE_DIR}/simd/CheckSymbols.cmake)
  endif()
endfunction()

if(ONCHIP_TESTS)
  enable_testing()
endif()

onchip_add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2_flags -mavx2 -mfma -mf16c)
  onchip_add_instruction_set(avx2 ${avx2_flags} -mno-avx512f -mtune=skylake)
  onchip_add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mtune=skylake-avx512
                             -mprefer-vector-width=512)
  target_compile_definitions(onchip_core PRIVATE ONCHIP_CPU_X86)
endif()
