// The tensors of a paged cache, which attention reads and an append writes.
#pragma once

#include "api/operands.hpp"

namespace onchip::api {

struct CacheTensors {
  const onchip_tensor &k, &v, &page_table, &kv_lens, &k_scale, &v_scale;
  bool unit_scales;
};

// The batch of the result is the page.
Rows check_cache_rows(Name name, const onchip_tensor& cache);

// `k` and `v` are the sizes that the caches must have, and `dtype` is the type that they have unless it is E4M3.
Cache add_cache(const CacheTensors& tensors, const Rows& k, const Rows& v, int sequences, int dtype, Access access,
                Operands& operands);

void check_gpu_cache(const CacheTensors& tensors, const Operands& operands);

}  // namespace onchip::api
