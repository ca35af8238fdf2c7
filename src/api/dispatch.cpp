// The entry points that compute: check, then hand over to the backend of the tensors' device.
#include <algorithm>

#include "api/checks.hpp"
#include "api/status.hpp"
#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"
#include "gpu/backend.hpp"
#include "gpu/driver/device.hpp"

namespace onchip::api {
namespace {

void check_answer(const size_t* bytes) {
  if (bytes == nullptr) refuse({"bytes is null; it must point to the size_t that receives the answer"});
}

template <typename Args>
void measure_workspace(const Args* args, size_t* bytes) {
  check_answer(bytes);
  const auto problem = check(args, Purpose::kWorkspace);
  *bytes = forward_of(problem).device == ONCHIP_CPU ? 0 : cuda::workspace_bytes(problem);
}

template <typename Args>
void precompile(const Args* args) {
  const auto problem = check(args, Purpose::kPrecompile);
  cuda::precompile(problem, cuda::arch_to_precompile(forward_of(problem).device));
}

void* checked_workspace(void* workspace) {
  if (workspace == nullptr || reinterpret_cast<uintptr_t>(workspace) % kGpuBlockAlignment != 0) {
    refuse({"workspace is ", workspace, "; it must be device memory aligned to ", kGpuBlockAlignment, " bytes"});
  }
  return workspace;
}

auto given_workspace(void* workspace, size_t bytes) {
  return [=](size_t needed) {
    if (bytes < needed) refuse({"workspace_bytes is ", bytes, "; this call needs at least ", needed});
    return needed == 0 ? nullptr : checked_workspace(workspace);
  };
}

auto allocated_workspace(onchip_allocator allocate, void* context) {
  if (allocate == nullptr) refuse({"allocate is null; it must be a function that returns device memory"});
  return [=](size_t needed) -> void* {
    if (needed == 0) return nullptr;
    void* workspace = allocate(context, needed);
    if (workspace == nullptr) refuse({"allocate gave no workspace of ", needed, " bytes"}, ONCHIP_OUT_OF_MEMORY);
    return checked_workspace(workspace);
  };
}

template <typename Args, typename Problem>
void run(const Args* args, const cuda::Allocate& allocate, void* stream,
         void (*on_cpu)(const Problem&, const cpu::TileOps&),
         void (*on_gpu)(const Problem&, const cuda::Allocate&, void*)) {
  const Problem problem = check(args, Purpose::kRun);
  check_contents(problem, stream);
  if (forward_of(problem).device == ONCHIP_CPU) return on_cpu(problem, cpu::chosen_tile_ops());
  on_gpu(problem, allocate, stream);
}

}  // namespace
}  // namespace onchip::api

using namespace onchip;
using namespace onchip::api;

onchip_status onchip_attention_workspace(const onchip_attention_args* args, size_t* bytes) {
  return guarded([&] { measure_workspace(args, bytes); });
}

onchip_status onchip_attention(const onchip_attention_args* args, void* workspace, size_t workspace_bytes,
                               void* stream) {
  return guarded([&] { run(args, given_workspace(workspace, workspace_bytes), stream, cpu::forward, cuda::forward); });
}

onchip_status onchip_attention_allocating(const onchip_attention_args* args, onchip_allocator allocate, void* context,
                                          void* stream) {
  return guarded([&] { run(args, allocated_workspace(allocate, context), stream, cpu::forward, cuda::forward); });
}

onchip_status onchip_attention_precompile(const onchip_attention_args* args) {
  return guarded([&] { precompile(args); });
}

onchip_status onchip_backward_workspace(const onchip_backward_args* args, size_t* bytes) {
  return guarded([&] { measure_workspace(args, bytes); });
}

onchip_status onchip_backward(const onchip_backward_args* args, void* workspace, size_t workspace_bytes, void* stream) {
  return guarded(
      [&] { run(args, given_workspace(workspace, workspace_bytes), stream, cpu::backward, cuda::backward); });
}

