// Turns the caller's structs into problems that the backends can trust, or throws a Failure that says what is wrong.
#pragma once

#include "api/operands.hpp"
#include "core/problem.hpp"

namespace onchip::api {

Attention check(const onchip_attention_args* args, Purpose purpose);
Backward check(const onchip_backward_args* args, Purpose purpose);

// Fills `problem`, so that its list of parts can be reused from call to call.
void check(const onchip_merge_args* args, Merge& problem);

// Everything of an attention call but its tensors; needs the problem's sizes.
void check_options(const onchip_attention_args& args, Attention& problem);

// The contents of cu_seqlens: on the CPU always, on a GPU under ONCHIP_CHECK=1 unless the stream is being captured.
void check_sequences(const Attention& problem, void* stream);

void check_workspace(const void* workspace, size_t bytes, size_t needed);

}  // namespace onchip::api
