// The entry points that compute: check, then hand over to the backend of the tensors' device.
#include "api/checks.hpp"
#include "api/status.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"

namespace onchip::api {
namespace {

const Attention& forward_of(const Attention& problem) { return problem; }
const Attention& forward_of(const Backward& problem) { return problem.forward; }

template <typename Args>
void measure_workspace(const Args* args, size_t* bytes) {
  if (bytes == nullptr) refuse({"bytes is null; it must point to the size_t that receives the answer"});
  const auto problem = check(args, Purpose::kWorkspace);
  *bytes = forward_of(problem).device == ONCHIP_CPU ? 0 : cuda::workspace_bytes(problem);
}

template <typename Args, typename Problem>
void run(const Args* args, const cuda::Queue& queue, void (*on_cpu)(const Problem&),
         void (*on_gpu)(const Problem&, const cuda::Queue&)) {
  const Problem problem = check(args, Purpose::kRun);
  check_sequences(forward_of(problem), queue.stream);
  if (forward_of(problem).device == ONCHIP_CPU) return on_cpu(problem);
  check_workspace(queue.workspace, queue.workspace_bytes, cuda::workspace_bytes(problem));
  on_gpu(problem, queue);
}

void merge(const onchip_merge_args* args, void* stream) {
  thread_local Merge problem;  // keeps its list of parts, so that later calls allocate nothing
  check(args, problem);
  if (problem.device == ONCHIP_CPU) return cpu::merge(problem);
  cuda::merge(problem, stream);
}

}  // namespace
}  // namespace onchip::api

using namespace onchip;
using api::guarded;

onchip_status onchip_attention_workspace(const onchip_attention_args* args, size_t* bytes) {
  return guarded([&] { api::measure_workspace(args, bytes); });
}

onchip_status onchip_attention(const onchip_attention_args* args, void* workspace, size_t workspace_bytes,
                               void* stream) {
  return guarded([&] { api::run(args, {stream, workspace, workspace_bytes}, cpu::forward, cuda::forward); });
}

onchip_status onchip_attention_precompile(const onchip_attention_args* args) {
  return guarded([&] { cuda::precompile(api::check(args, api::Purpose::kPrecompile)); });
}

onchip_status onchip_backward_workspace(const onchip_backward_args* args, size_t* bytes) {
  return guarded([&] { api::measure_workspace(args, bytes); });
}

onchip_status onchip_backward(const onchip_backward_args* args, void* workspace, size_t workspace_bytes, void* stream) {
  return guarded([&] { api::run(args, {stream, workspace, workspace_bytes}, cpu::backward, cuda::backward); });
}

onchip_status onchip_backward_precompile(const onchip_backward_args* args) {
  return guarded([&] { cuda::precompile(api::check(args, api::Purpose::kPrecompile)); });
}

onchip_status onchip_merge(const onchip_merge_args* args, void* stream) {
  return guarded([&] { api::merge(args, stream); });
}

int32_t onchip_tensor_is_readable(const onchip_tensor* tensor) {
  return tensor != nullptr && api::is_readable(*tensor) ? 1 : 0;
}
