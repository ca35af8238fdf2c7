/* onchip: exact attention on NVIDIA GPUs and on CPUs.
 *
 * Every function is thread-safe and never prints, exits or throws. On a GPU a call only queues work on the caller's
 * stream: once its kernels are loaded it allocates nothing and never synchronises, so a CUDA graph can capture it.
 * So it cannot refuse an offset, length, page number or position that is out of range, as the CPU does. Attention then
 * gives NaN for that sequence, and nothing outside the tensors is touched; ONCHIP_CHECK=1 makes it an error.
 * Argument structs start with their own size and only ever grow at the end; fill them with their *_init function. */
#ifndef ONCHIP_ONCHIP_H
#define ONCHIP_ONCHIP_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define ONCHIP_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum onchip_status {
  ONCHIP_OK = 0,
  ONCHIP_INVALID_ARGUMENT = 1,   /* the arguments contradict each other or pass a limit */
  ONCHIP_UNSUPPORTED = 2,        /* valid, but not on this device */
  ONCHIP_UNREADABLE_LAYOUT = 3,  /* the GPU cannot address a tensor as it lies; see onchip_tensor_is_readable */
  ONCHIP_MISSING_DEPENDENCY = 4, /* no CUDA driver, or no NVRTC */
  ONCHIP_CUDA_ERROR = 5,
  ONCHIP_OUT_OF_MEMORY = 6,
  ONCHIP_INTERNAL_ERROR = 7,
  ONCHIP_INTERRUPTED = 8 /* see onchip_set_interrupt_check */
} onchip_status;

typedef enum onchip_dtype {
  ONCHIP_FLOAT32 = 1,
  ONCHIP_FLOAT16 = 2,
  ONCHIP_BFLOAT16 = 3,
  ONCHIP_INT32 = 4,
  ONCHIP_INT64 = 5,
  ONCHIP_FLOAT8_E4M3 = 6, /* for KV caches, and for q, k and v with descales */
  ONCHIP_BOOL = 7,        /* one byte; any but 0 is true */
  /* A tensor of these two has the shape that it was made from, its strides are ignored, and its data is opaque: valid
   * on its device and for this release only, and aligned to 256 bytes (16 on the CPU). */
  ONCHIP_QUANTIZED = 8,     /* from onchip_quantize, in FP8 */
  ONCHIP_PREPARED_MASK = 9, /* from onchip_prepare_mask */

  ONCHIP_FLOAT8_E8M0 = 10,   /* for block scales; the byte b is 2^(b - 127), and 255 is NaN */
  ONCHIP_INT8 = 11,          /* for KV caches */
  ONCHIP_QUANTIZED_INT8 = 12 /* from onchip_quantize, in INT8; opaque, as ONCHIP_QUANTIZED is */
} onchip_dtype;

/* The last two give what onchip_quantize and then attention on its operands would. */
typedef enum onchip_precision {
  ONCHIP_PRECISION_OF_INPUTS = 0,
  ONCHIP_PRECISION_FP8 = 1, /* both products in E4M3 */
  ONCHIP_PRECISION_INT8 = 2 /* Q K^T in INT8; P V in E4M3, or in 16 bits on GPUs other than Hopper */
} onchip_precision;

#define ONCHIP_CPU (-1)  /* a tensor's device; GPUs are CUDA ordinals from 0 */
#define ONCHIP_OPEN (-1) /* a window side with no bound */
#define ONCHIP_MAX_RANK 4
#define ONCHIP_MAX_HEAD_DIM 576
#define ONCHIP_MAX_FP8_HEAD_DIM 256 /* for attention in 8 bits; not for caches */
#define ONCHIP_MAX_MERGE_PARTS 32
#define ONCHIP_MAX_FUNCTION_NODES 512
#define ONCHIP_MAX_FUNCTION_TENSORS 16

/* A view of memory that the caller owns. All zeros means that an optional tensor is absent. */
typedef struct onchip_tensor {
  void* data;
  int32_t dtype; /* an onchip_dtype */
  int32_t device;
  int32_t rank;
  int64_t shape[ONCHIP_MAX_RANK];
  int64_t strides[ONCHIP_MAX_RANK]; /* in elements */
} onchip_tensor;

typedef enum onchip_value_type {
  ONCHIP_VALUE_BOOL = 1,
  ONCHIP_VALUE_INTEGER = 2, /* int64; overflow wraps around */
  ONCHIP_VALUE_REAL = 3     /* float32 */
} onchip_value_type;

