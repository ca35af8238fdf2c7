// The entry point that measures a GPU.
#include "gpu/launch/probe.hpp"

#include "api/operands.hpp"
#include "api/status.hpp"
#include "api/struct_size.hpp"

namespace onchip::api {
namespace {

static_assert(ONCHIP_PROBE_MULTIPLY_FP8 == static_cast<int>(ProbeKind::kMultiplyFp8));

constexpr int64_t kMostRounds = 1 << 16, kMostStride = 1024, kMostBlocks = 1024, kMostWords = int64_t{1} << 31;
constexpr int64_t kRecordFields = sizeof(ProbeRecord) / sizeof(u64);
constexpr int64_t kBanks = 32;

int64_t check_words(const onchip_tensor& data, ProbeKind kind, int64_t blocks, int64_t stride) {
  const char* const name = "the length of data";
  const int64_t words = data.shape[0];
  if (kind == ProbeKind::kChaseGlobal) return within(name, words, 1, kMostWords);
  if (kind == ProbeKind::kReadGlobal) {
    const int64_t step = blocks * stride * ProbeParams::threads(kind) * ProbeParams::kLoadsInFlight * 4;
    return within(name, words, step, kMostWords);
  }
  if (words % kBanks != 0) refuse({name, " is ", words, "; in shared memory it must be a multiple of ", kBanks});
  return within(name, words, ProbeParams::kSharedRoundWords, ProbeParams::kMostSharedWords);
}

void probe(const onchip_probe_args* given, void* stream) {
  const Arguments args("args", given, "onchip_probe_args_init");
  const onchip_tensor &data = args->data, &results = args->results;
  const auto kind = static_cast<ProbeKind>(within("kind", args->kind, 0, ONCHIP_PROBE_MULTIPLY_FP8));
  within("rounds", args->rounds, 1, kMostRounds);
  const int64_t stride = within("stride", args->stride, 1, kMostStride);
  const int64_t blocks = within("the number of rows of results", results.shape[0], 1, kMostBlocks);
  const int64_t words = check_words(data, kind, blocks, stride);

  Operands operands(Purpose::kRun, {"data"}, data.device);
  operands.add({"data"}, data, kOnlyInt32, {1, {words}, {kToken}, "a row of words"});
  operands.add({"results"}, results, kOnlyInt64, {2, {blocks, kRecordFields}, {kToken, kDim}, "a row for each block"},
               Access::kWrite);
  operands.check_overlaps();
  if (data.strides[0] != 1 || reinterpret_cast<uintptr_t>(data.data) % 16 != 0) {
    refuse({"data must be contiguous, at an address that is a multiple of 16"});
  }
  if (results.strides[1] != 1 || (blocks > 1 && results.strides[0] != kRecordFields)) {
    refuse({"results must be contiguous"});
  }
  if (data.device == ONCHIP_CPU) refuse({"data is on the CPU; only a Hopper GPU can be probed"}, ONCHIP_UNSUPPORTED);

  const ProbeParams params{.data = static_cast<const u32*>(data.data),
                           .records = static_cast<ProbeRecord*>(results.data),
                           .words = static_cast<u32>(words),
                           .stride = static_cast<u32>(stride),
                           .rounds = args->rounds};
  cuda::probe(data.device, kind, static_cast<int>(blocks), params, stream);
}

}  // namespace
}  // namespace onchip::api

onchip_status onchip_probe(const onchip_probe_args* args, void* stream) {
  return onchip::api::guarded([&] { onchip::api::probe(args, stream); });
}