onchip_status onchip_backward_allocating(const onchip_backward_args* args, onchip_allocator allocate, void* context,
                                         void* stream) {
  return guarded([&] { run(args, allocated_workspace(allocate, context), stream, cpu::backward, cuda::backward); });
}

onchip_status onchip_backward_precompile(const onchip_backward_args* args) {
  return guarded([&] { precompile(args); });
}

onchip_status onchip_merge(const onchip_merge_args* args, void* stream) {
  return guarded([&] {
    thread_local Merge problem;  // keeps its list of parts, so that later calls allocate nothing
    check(args, problem);
    // A copy, because an interrupt check may itself call onchip_merge.
    if (problem.device == ONCHIP_CPU) return cpu::merge(Merge(problem), cpu::chosen_tile_ops());
    cuda::merge(problem, stream);
  });
}

onchip_status onchip_quantize_bytes(const onchip_quantize_args* args, size_t bytes[3]) {
  return guarded([&] {
    check_answer(bytes);
    std::ranges::copy(quantized_bytes(check(args, Purpose::kWorkspace).inputs), bytes);
  });
}

onchip_status onchip_quantize(const onchip_quantize_args* args, void* stream) {
  return guarded([&] {
    const Quantize problem = check(args, Purpose::kRun);
    check_contents(problem.inputs, stream);
    if (problem.inputs.device == ONCHIP_CPU) return cpu::quantize(problem, cpu::chosen_tile_ops());
    cuda::quantize(problem, stream);
  });
}

onchip_status onchip_paged_attention_workspace(const onchip_paged_args* args, size_t* bytes) {
  return guarded([&] { measure_workspace(args, bytes); });
}

onchip_status onchip_paged_attention(const onchip_paged_args* args, void* workspace, size_t workspace_bytes,
                                     void* stream) {
  return guarded([&] { run(args, given_workspace(workspace, workspace_bytes), stream, cpu::paged, cuda::paged); });
}

onchip_status onchip_paged_attention_allocating(const onchip_paged_args* args, onchip_allocator allocate, void* context,
                                                void* stream) {
  return guarded([&] { run(args, allocated_workspace(allocate, context), stream, cpu::paged, cuda::paged); });
}

onchip_status onchip_paged_attention_precompile(const onchip_paged_args* args) {
  return guarded([&] { precompile(args); });
}

onchip_status onchip_append_kv(const onchip_append_args* args, void* stream) {
  return guarded([&] {
    const Append problem = check(args);
    check_contents(problem, stream);
    if (problem.device == ONCHIP_CPU) return cpu::append(problem, cpu::chosen_tile_ops());
    cuda::append(problem, stream);
  });
}

onchip_status onchip_prepared_mask_bytes(const onchip_tensor* mask, size_t* bytes) {
  return guarded([&] {
    check_answer(bytes);
    *bytes = prepared_bytes(check(mask, nullptr, Purpose::kWorkspace).layout);
  });
}

onchip_status onchip_prepare_mask(const onchip_tensor* mask, void* prepared, void* stream) {
  return guarded([&] {
    const PrepareMask problem = check(mask, prepared, Purpose::kRun);
    if (is_empty(*mask)) return;
    if (problem.device == ONCHIP_CPU) return cpu::prepare_mask(problem);
    cuda::prepare_mask(problem, stream);
  });
}

onchip_status onchip_classify_tiles(const onchip_classify_args* args, void* stream) {
  return guarded([&] {
    const Classify problem = check(args);
    if (problem.device == ONCHIP_CPU) return cpu::classify_tiles(problem, cpu::chosen_tile_ops());
    cuda::classify_tiles(problem, stream);
  });
}

void onchip_set_interrupt_check(int32_t (*check)(void* context), void* context) {
  cpu::set_interrupt_check({check, context});
}

int32_t onchip_tensor_is_readable(const onchip_tensor* tensor) {
  return tensor != nullptr && is_readable(*tensor) ? 1 : 0;
}
