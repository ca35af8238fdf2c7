#include "api/cache_operands.hpp"

#include <bit>
#include <utility>

#include "common/int8_cache.h"

namespace onchip::api {
namespace {

// Stands for a table whose data is null because the call only plans: to a backend, a null table is an absent one.
constexpr int kUnreadTable = -1;

Shape cache_scale_shape(const onchip_tensor& scale, bool dynamic, const Rows& cache, int sequences) {
  if (dynamic) {
    return {3,
            {cache.batch, cache.tokens, cache.heads},
            {kBatch, kToken, kHead},
            "dynamic scales are [pages, page_size, kv_heads]"};
  }
  constexpr const char* kReason = "static scales are [kv_heads] or [sequences, kv_heads], where a side may be 1";
  if (scale.rank == 2) return broadcast({2, {sequences, cache.heads}, {kBatch, kHead}, kReason}, scale);
  return broadcast({1, {cache.heads}, {kHead}, kReason}, scale);
}

CacheBlockScales add_block_scales(Name name, const onchip_tensor& scales, Rows cache, Access access,
                                  Operands& operands) {
  constexpr const char* kSides = "block scales are [pages, page_size, kv_heads, blocks]";
  check_rank(name, scales, 4, kSides);
  const int blocks = check_side(name, scales, 3, "number of blocks", 1, cache.dim);
  const auto channels = static_cast<int>(std::bit_ceil<unsigned>(ceil_div(cache.dim, blocks)));
  if (ceil_div(cache.dim, channels) != blocks) {
    refuse({name, " has ", blocks, " blocks for ", cache.dim, " channels; a block's channels must be a power of two"});
  }
  cache.dim = blocks;
  constexpr Types kScaleTypes{kOnlyFloat32.bits | 1U << ONCHIP_FLOAT8_E8M0};
  return {operands.add(name, scales, kScaleTypes, cache.shape(kSides), access), channels};
}

void check_int8_cache(const CacheTensors& tensors, const Rows& k, const Rows& v, Purpose purpose) {
  if (is_given(tensors.k_rope)) refuse({"k_rope_cache is given, but k_cache has dtype int8, which holds whole keys"});
  if (max(k.dim, v.dim) > int8_cache::kMostChannels) {
    refuse({k.dim >= v.dim ? "k_cache" : "v_cache", " has head dim ", max(k.dim, v.dim),
            "; that of an int8 cache must be at most ", int8_cache::kMostChannels},
           ONCHIP_UNSUPPORTED);
  }
  if (is_given(tensors.k_scale) ? tensors.k_scale.rank != 3 : purpose != Purpose::kPrecompile) {
    refuse(
        {"k_cache has dtype int8, which takes only dynamic scales; give k_scale and v_scale as float32 tensors of "
         "[pages, page_size, kv_heads]"});
  }
}

void add_scales(const CacheTensors& tensors, const Rows& k, const Rows& v, int sequences, Access access,
                Operands& operands, Cache& cache) {
  const bool has_v = cache.v.present();
  if (!has_v && is_given(tensors.v_scale)) refuse({"v_scale is given without v_cache, which it scales"});
  if (!(has_v ? check_pair("k_scale", tensors.k_scale, "v_scale", tensors.v_scale) : is_given(tensors.k_scale))) {
    // The kernels and their cost are those of static scales, so a call that only plans needs none.
    if (tensors.k.dtype == ONCHIP_FLOAT8_E4M3 && !tensors.unit_scales && operands.purpose() != Purpose::kPrecompile) {
      refuse(
          {"k_cache has dtype float8_e4m3, which holds nothing above 448, and k_scale and v_scale are not given; "
           "give both, or say that both are 1: k_scale=1.0, v_scale=1.0 in Python, unit_scales in C"});
    }
    return;
  }
  if (tensors.unit_scales) refuse({"unit_scales is set and k_scale is given; give one or the other"});
  if (element_bytes(tensors.k.dtype) > 1) {
    refuse({"k_scale is given, but k_cache has dtype ", dtype_name(tensors.k.dtype),
            "; only float8_e4m3 and int8 have scales"});
  }
  if (tensors.k_scale.rank == 4) {
    cache.format.k_blocks = add_block_scales({"k_scale"}, tensors.k_scale, k, access, operands);
    if (has_v) cache.format.v_blocks = add_block_scales({"v_scale"}, tensors.v_scale, v, access, operands);
    return;
  }
  const bool dynamic = tensors.k_scale.rank == 3;
  const auto add = [&](Name name, const onchip_tensor& scale) {
    return operands.add_optional(name, scale, kOnlyFloat32, cache_scale_shape(scale, dynamic, k, sequences),
                                 dynamic ? access : Access::kRead);
  };
  cache.scales = {add({"k_scale"}, tensors.k_scale), add({"v_scale"}, tensors.v_scale), dynamic};
}

void add_rope(const onchip_tensor& rope, Rows k, Access access, Operands& operands, TokenFormat& format) {
  check_cache_rows({"k_rope_cache"}, rope);
  k.dim = format.rope_dim = check_side({"k_rope_cache"}, rope, 3, "number of channels", 1, k.dim - 1);
  format.k_rope = operands.add({"k_rope_cache"}, rope, kAnyFloat, k.shape("the pages and heads of k_cache"), access);
}

void add_key_offset(const onchip_tensor& offset, const Rows& k, Operands& operands, Cache& cache) {
  if (element_bytes(cache.k.dtype) > 1) {
    refuse({"k_offset is given, but k_cache has dtype ", dtype_name(cache.k.dtype),
            "; only float8_e4m3 and int8 take one"});
  }
  if (cache.format.k_blocks.channels > 0 || cache.format.rope_dim > 0) {
    refuse({"k_offset is given with ", cache.format.rope_dim > 0 ? "k_rope_cache" : "block scales",
            "; it needs whole keys with static or dynamic scales"});
  }
  cache.format.k_offset =
      operands.add({"k_offset"}, offset, kOnlyFloat32, {2, {k.heads, k.dim}, {kHead, kDim}, "[kv_heads, dim]"});
}

void check_gpu_row_bytes(Name name, const onchip_tensor& cache) {
  const int step = 16 / element_bytes(cache.dtype);
  if (cache.shape[3] % step != 0) {
    refuse({name, " has head dim ", cache.shape[3], "; on a GPU, that of a ", dtype_name(cache.dtype),
            " cache must be a multiple of ", step},
           ONCHIP_UNSUPPORTED);
  }
}

}  // namespace

Rows check_cache_rows(Name name, const onchip_tensor& cache) {
  check_rank(name, cache, 4, "[pages, page_size, kv_heads, dim]");
  check_side(name, cache, 0, "number of pages", 0);
  check_side(name, cache, 1, "page size", 1);
  return check_rows(name, cache, false);
}

Cache add_cache(const CacheTensors& tensors, const Rows& k, const Rows& v, int sequences, int dtype, Access access,
                Operands& operands) {
  Cache cache;
  Rows stored = k;
  const char* reason = "its heads and head dim must fit the new tokens";
  if (is_given(tensors.k_rope)) {
    add_rope(tensors.k_rope, k, access, operands, cache.format);
    stored.dim -= cache.format.rope_dim;
    reason = "with the channels of k_rope_cache, it must fit the new tokens";
  }
  const Types types{1U << dtype | 1U << ONCHIP_FLOAT8_E4M3 | 1U << ONCHIP_INT8};
  cache.k = operands.add({"k_cache"}, tensors.k, types, stored.shape(reason), access);
  if (cache.k.dtype == kInt8) check_int8_cache(tensors, k, v, operands.purpose());
  if (v.dim > 0) {
    cache.v = operands.add({"v_cache"}, tensors.v, {1U << cache.k.dtype, ", the dtype of k_cache"},
                           v.shape("the shape of k_cache with the head dim of the values"), access);
  }
  add_scales(tensors, stored, v, sequences, access, operands, cache);
  if (is_given(tensors.k_offset)) add_key_offset(tensors.k_offset, k, operands, cache);
  return cache;
}

void check_latent_cache(const Cache& cache, const char* why) {
  if (cache.k.dtype == kInt8) refuse({why, ", but an int8 cache holds rotated keys, which cannot serve as values"});
  if (cache.format.k_offset.present()) refuse({why, ", but keys without their k_offset cannot serve as values"});
}

Pages add_pages(const onchip_tensor& page_table, const onchip_tensor& kv_lens, const Rows& cache, int sequences,
                Operands& operands) {
  Pages pages;
  int width = 1;
  if (is_given(page_table)) {
    check_rank({"page_table"}, page_table, 2, "[sequences, most pages]");
    width = check_side({"page_table"}, page_table, 1, "number of pages a sequence", 0);
    const View table = operands.add({"page_table"}, page_table, kOnlyInt32,
                                    {2, {sequences, width}, {kBatch, kToken}, "one row a sequence"});
    if (!is_empty(page_table)) pages.table = table.data == nullptr ? &kUnreadTable : table.as<const int>();
    pages.table_stride = table.batch_stride;
    pages.entry_stride = table.token_stride;
  } else if (cache.batch < sequences) {
    refuse({"k_cache has ", cache.batch, " pages; without a page_table it needs one for each of the ", sequences,
            " sequences"});
  }
  const View lengths =
      operands.add({"kv_lens"}, kv_lens, kOnlyInt32, {1, {sequences}, {kBatch}, "one length a sequence"});
  pages.lengths = lengths.as<const int>();
  pages.lengths_stride = lengths.batch_stride;
  pages.count = cache.batch;
  pages.capacity = static_cast<int>(min<int64_t>(int64_t{width} * cache.tokens, kMaxTokens));
  pages.size = Divisor(cache.tokens);
  return pages;
}

void check_gpu_cache(const CacheTensors& tensors, const Operands& operands) {
  if (operands.device() == ONCHIP_CPU) return;
  const std::pair<Name, const onchip_tensor&> caches[] = {
      {{"k_cache"}, tensors.k}, {{"v_cache"}, tensors.v}, {{"k_rope_cache"}, tensors.k_rope}};
  for (const auto& [name, cache] : caches) {
    if (is_given(cache)) check_gpu_row_bytes(name, cache);
  }
  for (const auto& [name, cache] : caches) {
    if (is_given(cache)) operands.check_readable(name, cache);
  }
  if (is_given(tensors.k_offset)) operands.check_readable({"k_offset"}, tensors.k_offset);
}

}  // namespace onchip::api
