// The layouts must be those of the fake kernels in onchip._torch.kernels, which compiled code relies on.
#include "memory.hpp"

#include <algorithm>
#include <utility>

namespace onchip::python {
namespace {

nb::object dtype_of(nb::handle tensor) { return nb::getattr(tensor, "dtype"_key.interned); }

void make_dense(onchip_tensor& view) {
  uint64_t stride = 1;  // unsigned, so that an absurd shape reaches PyTorch's checks without overflowing here
  for (int32_t side = view.rank - 1; side >= 0; --side) {
    view.strides[side] = static_cast<int64_t>(stride);
    stride *= std::max<uint64_t>(view.shape[side], 1);
  }
}

// These two accept any rank, so that the library reports a wrong one.
onchip_tensor like_output(onchip_tensor q, const onchip_tensor& v) {
  if (q.rank > 0 && v.rank > 0) q.shape[q.rank - 1] = v.shape[v.rank - 1];
  return q;
}

onchip_tensor like_lse(onchip_tensor q) {
  q.dtype = ONCHIP_FLOAT32;
  q.rank = std::max(q.rank - 1, 0);
  if (q.rank >= 2) std::swap(q.shape[q.rank - 2], q.shape[q.rank - 1]);
  return q;
}

template <class Make>
nb::object result(nb::handle given, const Make& make) {
  if (given.is(Py_True)) return make();
  return given.is(Py_False) ? nb::none() : nb::borrow(given);
}

}  // namespace

Memory::Memory(Inputs inputs, nb::handle options, int32_t device)
    : inputs_(inputs),
      heads_first_(OptionReader(options).object("heads_first"_key)),
      allocator_(inputs.get<"q">(), device) {}

nb::tuple Memory::results(AttentionArgs& args, nb::handle out, nb::handle lse) {
  return nb::make_tuple(result(out, [&] { return new_operand(args.out = like_output(args.q, args.v)); }),
                        result(lse, [&] { return new_dense(args.lse = like_lse(args.q), pytorch("float32"_key)); }));
}

nb::tuple Memory::gradients(BackwardArgs& args, Gradients gradients) {
  const auto of_operand = [&](nb::handle given, onchip_tensor& view, const onchip_tensor& operand) {
    return result(given, [&] { return new_operand(view = operand); });
  };
  const auto of_term = [&](nb::handle given, onchip_tensor& view, nb::handle term) {
    return result(given, [&] { return new_dense(view = read_tensor(term, "a tensor"), dtype_of(term)); });
  };
  const onchip_attention_args& forward = *args.forward;
  nb::tuple made = nb::make_tuple(of_operand(gradients.get<"d_q">(), args.d_q, forward.q),
                                  of_operand(gradients.get<"d_k">(), args.d_k, forward.k),
                                  of_operand(gradients.get<"d_v">(), args.d_v, forward.v),
                                  of_term(gradients.get<"d_sinks">(), args.d_sinks, inputs_.get<"sinks">()),
                                  of_term(gradients.get<"d_bias">(), args.d_bias, inputs_.get<"bias">()));
  args.d_bias = with_rank(args.d_bias, forward.bias.rank);
  return made;
}

// What Python raises stays set until the binding throws it.
void* Memory::workspace(void* memory, size_t bytes) {
  auto& self = *static_cast<Memory*>(memory);
  const nb::gil_scoped_acquire locked;
  try {
    onchip_tensor view{};
    view.rank = 1;
    view.shape[0] = static_cast<int64_t>(bytes);
    // The GPU's allocator aligns to 512 bytes, and reuses freed memory only in stream order.
    self.workspace_ = self.new_dense(view, pytorch("uint8"_key));
    return view.data;
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
}

nb::object Memory::new_strided(onchip_tensor& view, nb::handle dtype) {
  nb::object tensor = allocator_.new_tensor(view, dtype);
  view.data = address_of(tensor);
  return tensor;
}

nb::object Memory::new_dense(onchip_tensor& view, nb::handle dtype) {
  make_dense(view);
  return new_strided(view, dtype);
}

// `view` has the length before the heads, whatever order the tensor is to have.
nb::object Memory::new_operand(onchip_tensor& view) {
  const bool widens = view.dtype == ONCHIP_FLOAT8_E4M3;
  if (widens) view.dtype = ONCHIP_BFLOAT16;
  const nb::object dtype = widens ? pytorch("bfloat16"_key) : dtype_of(inputs_.get<"q">());
  if (!heads_first_) return new_dense(view, dtype);
  make_dense(view);  // these are the transposed strides
  swap_length_and_heads(view);
  const bool is_transposed = heads_first_.equal("transposed"_key.interned);
  nb::object tensor = is_transposed ? new_strided(view, dtype) : new_dense(view, dtype);
  swap_length_and_heads(view);
  return tensor;
}

}  // namespace onchip::python