/* No operation converts a type, except ONCHIP_OP_CAST, and none can fail. */
typedef enum onchip_op {
  /* The arguments. The score is real, and the others are integers. */
  ONCHIP_OP_SCORE = 1,
  ONCHIP_OP_BATCH,    /* the sequence, also in a packed batch */
  ONCHIP_OP_HEAD,     /* the query head */
  ONCHIP_OP_ROW,      /* i, counted within its sequence */
  ONCHIP_OP_POSITION, /* i + kv_len - q_len */
  ONCHIP_OP_KEY,      /* j, counted within its sequence */

  ONCHIP_OP_NUMBER, /* reals[slot] if real, else integers[slot] */
  /* tensors[slot], with an integer operand for each of its dimensions. A negative index counts from the end. Outside
   * the tensor the value is 0, and nothing is read. */
  ONCHIP_OP_LOAD,
  ONCHIP_OP_CAST,  /* from another type; a real is cut toward 0 and saturates, and NaN gives the integer 0 */
  ONCHIP_OP_WHERE, /* a bool, the value if it is true, the value if it is false */

  /* From two integers or two reals to a bool. */
  ONCHIP_OP_LESS,
  ONCHIP_OP_LESS_EQUAL,
  ONCHIP_OP_EQUAL,

  /* On bools, or on the bits of integers. */
  ONCHIP_OP_NOT,
  ONCHIP_OP_AND,
  ONCHIP_OP_OR,
  ONCHIP_OP_XOR,

  /* On integers or reals. */
  ONCHIP_OP_ABS,
  ONCHIP_OP_ADD,
  ONCHIP_OP_SUBTRACT,
  ONCHIP_OP_MULTIPLY,
  ONCHIP_OP_MINIMUM, /* these two keep a NaN */
  ONCHIP_OP_MAXIMUM,
  ONCHIP_OP_POWER, /* of integers, cut toward 0 */

  /* On integers. Division is Python's, but a divisor of 0 gives 0. A shift outside 0 to 63 shifts every bit out. */
  ONCHIP_OP_FLOOR_DIVIDE,
  ONCHIP_OP_REMAINDER,
  ONCHIP_OP_SHIFT_LEFT,
  ONCHIP_OP_SHIFT_RIGHT, /* keeps the sign */

  /* On reals. */
  ONCHIP_OP_DIVIDE,
  ONCHIP_OP_FLOOR,
  ONCHIP_OP_ROUND, /* ties go to even */
  ONCHIP_OP_SQRT,
  ONCHIP_OP_EXP,
  ONCHIP_OP_EXP2,
  ONCHIP_OP_EXPM1,
  ONCHIP_OP_LOG,
  ONCHIP_OP_LOG2,
  ONCHIP_OP_LOG1P,
  ONCHIP_OP_TANH,
  ONCHIP_OP_SIGMOID,
  ONCHIP_OP_SIN,
  ONCHIP_OP_COS,
  ONCHIP_OP_ERF
} onchip_op;

/* One value of a function. Fields that its operation does not use must be 0. */
typedef struct onchip_node {
  int32_t op;                        /* an onchip_op */
  int32_t type;                      /* an onchip_value_type: that of its value */
  int32_t slot;                      /* of a number or a load */
  int32_t operands[ONCHIP_MAX_RANK]; /* places of earlier nodes */
} onchip_node;

/* A score or mask function, whose result is its last node. The nodes are its structure; the numbers and tensors are
 * run-time values. The arrays themselves lie in host memory, and are read only during the call. */
typedef struct onchip_function {
  size_t struct_size;
  const onchip_node* nodes;
  const int64_t* integers;
  const float* reals;
  const onchip_tensor* tensors; /* rank 0 to 4; bool, int32, int64, float32, float16 or bfloat16 */
  int32_t node_count, integer_count, real_count, tensor_count;
} onchip_function;

/* Row i stands at position p = i + kv_len - q_len. Its score for key j is scale * q.k, then capped, then plus the
 * bias and less slope * |p - j|. A row that sees no key gives output 0 and LSE -inf, or its sink. A key that no row
 * sees has no effect, whatever it holds. */
