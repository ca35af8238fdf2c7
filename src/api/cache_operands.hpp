// The tensors of a paged cache, which attention reads and an append writes.
#pragma once

#include "api/operands.hpp"

namespace onchip::api {

struct CacheTensors {
  const onchip_tensor &k, &v, &k_scale, &v_scale, &k_rope, &k_offset;
  bool unit_scales;
};

// The batch of the result is the page.
Rows check_cache_rows(Name name, const onchip_tensor& cache);

// All but the pages. `k` and `v` are the sizes of what the caches must hold, and `dtype` is the type that they have
// unless it is E4M3 or INT8. A `v` of dim 0 means that there is none.
Cache add_cache(const CacheTensors& tensors, const Rows& k, const Rows& v, int sequences, int dtype, Access access,
                Operands& operands);

// For a call that takes V from K's first channels, which these must then hold as they are.
void check_latent_cache(const Cache& cache, const char* why);

Pages add_pages(const onchip_tensor& page_table, const onchip_tensor& kv_lens, const Rows& cache, int sequences,
                Operands& operands);

void check_gpu_cache(const CacheTensors& tensors, const Operands& operands);

}  // namespace onchip::api
