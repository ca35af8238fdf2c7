# Writes OUTPUT: the files that FILE_LIST names, as string literals, each with its path under DIRECTORY.
file(STRINGS ${FILE_LIST} files ENCODING UTF-8)
set(entries "")
foreach(file IN LISTS files)
  file(RELATIVE_PATH name ${DIRECTORY} ${file})
  file(READ ${file} text)
  string(APPEND entries "      {\"${name}\", R\"onchip_embedded(${text})onchip_embedded\"},\n")
endforeach()

file(WRITE ${OUTPUT} "// Generated from kernels/ by write_embedded_kernels.cmake.
#include \"gpu/jit/kernel_files.hpp\"

std::vector<onchip::cuda::KernelFile> onchip::cuda::embedded_kernel_files() {
  return {
${entries}  };
}
")