typedef struct onchip_attention_args {
  size_t struct_size;

  /* [batch, seq, heads, dim], or [tokens, heads, dim] with cu_seqlens. K and V may have fewer heads than Q, and V a
   * dim of its own. A V that is a view of K's first channels, as in absorbed MLA, is allowed. */
  onchip_tensor q, k, v;
  onchip_tensor out; /* Q's shape with V's dim; Q's type or float32 */
  onchip_tensor lse; /* optional; float32 [batch, heads, q_len] or [heads, tokens]; natural log, sink included */

  /* Optional, both or neither: int32 [sequences + 1]. Rows outside every sequence see no key. */
  onchip_tensor cu_seqlens_q, cu_seqlens_k;
  int64_t max_seqlen_q, max_seqlen_k; /* hints for planning packed batches, or 0; a wrong one costs only speed */

  double scale;                      /* NaN: dim^-0.5 */
  int32_t causal;                    /* keep j <= p */
  int64_t window_left, window_right; /* keep p - left <= j <= p + right; ONCHIP_OPEN leaves a side open */
  int64_t chunk;                     /* keep floor(j / chunk) == floor(p / chunk); 0: off */
  double softcap;                    /* softcap * tanh(score / softcap); 0: off */
  onchip_tensor alibi_slopes;        /* optional; float32 [heads] or [batch or sequences, heads] */
  onchip_tensor sinks;               /* optional; float32 [heads]: one more logit a head, with no value */

  double dropout; /* the share of probabilities to drop, in [0, 1) */
  uint64_t dropout_seed;
  onchip_tensor dropout_seed_tensor; /* optional; int64 [1] that replaces dropout_seed, read when the work runs */

  int32_t deterministic; /* gradients with identical bits on every run; the forward pass always has them */

  int64_t max_multiprocessors; /* that the attention kernels may take, to leave room for others; 0: all */
  int32_t precision;           /* an onchip_precision */
  /* Optional, and not for packed batches: [batch, heads, q_len, kv_len], where a dimension of 1 broadcasts. */
  onchip_tensor mask; /* bool or prepared: false hides a key */
  onchip_tensor bias; /* Q's type or float32; -inf hides a key */
  /* Optional. int32 [batch, q_len, kv_heads, top_k] or [tokens, kv_heads, top_k], where
   * kv_heads may be 1: a query sees only these keys of its own sequence. -1 is none, and a key that is listed twice
   * counts twice. Not with a mask, a bias, ALiBi, dropout or 8 bits; on a GPU, not with a deterministic backward pass.
   */
  onchip_tensor indices;
  /* Optional. Not with indices or 8 bits. */
  const onchip_function* score_mod; /* real: replaces the score, after the cap and before the bias */
  const onchip_function* mask_mod;  /* bool: false hides a key; it cannot use the score */
  /* For q, k and v of E4M3 alone, which need all three: float32 [batch or sequences, kv_heads], where 1 broadcasts. A
   * value is its stored number times this. P is rounded to E4M3, `out` may have any floating type, and there is no
   * mask, bias, dropout or backward pass. */
  onchip_tensor q_descale, k_descale, v_descale;
} onchip_attention_args;

typedef struct onchip_backward_args {
  size_t struct_size;
  /* The forward call, with `out` and `lse` as inputs. They may cover more keys than `k` holds, as in ring attention. */
  const onchip_attention_args* forward;
  onchip_tensor d_out;         /* out's shape; Q's type */
  onchip_tensor d_lse;         /* optional; as lse */
  onchip_tensor d_q, d_k, d_v; /* each optional; shaped as q, k and v; Q's type or float32 */
  onchip_tensor d_sinks;       /* optional; as sinks */
  int32_t accumulate;          /* add to the gradients, which must be float32, instead of overwriting them */
  onchip_tensor d_bias;        /* optional; bias's shape; Q's type or float32 */
  /* Set this unless `out` and `lse` cover more keys than `k` holds. The GPU can then keep K's mean out of d_q's error.
   */
  int32_t all_keys;
  /* Optional: one for each tensor of score_mod, and each of them optional; float32, in the shape of a floating one. */
  const onchip_tensor* d_score_tensors;
} onchip_backward_args;

/* Finds which tiles a mask function hides, keeps in part and keeps whole. */
typedef struct onchip_classify_args {
  size_t struct_size;
  const onchip_function* mask_mod;
  int64_t q_len, kv_len;
  int64_t tile_rows, tile_keys;
  /* Bool [batch, heads, ceil(q_len / tile_rows), ceil(kv_len / tile_keys)]: whether the function keeps any pair of the
   * tile, and whether it keeps all that lie within the lengths. */
  onchip_tensor any_kept, all_kept;
} onchip_classify_args;

