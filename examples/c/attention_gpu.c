/* Causal attention with grouped heads in bfloat16 on GPU 0, checked against the formula in float64. */
#include <cuda_runtime_api.h>
#include <math.h>
#include <onchip/onchip.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TOKENS = 300, HEADS = 4, KV_HEADS = 2, DIM = 128, DEVICE = 0 };
static const double TOLERANCE = 0.02; /* a few roundings to bfloat16 of values up to 2 */

typedef uint16_t bfloat16; /* the upper half of a float */

static bfloat16 q[TOKENS * HEADS * DIM], out[TOKENS * HEADS * DIM];
static bfloat16 k[TOKENS * KV_HEADS * DIM], v[TOKENS * KV_HEADS * DIM];

static void check_cuda(cudaError_t error) {
  if (error == cudaSuccess) return;
  fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(error));
  exit(1);
}

static void check_onchip(onchip_status status) {
  if (status == ONCHIP_OK) return;
  fprintf(stderr, "onchip: %s\n", onchip_last_error());
  exit(1);
}

static double widen(bfloat16 value) {
  const uint32_t bits = (uint32_t)value << 16;
  float wide;
  memcpy(&wide, &bits, sizeof wide);
  return wide;
}

static void fill_randomly(bfloat16* values, int heads) {
  for (int i = 0; i < TOKENS * heads * DIM; ++i) {
    const float wide = (float)(4.0 * rand() / RAND_MAX - 2);
    uint32_t bits;
    memcpy(&bits, &wide, sizeof bits);
    values[i] = (bfloat16)(bits >> 16);
  }
}

/* A dense [1, TOKENS, heads, DIM] tensor on the GPU that holds `values`. */
static onchip_tensor upload(const bfloat16* values, int64_t heads, cudaStream_t stream) {
  onchip_tensor tensor = {.dtype = ONCHIP_BFLOAT16,
                          .device = DEVICE,
                          .rank = 4,
                          .shape = {1, TOKENS, heads, DIM},
                          .strides = {TOKENS * heads * DIM, heads * DIM, DIM, 1}};
  const size_t bytes = TOKENS * heads * DIM * sizeof *values;
  check_cuda(cudaMalloc(&tensor.data, bytes));
  check_cuda(cudaMemcpyAsync(tensor.data, values, bytes, cudaMemcpyHostToDevice, stream));
  return tensor;
}

static int count_wrong(int token, int head) {
  const int row = (token * HEADS + head) * DIM;
  double sums[DIM] = {0};
  double total = 0;
  for (int key = 0; key <= token; ++key) {
    const int at = (key * KV_HEADS + head / (HEADS / KV_HEADS)) * DIM;
    double score = 0;
    for (int d = 0; d < DIM; ++d) score += widen(q[row + d]) * widen(k[at + d]);
    const double weight = exp(score / sqrt(DIM));
    total += weight;
    for (int d = 0; d < DIM; ++d) sums[d] += weight * widen(v[at + d]);
  }
  int wrong = 0;
  for (int d = 0; d < DIM; ++d) wrong += fabs(widen(out[row + d]) - sums[d] / total) <= TOLERANCE ? 0 : 1;
  return wrong;
}

int main(void) {
  fill_randomly(q, HEADS);
  fill_randomly(k, KV_HEADS);
  fill_randomly(v, KV_HEADS);

  cudaStream_t stream;
  check_cuda(cudaSetDevice(DEVICE));
  check_cuda(cudaStreamCreate(&stream));

  onchip_attention_args args;
  onchip_attention_args_init(&args);
  args.q = upload(q, HEADS, stream);
  args.k = upload(k, KV_HEADS, stream);
  args.v = upload(v, KV_HEADS, stream);
  args.out = upload(out, HEADS, stream);
  args.causal = 1;

  size_t workspace_bytes = 0;
  void* workspace = NULL;
  check_onchip(onchip_attention_workspace(&args, &workspace_bytes));
  check_cuda(cudaMalloc(&workspace, workspace_bytes));
  check_onchip(onchip_attention(&args, workspace, workspace_bytes, stream));
  check_cuda(cudaMemcpyAsync(out, args.out.data, sizeof out, cudaMemcpyDeviceToHost, stream));
  check_cuda(cudaStreamSynchronize(stream));

  void* const allocations[] = {args.q.data, args.k.data, args.v.data, args.out.data, workspace};
  for (size_t i = 0; i < sizeof allocations / sizeof *allocations; ++i) check_cuda(cudaFree(allocations[i]));
  check_cuda(cudaStreamDestroy(stream));

  int wrong = 0;
  for (int row = 0; row < TOKENS * HEADS; ++row) wrong += count_wrong(row / HEADS, row % HEADS);
  printf("onchip %s: %d of %d values are off by more than %g\n", onchip_version(), wrong, TOKENS * HEADS * DIM,
         TOLERANCE);
  return wrong == 0 ? 0 : 1;
}
