// Fills the C argument structs from the named tuples of onchip._arguments. Only what the structs cannot express is
// refused here; the library checks the rest.
#pragma once

#include "tensor.hpp"

namespace onchip::python {

// `inputs` is an Inputs and `options` an Options.
onchip_attention_args read_attention(const nb::tuple& inputs, const nb::tuple& options, nb::handle out, nb::handle lse);

// `gradients` is a Gradients. The result points to `forward`.
onchip_backward_args read_backward(const onchip_attention_args& forward, const nb::tuple& gradients, bool accumulate);

// `inputs` is an Inputs. The outputs are left null.
onchip_quantize_args read_quantize(const nb::tuple& inputs);

// The k and v of `inputs` are caches.
onchip_attention_args read_cached_attention(const nb::tuple& inputs, const nb::tuple& options, nb::handle out,
                                            nb::handle lse);

// `pages` is a Pages. The result points to `attention`.
onchip_paged_args read_paged(const onchip_attention_args& attention, const nb::tuple& pages, bool share_prefixes);

// `tokens` is a NewTokens.
onchip_append_args read_append(const nb::tuple& tokens, nb::handle k_cache, nb::handle v_cache, const nb::tuple& pages,
                               nb::handle q_out, bool interleaved);

// A bool mask, of any rank that broadcasts.
onchip_tensor read_mask(nb::handle mask);

}  // namespace onchip::python