/* Makes the three 8-bit operands of one attention call. They work only together, with the same cu_seqlens, and not with
 * dropout, a bias or the backward pass. */
typedef struct onchip_quantize_args {
  size_t struct_size;
  onchip_tensor q, k, v;                    /* as for onchip_attention */
  onchip_tensor cu_seqlens_q, cu_seqlens_k; /* likewise */
  void *q_out, *k_out, *v_out;              /* as large as onchip_quantize_bytes says */
  int64_t precision;                        /* ONCHIP_PRECISION_FP8, for which 0 stands too, or ONCHIP_PRECISION_INT8 */
} onchip_quantize_args;

/* Keys and values in pages. */
typedef struct onchip_paged_args {
  size_t struct_size;
  /* Its `k` and `v` are the caches, [pages, page_size, kv_heads, dim], of Q's type, E4M3 or INT8. `cu_seqlens_q` stands
   * alone, if at all; `max_seqlen_k` is a hint for kv_lens. There is no dropout, bias or precision. With
   * `deterministic`, a sequence's bits do not depend on the rest of the batch. Its `mask` is bool
   * [sequences or 1, q_len, q_len]: which new tokens each new token sees, as in a tree of drafts. */
  const onchip_attention_args* attention;
  onchip_tensor page_table; /* int32 [sequences, most pages]; absent: sequence i has page i alone */
  onchip_tensor kv_lens;    /* int32 [sequences]; the queries are the last of these tokens */
  /* For 8 bits alone. INT8 needs dynamic ones, and E4M3 any or else unit_scales. Float32; a value is its stored number
   * times this. Static: [kv_heads] or [sequences, kv_heads], where 1 broadcasts. Dynamic: [pages, page_size, kv_heads].
   * By block, also as E8M0: [pages, page_size, kv_heads, blocks], for blocks of the least power of two that covers the
   * dim. */
  onchip_tensor k_scale, v_scale;
  int32_t share_prefixes; /* look for sequences that begin with the same pages, and read those once */
  int64_t unit_scales;    /* in place of k_scale and v_scale: both are 1, so an E4M3 cache holds values up to 448 */
  /* Optional. [pages, page_size, kv_heads, dim], of any floating type, and on a GPU of Q's: the last channels of
   * K, which `k` then lacks and k_scale does not apply to. */
  onchip_tensor k_rope_cache;
  /* Optional, for a cache of 8 bits; float32 [kv_heads, dim]. A key is what the cache holds plus this. */
  onchip_tensor k_offset;
} onchip_paged_args;

/* Rotates new tokens, quantises them if the cache has 8 bits, and writes them into their pages. v, v_cache and
 * v_scale may all be absent, as for the latent of MLA. */
typedef struct onchip_append_args {
  size_t struct_size;
  onchip_tensor k, v;       /* [sequences, new tokens, kv_heads, dim], or [tokens, kv_heads, dim] with cu_seqlens */
  onchip_tensor cu_seqlens; /* optional; int32 [sequences + 1] */
  /* As for onchip_paged_attention, so kv_lens counts the new tokens already. Dynamic scales are written. */
  onchip_tensor k_cache, v_cache, page_table, kv_lens, k_scale, v_scale;

  /* Optional, both or neither: [positions, pairs], of K's type or float32. They rotate 2 * pairs channels. */
  onchip_tensor rotary_cos, rotary_sin;
  int32_t rotary_interleaved; /* pair channel 2i with 2i + 1, rather than i with i + pairs */
  onchip_tensor positions; /* optional; int32 [sequences, new tokens] or [tokens]; else a token's place in the cache */
  onchip_tensor q, q_out;  /* optional, both or neither: queries of the new tokens, rotated alike; q_out may be q */
  int64_t unit_scales;     /* as for onchip_paged_attention */

  /* These three are optional. docs/mla.md has their limits on a GPU. */
  onchip_tensor k_rope_cache; /* as for onchip_paged_attention */
  int64_t rotary_offset;      /* the first channel that is rotated */
  /* In place of page_table, kv_lens and cu_seqlens: int32 or int64, [sequences, new tokens] or [tokens]. Each is
   * page * page_size + offset, or -1 to skip the token. Rotation then needs `positions`. */
  onchip_tensor slots;
  onchip_tensor k_offset; /* optional; as for onchip_paged_attention; subtracted after the rotary embedding */
} onchip_append_args;

