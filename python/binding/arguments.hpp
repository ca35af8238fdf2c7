// Fills the C argument structs from the types of onchip._arguments, after which each parameter is named.
#pragma once

#include <memory>

#include "function.hpp"

namespace onchip::python {

// An attention call, with the functions that it points to.
struct CallArgs : AttentionArgs {
  std::unique_ptr<OwnedFunction> score_function, mask_function;
};

CallArgs read_attention(Inputs inputs, const nb::dict& options, nb::handle out, nb::handle lse);

// The result points to `forward`, which was read with the same `options`.
BackwardArgs read_backward(const AttentionArgs& forward, const nb::dict& options, Gradients gradients);

// The outputs are left null.
QuantizeArgs read_quantize(Inputs inputs, const nb::dict& options);

// The k and v of `inputs` are caches. Fills `attention` too, to which the result points.
PagedArgs read_paged(Inputs inputs, const nb::dict& options, Pages pages, nb::handle out, nb::handle lse,
                     CallArgs& attention);

AppendArgs read_append(NewTokens new_tokens, nb::handle k_cache, nb::handle v_cache, Pages pages,
                       const nb::dict& options, nb::handle q_out);

// A bool mask, of any rank that broadcasts.
onchip_tensor read_mask(nb::handle mask);

}  // namespace onchip::python
