#include "api/checks.hpp"

namespace onchip::api {

void check_workspace(const void* workspace, size_t bytes, size_t needed) {
  if (needed == 0) return;
  if (bytes < needed) refuse({"workspace_bytes is ", bytes, "; this call needs at least ", needed});
  if (workspace == nullptr || reinterpret_cast<uintptr_t>(workspace) % kGpuBlockAlignment != 0) {
    refuse({"workspace is ", workspace, "; it must be device memory aligned to ", kGpuBlockAlignment, " bytes"});
  }
}

}  // namespace onchip::api