/* Joins results over disjoint sets of keys. */
typedef struct onchip_merge_args {
  size_t struct_size;
  int32_t parts;             /* 1 to ONCHIP_MAX_MERGE_PARTS */
  const onchip_tensor* outs; /* `parts` outputs of one shape, each of any floating type */
  const onchip_tensor* lses; /* their LSEs */
  onchip_tensor out;         /* any floating type; may be one of `outs` */
  onchip_tensor lse;         /* optional; may be one of `lses` */
} onchip_merge_args;

/* One call, and the Hopper GPU to imagine it on. Only shapes, types and options are read. There is no packed batch,
 * mask, bias, function or precision, and every sequence in pages has max_seqlen_k keys, or else as many as its pages
 * hold. */
typedef struct onchip_explain_args {
  size_t struct_size;
  const onchip_attention_args* attention; /* exactly one of these three */
  const onchip_backward_args* backward;
  const onchip_paged_args* paged;
  int64_t multiprocessors, l2_bytes;
  double flops_per_second, bytes_per_second; /* the datasheet's, for dense BF16 and for HBM */
} onchip_explain_args;

/* What that call costs. A call without queries or keys gets zeros. */
typedef struct onchip_explanation {
  size_t struct_size;
  /* These three hold on any GPU. */
  double flops;             /* of the scores that rows see; five products in the backward pass, else two */
  double least_hbm_bytes;   /* each input and result once */
  double unfused_hbm_bytes; /* with all scores written to HBM, as 16-bit numbers, between the steps */

  double hbm_bytes; /* expected of the plan, with what it reads again */
  double seconds;   /* expected of the plan */

  const char* kernel;           /* "forward", "backward" or "decode" */
  int32_t tile_rows, tile_keys; /* of one step of its main loop */
  int32_t packed_heads;         /* query heads that share a tile (GQA packing) */
  int32_t splits;               /* parts into which each tile's work is split to fill the GPU (split-KV) */
  int32_t shared_bytes;         /* of an SM */
  int32_t registers;            /* that a computing thread may use */
  int64_t tiles;
  double waves; /* tiles over the tiles that run at once */
  /* Shares of the products: on rows, keys or channels that only fill a tile; on scores that are then masked. */
  double padded_waste, masked_waste;
  double last_wave_waste; /* the share of the SMs' time spent waiting for the last */
  /* What the tiles of one KV head all read: K and V, or in the backward pass Q, d_out and the sums of d_q. */
  double streamed_bytes;
  int64_t fits_l2; /* whether that stays in L2 from one wave to the next */
} onchip_explanation;

/* What onchip_probe times, and the unit of its work. Global loads bypass L1. The kinds that work in shared memory copy
 * `data` there first, and take 512 to 32,768 words in multiples of 32. A chase follows word indices from word 0, one a
 * round, in one thread; an index past the end means the last word. */
typedef enum onchip_probe_kind {
  ONCHIP_PROBE_READ_GLOBAL,   /* bytes: 16 of every 16 * stride, in whole steps of 64 KiB a block */
  ONCHIP_PROBE_CHASE_GLOBAL,  /* loads; every stride-th word is read first, to fill L2 */
  ONCHIP_PROBE_READ_SHARED,   /* bytes; the lanes of a warp read words that are `stride` apart */
  ONCHIP_PROBE_CHASE_SHARED,  /* loads */
  ONCHIP_PROBE_MULTIPLY_BF16, /* FLOPs, on the bits of `data` */
  ONCHIP_PROBE_MULTIPLY_FP8
} onchip_probe_kind;

typedef struct onchip_probe_args {
  size_t struct_size;
  int32_t kind;       /* an onchip_probe_kind */
  int32_t rounds;     /* 1 to 65,536 */
  int32_t stride;     /* 1 to 1,024 */
  onchip_tensor data; /* int32 [words], contiguous: the working set */
  /* int64 [blocks, 5], contiguous; a block runs for each row, alone on its SM, and writes its work, its
   * cycles, its first and last nanosecond, and a checksum. */
  onchip_tensor results;
} onchip_probe_args;

