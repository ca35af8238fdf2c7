#include "pytorch.hpp"

namespace onchip::python {
namespace {

// The GIL guards `module`, which is never freed. A static's own lock could deadlock, as an import may release the GIL.
template <Literal kModule>
nb::object attribute_of(Key name) {
  static nb::handle module;
  if (!module) module = nb::module_::import_(kModule.text).release();
  return nb::getattr(module, name.interned);
}

nb::object internal(Key name) { return attribute_of<"onchip._torch.internals">(name); }

template <class... Arguments>
bool holds(nb::handle question, Arguments... arguments) {
  const int answer = PyObject_IsTrue(question(arguments...).ptr());
  if (answer < 0) throw nb::python_error();
  return answer != 0;
}

bool has(nb::handle tensor, Key flag) { return nb::getattr(tensor, flag.interned).is(Py_True); }

bool is_intercepted() {
  return holds(internal("has_dispatch_modes"_key)) || holds(internal("has_func_transforms"_key)) ||
         holds(internal("is_jit_tracing"_key)) || holds(internal("is_forward_mode"_key));
}

nb::object tuple_of(const int64_t* numbers, int32_t count) {
  nb::object tuple = nb::steal(PyTuple_New(count));
  if (!tuple) throw nb::python_error();
  for (int32_t i = 0; i < count; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(numbers[i]).release().ptr());
  return tuple;
}

// None where PyTorch has no quick allocator for the device.
nb::object quick_allocator(int32_t device) {
  if (device == ONCHIP_CPU) return internal("empty_strided_cpu"_key);
  return device == nb::cast<int32_t>(internal("current_gpu"_key)()) ? internal("empty_strided_cuda"_key) : nb::none();
}

}  // namespace

Way route(const nb::tuple& tensors) {
  if (is_intercepted()) return Way::kDispatcher;
  const nb::object plain = pytorch("Tensor"_key);
  const bool records = holds(pytorch("is_grad_enabled"_key));
  Way found = Way::kDirect;
  for (const nb::handle tensor : tensors) {
    if (tensor.is_none()) continue;
    const nb::handle type = tensor.type();
    if (!type.is(plain) && !type.is(attribute_of<"torch.nn">("Parameter"_key))) return Way::kDispatcher;
    if (!records || !has(tensor, "requires_grad"_key)) continue;
    // A tensor that has outlived its transform is still wrapped, and has no memory. The first test is the cheaper.
    if (!read_through_dlpack(tensor) && holds(internal("is_func_wrapper"_key), tensor)) return Way::kDispatcher;
    found = Way::kAutograd;
  }
  return has(tensors[0], "is_meta"_key) ? Way::kDispatcher : found;
}

void* current_stream(int32_t device) {
  if (device == ONCHIP_CPU) return nullptr;
  return reinterpret_cast<void*>(nb::cast<uintptr_t>(internal("raw_stream"_key)(device)));
}

nb::object Allocator::new_tensor(const onchip_tensor& view, nb::handle dtype) {
  if (!quick_) quick_ = quick_allocator(device_);
  const nb::object shape = tuple_of(view.shape, view.rank), strides = tuple_of(view.strides, view.rank);
  if (!quick_.is_none()) return quick_(shape, strides, dtype);
  return like_.attr("new_empty_strided")(shape, strides, nb::arg("dtype") = dtype);
}

nb::object pytorch(Key name) { return attribute_of<"torch">(name); }

}  // namespace onchip::python
