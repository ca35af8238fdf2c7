#include <vector>

#include "api/checks.hpp"
#include "core/environment.hpp"
#include "cuda/runtime.hpp"

namespace onchip::api {
namespace {

struct Offsets {
  const char* name;
  const int32_t* data;
  int64_t stride;
  int sequences;
  const char* tensor;  // the one that they point into
  int tokens;
};

void check_on_host(const Offsets& offsets) {
  int previous = 0;
  for (int i = 0; i <= offsets.sequences; ++i) {
    const int offset = offsets.data[i * offsets.stride];
    if (offset < previous) {
      refuse({Name{offsets.name, i}, " is ", offset, "; it must be at least ", previous,
              i == 0 ? "" : ", the entry before it"});
    }
    if (offset > offsets.tokens) {
      refuse({Name{offsets.name, i}, " is ", offset, "; it must be at most ", offsets.tokens,
              ", the number of tokens in ", offsets.tensor});
    }
    previous = offset;
  }
}

void check_on_gpu(Offsets offsets, void* stream) {
  std::vector<int32_t> copy(offsets.sequences + 1);
  const int64_t count = offsets.sequences + 1;
  const int64_t run = offsets.stride == 1 ? count : 1;
  for (int64_t i = 0; i < count; i += run) {
    if (!cuda::copy_to_host(&copy[i], offsets.data + i * offsets.stride, run * sizeof(int32_t), stream)) return;
  }
  offsets.data = copy.data();
  offsets.stride = 1;
  check_on_host(offsets);
}

}  // namespace

void check_sequences(const Attention& problem, void* stream) {
  if (!problem.packed()) return;
  const auto describe = [&](const char* name, const View& view, const char* tensor, int tokens) {
    return Offsets{name, static_cast<const int32_t*>(view.data), view.batch_stride, problem.batch, tensor, tokens};
  };
  const Offsets queries = describe("cu_seqlens_q", problem.cu_seqlens_q, "q", problem.q_tokens);
  const Offsets keys = describe("cu_seqlens_k", problem.cu_seqlens_k, "k", problem.kv_tokens);
  if (problem.device == ONCHIP_CPU) {
    check_on_host(queries);
    check_on_host(keys);
  } else if (environment_flag("ONCHIP_CHECK")) {
    const cuda::DeviceScope scope(problem.device);
    check_on_gpu(queries, stream);
    check_on_gpu(keys, stream);
  }
}

}  // namespace onchip::api