typedef struct onchip_gpu_info {
  const char* name;
  int32_t compute_major, compute_minor;
  int32_t multiprocessors;
  int32_t supported; /* whether onchip has kernels for it */
} onchip_gpu_info;

/* Of a MIG instance, these are its own share of the GPU. */
typedef struct onchip_gpu_memory {
  size_t struct_size;
  int64_t bytes;
  int64_t l2_bytes;
  double bytes_per_second; /* the peak, from the memory's clock and the width of its bus */
} onchip_gpu_memory;

/* What this machine offers. CUDA versions are 1000 * major + 10 * minor, or 0 when the part cannot be used. No string
 * is null; one that does not apply is empty. */
typedef struct onchip_info {
  size_t struct_size;
  const char* cpu_instruction_set;
  int32_t cpu_threads;
  int32_t driver_version;
  const char* driver_problem; /* why the driver cannot be used */
  int32_t gpu_count;
  const onchip_gpu_info* gpus; /* by CUDA ordinal */
  int32_t nvrtc_version;
  const char* nvrtc_path;
  const char* nvrtc_problem; /* why NVRTC cannot be used, and what to install */
  const char* cache_directory;
} onchip_info;

static inline void onchip_attention_args_init(onchip_attention_args* args) {
  memset(args, 0, sizeof *args);
  args->struct_size = sizeof *args;
  args->scale = NAN;
  args->window_left = args->window_right = ONCHIP_OPEN;
}

static inline void onchip_backward_args_init(onchip_backward_args* args) {
  memset(args, 0, sizeof *args);
  args->struct_size = sizeof *args;
}

static inline void onchip_function_init(onchip_function* function) {
  memset(function, 0, sizeof *function);
  function->struct_size = sizeof *function;
}

static inline void onchip_classify_args_init(onchip_classify_args* args) {
  memset(args, 0, sizeof *args);
  args->struct_size = sizeof *args;
}

static inline void onchip_quantize_args_init(onchip_quantize_args* args) {
  memset(args, 0, sizeof *args);
  args->struct_size = sizeof *args;
}

static inline void onchip_paged_args_init(onchip_paged_args* args) {
  memset(args, 0, sizeof *args);
  args->struct_size = sizeof *args;
}

static inline void onchip_append_args_init(onchip_append_args* args) {
  memset(args, 0, sizeof *args);
  args->struct_size = sizeof *args;
}

static inline void onchip_merge_args_init(onchip_merge_args* args) {
  memset(args, 0, sizeof *args);
  args->struct_size = sizeof *args;
}

static inline void onchip_explain_args_init(onchip_explain_args* args) {
  memset(args, 0, sizeof *args);
  args->struct_size = sizeof *args;
}

static inline void onchip_explanation_init(onchip_explanation* explanation) {
  memset(explanation, 0, sizeof *explanation);
  explanation->struct_size = sizeof *explanation;
}

static inline void onchip_probe_args_init(onchip_probe_args* args) {
  memset(args, 0, sizeof *args);
  args->struct_size = sizeof *args;
  args->rounds = args->stride = 1;
}

static inline void onchip_info_init(onchip_info* info) {
  memset(info, 0, sizeof *info);
  info->struct_size = sizeof *info;
}

static inline void onchip_gpu_memory_init(onchip_gpu_memory* memory) {
  memset(memory, 0, sizeof *memory);
  memory->struct_size = sizeof *memory;
}

/* `workspace` is device memory of at least the size that the *_workspace function gives for the same arguments,
 * aligned to 256 bytes, with any contents, and free for reuse once the call's work has run. The CPU needs none.
 * `stream` is a cudaStream_t or CUstream of the tensors' device; the CPU ignores it and returns when done. */
ONCHIP_API onchip_status onchip_attention_workspace(const onchip_attention_args* args, size_t* bytes);
ONCHIP_API onchip_status onchip_attention(const onchip_attention_args* args, void* workspace, size_t workspace_bytes,
                                          void* stream);

ONCHIP_API onchip_status onchip_backward_workspace(const onchip_backward_args* args, size_t* bytes);
ONCHIP_API onchip_status onchip_backward(const onchip_backward_args* args, void* workspace, size_t workspace_bytes,
                                         void* stream);

ONCHIP_API onchip_status onchip_merge(const onchip_merge_args* args, void* stream);

