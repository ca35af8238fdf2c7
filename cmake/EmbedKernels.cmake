# Adds to `target` a source that holds the text of every file under `directory`, for NVRTC to compile at run time.
function(onchip_embed_kernels target directory)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${directory}/*)
  list(FILTER files EXCLUDE REGEX "/\\.[^/]*$")

  # Rewritten only when it changes, so that removing a file also embeds again.
  set(file_list ${CMAKE_CURRENT_BINARY_DIR}/embedded_kernels.txt)
  list(JOIN files "\n" lines)
  file(CONFIGURE OUTPUT ${file_list} CONTENT "@lines@\n" @ONLY)

  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/write_embedded_kernels.cmake)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/embedded_kernels.cpp)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DDIRECTORY=${directory} -DFILE_LIST=${file_list} -DOUTPUT=${output} -P ${script}
    DEPENDS ${files} ${file_list} ${script}
    COMMENT "Embedding the kernel sources"
    VERBATIM)
  target_sources(${target} PRIVATE ${output})
  # clang-tidy reads unity sources without a build, so they cannot include a file that the build writes.
  set_property(SOURCE ${output} PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()
