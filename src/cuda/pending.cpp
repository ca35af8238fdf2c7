// Stands in for the parts of the Hopper backend that are not written yet.
#include "core/error.hpp"
#include "cuda/backend.hpp"

namespace onchip::cuda {
namespace {

[[noreturn]] void refuse() { throw Failure(ONCHIP_UNSUPPORTED, "this call has no GPU kernel yet"); }

}  // namespace

__attribute__((weak)) size_t workspace_bytes(const Attention&) { refuse(); }
__attribute__((weak)) void forward(const Attention&, const Queue&) { refuse(); }
__attribute__((weak)) void precompile(const Attention&) { refuse(); }
__attribute__((weak)) size_t workspace_bytes(const Backward&) { refuse(); }
__attribute__((weak)) void backward(const Backward&, const Queue&) { refuse(); }
__attribute__((weak)) void precompile(const Backward&) { refuse(); }
__attribute__((weak)) void merge(const Merge&, void*) { refuse(); }

}  // namespace onchip::cuda