/* The bytes of q_out, k_out and v_out; data pointers may be null. */
ONCHIP_API onchip_status onchip_quantize_bytes(const onchip_quantize_args* args, size_t bytes[3]);
ONCHIP_API onchip_status onchip_quantize(const onchip_quantize_args* args, void* stream);

/* The workspace depends on shapes and options, never on what kv_lens, cu_seqlens_q or the page table hold. */
ONCHIP_API onchip_status onchip_paged_attention_workspace(const onchip_paged_args* args, size_t* bytes);
ONCHIP_API onchip_status onchip_paged_attention(const onchip_paged_args* args, void* workspace, size_t workspace_bytes,
                                                void* stream);

/* The same three calls, for a program with a fast allocator. They check and plan once, where asking for the size first
 * does both twice. If a workspace is needed, they call allocate(context, bytes) once, on this thread, before they queue
 * anything. The memory stays the caller's to free; null makes the call return ONCHIP_OUT_OF_MEMORY. */
typedef void* (*onchip_allocator)(void* context, size_t bytes);
ONCHIP_API onchip_status onchip_attention_allocating(const onchip_attention_args* args, onchip_allocator allocate,
                                                     void* context, void* stream);
ONCHIP_API onchip_status onchip_backward_allocating(const onchip_backward_args* args, onchip_allocator allocate,
                                                    void* context, void* stream);
ONCHIP_API onchip_status onchip_paged_attention_allocating(const onchip_paged_args* args, onchip_allocator allocate,
                                                           void* context, void* stream);

ONCHIP_API onchip_status onchip_append_kv(const onchip_append_args* args, void* stream);

/* Does once what each call with this bool mask would do again. */
ONCHIP_API onchip_status onchip_prepared_mask_bytes(const onchip_tensor* mask, size_t* bytes);
ONCHIP_API onchip_status onchip_prepare_mask(const onchip_tensor* mask, void* prepared, void* stream);

ONCHIP_API onchip_status onchip_classify_tiles(const onchip_classify_args* args, void* stream);

/* Compile into the disk cache every GPU kernel that such a call can need, at any batch size, length and head count.
 * They need NVRTC but no GPU; data pointers may be null. The last also serves onchip_append_kv into such a cache, of
 * tokens with q's dtype. */
ONCHIP_API onchip_status onchip_attention_precompile(const onchip_attention_args* args);
ONCHIP_API onchip_status onchip_backward_precompile(const onchip_backward_args* args);
ONCHIP_API onchip_status onchip_paged_attention_precompile(const onchip_paged_args* args);

/* Plans the call as the GPU backend would, and runs nothing. It needs neither a GPU nor NVRTC. */
ONCHIP_API onchip_status onchip_explain(const onchip_explain_args* args, onchip_explanation* explanation);

/* Whether a tensor can serve as q, k, v or d_out where it lies. On the CPU any can. A GPU needs a last stride of 1,
 * and an address and other strides that are multiples of 16 bytes and not negative. Dimensions of length 1
 * do not count. */
ONCHIP_API int32_t onchip_tensor_is_readable(const onchip_tensor* tensor);

/* Queues one measurement of a GPU's memory or tensor cores. */
ONCHIP_API onchip_status onchip_probe(const onchip_probe_args* args, void* stream);

/* Succeeds without a driver or NVRTC too. What `info` points to is valid until this thread calls this again. */
ONCHIP_API onchip_status onchip_get_info(onchip_info* info);

/* Of any GPU that onchip_get_info lists, whether or not onchip has kernels for it. */
ONCHIP_API onchip_status onchip_get_gpu_memory(int32_t device, onchip_gpu_memory* memory);

/* Adds a folder to those searched for NVRTC, such as one of pip's nvidia/ folders. It loads nothing, and has no effect
 * once NVRTC has been found. */
ONCHIP_API onchip_status onchip_add_nvrtc_directory(const char* directory);

/* Lets this thread's CPU calls be stopped. While one runs, this thread calls check(context) about every 50 ms; if that
 * returns nonzero, the call returns ONCHIP_INTERRUPTED with its outputs partly written. Null removes the check. */
ONCHIP_API void onchip_set_interrupt_check(int32_t (*check)(void* context), void* context);

/* Why this thread's last call failed. Valid until its next call. */
ONCHIP_API const char* onchip_last_error(void);

ONCHIP_API const char* onchip_version(void);

#ifdef __cplusplus
}
#endif

#endif /* ONCHIP_ONCHIP_H */
