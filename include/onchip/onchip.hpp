// A thin C++17 layer over onchip.h: structs that initialise themselves, and exceptions in place of status codes.
#ifndef ONCHIP_ONCHIP_HPP
#define ONCHIP_ONCHIP_HPP

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "onchip/onchip.h"

namespace onchip {

class Error : public std::runtime_error {
 public:
  Error(onchip_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] onchip_status status() const noexcept { return status_; }

 private:
  onchip_status status_;
};

inline void throw_on_error(onchip_status status) {
  if (status != ONCHIP_OK) throw Error(status, onchip_last_error());
}

// A dense view, last side fastest. Change its strides for any other layout.
inline onchip_tensor tensor(const void* data, onchip_dtype dtype, std::initializer_list<int64_t> shape,
                            int device = ONCHIP_CPU) {
  if (shape.size() > ONCHIP_MAX_RANK) {
    throw Error(ONCHIP_INVALID_ARGUMENT, "shape has " + std::to_string(shape.size()) + " sides; it may have up to " +
                                             std::to_string(ONCHIP_MAX_RANK));
  }
  onchip_tensor view{const_cast<void*>(data), dtype, device, static_cast<int32_t>(shape.size()), {}, {}};
  std::copy(shape.begin(), shape.end(), view.shape);
  uint64_t stride = 1;  // unsigned, so that an absurd shape reaches the library's checks without overflowing here
  for (int side = view.rank - 1; side >= 0; --side) {
    view.strides[side] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(view.shape[side]);
  }
  return view;
}

struct AttentionArgs : onchip_attention_args {
  AttentionArgs() noexcept { onchip_attention_args_init(this); }
};

struct BackwardArgs : onchip_backward_args {
  // Keeps a pointer to `forward_args`.
  explicit BackwardArgs(const onchip_attention_args& forward_args) noexcept {
    onchip_backward_args_init(this);
    forward = &forward_args;
  }
  explicit BackwardArgs(const onchip_attention_args&&) = delete;
};

struct FunctionArgs : onchip_function {
  FunctionArgs() noexcept { onchip_function_init(this); }
};

struct ClassifyArgs : onchip_classify_args {
  ClassifyArgs() noexcept { onchip_classify_args_init(this); }
};

struct QuantizeArgs : onchip_quantize_args {
  QuantizeArgs() noexcept { onchip_quantize_args_init(this); }
};

struct PagedArgs : onchip_paged_args {
  // Keeps a pointer to `attention_args`.
  explicit PagedArgs(const onchip_attention_args& attention_args) noexcept {
    onchip_paged_args_init(this);
    attention = &attention_args;
  }
  explicit PagedArgs(const onchip_attention_args&&) = delete;
};

struct AppendArgs : onchip_append_args {
  AppendArgs() noexcept { onchip_append_args_init(this); }
};

struct MergeArgs : onchip_merge_args {
  MergeArgs() noexcept { onchip_merge_args_init(this); }
};

struct ExplainArgs : onchip_explain_args {
  ExplainArgs() noexcept { onchip_explain_args_init(this); }
};

struct ProbeArgs : onchip_probe_args {
  ProbeArgs() noexcept { onchip_probe_args_init(this); }
};

// Device memory for one call. The CPU needs none.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

inline size_t workspace_size(const onchip_attention_args& args) {
  size_t bytes = 0;
  throw_on_error(onchip_attention_workspace(&args, &bytes));
  return bytes;
}

inline size_t workspace_size(const onchip_backward_args& args) {
  size_t bytes = 0;
  throw_on_error(onchip_backward_workspace(&args, &bytes));
  return bytes;
}

inline size_t workspace_size(const onchip_paged_args& args) {
  size_t bytes = 0;
  throw_on_error(onchip_paged_attention_workspace(&args, &bytes));
  return bytes;
}

inline void attention(const onchip_attention_args& args, Workspace workspace = {}, void* stream = nullptr) {
  throw_on_error(onchip_attention(&args, workspace.data, workspace.bytes, stream));
}

inline void backward(const onchip_backward_args& args, Workspace workspace = {}, void* stream = nullptr) {
  throw_on_error(onchip_backward(&args, workspace.data, workspace.bytes, stream));
}

inline void merge(const onchip_merge_args& args, void* stream = nullptr) {
  throw_on_error(onchip_merge(&args, stream));
}

inline void probe(const onchip_probe_args& args, void* stream = nullptr) {
  throw_on_error(onchip_probe(&args, stream));
}

inline void paged_attention(const onchip_paged_args& args, Workspace workspace = {}, void* stream = nullptr) {
  throw_on_error(onchip_paged_attention(&args, workspace.data, workspace.bytes, stream));
}

inline void append_kv(const onchip_append_args& args, void* stream = nullptr) {
  throw_on_error(onchip_append_kv(&args, stream));
}

// The bytes of q_out, k_out and v_out.
inline std::array<size_t, 3> quantized_sizes(const onchip_quantize_args& args) {
  std::array<size_t, 3> bytes{};
  throw_on_error(onchip_quantize_bytes(&args, bytes.data()));
  return bytes;
}

// Returns the q, k and v to pass to attention.
inline std::array<onchip_tensor, 3> quantize(const onchip_quantize_args& args, void* stream = nullptr) {
  throw_on_error(onchip_quantize(&args, stream));
  std::array<onchip_tensor, 3> operands{args.q, args.k, args.v};
  operands[0].data = args.q_out;
  operands[1].data = args.k_out;
  operands[2].data = args.v_out;
  const bool is_int8 = args.precision == ONCHIP_PRECISION_INT8;
  for (onchip_tensor& operand : operands) operand.dtype = is_int8 ? ONCHIP_QUANTIZED_INT8 : ONCHIP_QUANTIZED;
  return operands;
}

inline size_t prepared_mask_size(const onchip_tensor& mask) {
  size_t bytes = 0;
  throw_on_error(onchip_prepared_mask_bytes(&mask, &bytes));
  return bytes;
}

// Returns the mask to pass to attention.
inline onchip_tensor prepare_mask(onchip_tensor mask, void* prepared, void* stream = nullptr) {
  throw_on_error(onchip_prepare_mask(&mask, prepared, stream));
  mask.data = prepared;
  mask.dtype = ONCHIP_PREPARED_MASK;
  return mask;
}

inline void classify_tiles(const onchip_classify_args& args, void* stream = nullptr) {
  throw_on_error(onchip_classify_tiles(&args, stream));
}

inline void precompile(const onchip_attention_args& args) { throw_on_error(onchip_attention_precompile(&args)); }
inline void precompile(const onchip_backward_args& args) { throw_on_error(onchip_backward_precompile(&args)); }
inline void precompile(const onchip_paged_args& args) { throw_on_error(onchip_paged_attention_precompile(&args)); }

inline onchip_explanation explain(const onchip_explain_args& args) {
  onchip_explanation result;
  onchip_explanation_init(&result);
  throw_on_error(onchip_explain(&args, &result));
  return result;
}

// What the result points to is valid until this thread calls this again.
inline onchip_info info() {
  onchip_info result;
  onchip_info_init(&result);
  throw_on_error(onchip_get_info(&result));
  return result;
}

inline onchip_gpu_memory gpu_memory(int32_t device) {
  onchip_gpu_memory result;
  onchip_gpu_memory_init(&result);
  throw_on_error(onchip_get_gpu_memory(device, &result));
  return result;
}

}  // namespace onchip

#endif  // ONCHIP_ONCHIP_HPP
