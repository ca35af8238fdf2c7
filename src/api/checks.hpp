// Turns the caller's structs into problems that the backends can trust, or throws a Failure that says what is wrong.
#pragma once

#include "api/operands.hpp"
#include "core/problem.hpp"

namespace onchip::api {

Attention check(const onchip_attention_args* given, Purpose purpose);
Backward check(const onchip_backward_args* given, Purpose purpose);
Quantize check(const onchip_quantize_args* given, Purpose purpose);
Paged check(const onchip_paged_args* given, Purpose purpose);
Append check(const onchip_append_args* given);
PrepareMask check(const onchip_tensor* mask, void* prepared, Purpose purpose);
Classify check(const onchip_classify_args* given);

inline const Attention& forward_of(const Attention& problem) { return problem; }
inline const Attention& forward_of(const Backward& problem) { return problem.forward; }
inline const Attention& forward_of(const Paged& problem) { return problem.attention; }

// Fills `problem`, so that its list of parts can be reused from call to call.
void check(const onchip_merge_args* given, Merge& problem);

// Everything of an attention call but its tensors; needs the problem's sizes.
void check_options(const onchip_attention_args& args, Attention& problem);

// The type in which an onchip_precision multiplies Q and K, or 0 for that of the inputs.
int check_precision(int64_t precision);
inline const char* precision_name(int qk_type) { return qk_type == kInt8 ? "INT8" : "FP8"; }

// For the kinds of attention that have neither.
void check_no_dropout_or_bias(const onchip_attention_args& args, const char* kind);

// Checks the values in offsets, lengths, page tables, indices, slots, positions and static scales. The CPU always does.
// A GPU does so only under ONCHIP_CHECK=1, and not while the stream is being captured.
void check_contents(const Attention& problem, void* stream);
inline void check_contents(const Backward& problem, void* stream) { check_contents(problem.forward, stream); }
void check_contents(const Paged& problem, void* stream);
void check_contents(const Append& problem, void* stream);

// The sizes of opaque data. They refuse sizes that no memory could hold.
std::array<int64_t, 3> quantized_bytes(const Attention& problem);
int64_t prepared_bytes(const MaskLayout& layout);

}  // namespace onchip::api
