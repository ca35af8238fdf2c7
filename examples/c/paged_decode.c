/* Decodes two sequences over a paged KV cache on the CPU, and checks each step against the formula in float64.
 * On a GPU the calls are the same, with 16-bit tensors in device memory, a stream and a workspace. */
#include <math.h>
#include <onchip/onchip.h>
#include <stdio.h>
#include <stdlib.h>

enum { SEQUENCES = 2, STEPS = 40, HEADS = 4, KV_HEADS = 2, DIM = 64, PAGES = 8, PAGE_SIZE = 16, TABLE_WIDTH = 3 };
static const double TOLERANCE = 1e-5;

static float k_cache[PAGES][PAGE_SIZE][KV_HEADS][DIM], v_cache[PAGES][PAGE_SIZE][KV_HEADS][DIM];
static int32_t page_table[SEQUENCES][TABLE_WIDTH] = {{5, 0, 3}, {2, 7, 1}};
static int32_t kv_lens[SEQUENCES];

/* The keys and values of all steps are kept for the check. */
static float k[STEPS][SEQUENCES][KV_HEADS][DIM], v[STEPS][SEQUENCES][KV_HEADS][DIM];
static float q[SEQUENCES][HEADS][DIM], out[SEQUENCES][HEADS][DIM];

static void check_onchip(onchip_status status) {
  if (status == ONCHIP_OK) return;
  fprintf(stderr, "onchip: %s\n", onchip_last_error());
  exit(1);
}

static onchip_tensor dense(void* data, onchip_dtype dtype, int rank, const int64_t* shape) {
  onchip_tensor tensor = {.data = data, .dtype = dtype, .device = ONCHIP_CPU, .rank = rank};
  int64_t stride = 1;
  for (int side = rank - 1; side >= 0; --side) {
    tensor.shape[side] = shape[side];
    tensor.strides[side] = stride;
    stride *= shape[side];
  }
  return tensor;
}

/* One token of each sequence. */
static onchip_tensor tokens(void* data, int heads) {
  return dense(data, ONCHIP_FLOAT32, 4, (int64_t[]){SEQUENCES, 1, heads, DIM});
}

static void decode(int step) {
  const int64_t cache_shape[] = {PAGES, PAGE_SIZE, KV_HEADS, DIM};
  for (int sequence = 0; sequence < SEQUENCES; ++sequence) ++kv_lens[sequence]; /* they count the new token */

  onchip_append_args append;
  onchip_append_args_init(&append);
  append.k = tokens(k[step], KV_HEADS);
  append.v = tokens(v[step], KV_HEADS);
  append.k_cache = dense(k_cache, ONCHIP_FLOAT32, 4, cache_shape);
  append.v_cache = dense(v_cache, ONCHIP_FLOAT32, 4, cache_shape);
  append.page_table = dense(page_table, ONCHIP_INT32, 2, (int64_t[]){SEQUENCES, TABLE_WIDTH});
  append.kv_lens = dense(kv_lens, ONCHIP_INT32, 1, (int64_t[]){SEQUENCES});
  check_onchip(onchip_append_kv(&append, NULL));

  onchip_attention_args attention;
  onchip_attention_args_init(&attention);
  attention.q = tokens(q, HEADS);
  attention.k = append.k_cache;
  attention.v = append.v_cache;
  attention.out = tokens(out, HEADS);
  attention.causal = 1;

  onchip_paged_args paged;
  onchip_paged_args_init(&paged);
  paged.attention = &attention;
  paged.page_table = append.page_table;
  paged.kv_lens = append.kv_lens;
  check_onchip(onchip_paged_attention(&paged, NULL, 0, NULL));
}

static void fill_randomly(float (*rows)[DIM], int count) {
  for (int row = 0; row < count; ++row) {
    for (int d = 0; d < DIM; ++d) rows[row][d] = (float)(4.0 * rand() / RAND_MAX - 2);
  }
}

static int count_wrong(int step, int sequence, int head) {
  const int kv_head = head / (HEADS / KV_HEADS);
  double sums[DIM] = {0};
  double total = 0;
  for (int key = 0; key <= step; ++key) {
    double score = 0;
    for (int d = 0; d < DIM; ++d) score += (double)q[sequence][head][d] * k[key][sequence][kv_head][d];
    const double weight = exp(score / sqrt(DIM));
    total += weight;
    for (int d = 0; d < DIM; ++d) sums[d] += weight * v[key][sequence][kv_head][d];
  }
  int wrong = 0;
  for (int d = 0; d < DIM; ++d) wrong += fabs(out[sequence][head][d] - sums[d] / total) <= TOLERANCE ? 0 : 1;
  return wrong;
}

int main(void) {
  int wrong = 0;
  for (int step = 0; step < STEPS; ++step) {
    for (int sequence = 0; sequence < SEQUENCES; ++sequence) {
      fill_randomly(q[sequence], HEADS);
      fill_randomly(k[step][sequence], KV_HEADS);
      fill_randomly(v[step][sequence], KV_HEADS);
    }
    decode(step);
    for (int row = 0; row < SEQUENCES * HEADS; ++row) wrong += count_wrong(step, row / HEADS, row % HEADS);
  }
  printf("onchip %s: %d of %d values are off by more than %g\n", onchip_version(), wrong,
         STEPS * SEQUENCES * HEADS * DIM, TOLERANCE);
  return wrong == 0 ? 0 : 1;
}
