// PyTorch tensors are read without PyTorch's headers, so that one build serves every PyTorch version.
#include "tensor.hpp"

#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "dlpack.hpp"

namespace onchip::python {
namespace {

// Interned once, and never freed because static destructors run after the interpreter has gone.
nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object attribute(nb::handle object, nb::handle name) { return checked(PyObject_GetAttr(object.ptr(), name.ptr())); }

nb::object call_method(nb::handle object, nb::handle name) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), name.ptr()));
}

int32_t dtype_named(std::string_view dtype, const char* name) {
  constexpr std::array<std::pair<std::string_view, onchip_dtype>, 5> kDtypes{{{"float32", ONCHIP_FLOAT32},
                                                                              {"float16", ONCHIP_FLOAT16},
                                                                              {"bfloat16", ONCHIP_BFLOAT16},
                                                                              {"int32", ONCHIP_INT32},
                                                                              {"int64", ONCHIP_INT64}}};
  if (dtype.starts_with("torch.")) dtype.remove_prefix(sizeof "torch");
  for (const auto& [known, code] : kDtypes) {
    if (dtype == known) return code;
  }
  PyErr_Format(PyExc_TypeError,
               "%s has type %s; onchip takes bfloat16, float16 and float32, and int32 or int64 for indices", name,
               std::string(dtype).c_str());
  throw nb::python_error();
}

// PyTorch's dtypes are singletons, so each is looked up by name only once. The GIL guards the list.
int32_t torch_dtype(nb::handle dtype, const char* name) {
  static std::vector<std::pair<PyObject*, int32_t>> seen;
  for (const auto& [object, code] : seen) {
    if (object == dtype.ptr()) return code;
  }
  const int32_t code = dtype_named(nb::str(dtype).c_str(), name);
  seen.emplace_back(dtype.inc_ref().ptr(), code);
  return code;
}

int32_t torch_device(nb::handle tensor, const char* name) {
  static const nb::handle is_cuda = interned("is_cuda");
  static const nb::handle is_cpu = interned("is_cpu");
  static const nb::handle get_device = interned("get_device");
  if (attribute(tensor, is_cuda).is(Py_True)) return nb::cast<int32_t>(call_method(tensor, get_device));
  if (attribute(tensor, is_cpu).is(Py_True)) return ONCHIP_CPU;
  PyErr_Format(PyExc_NotImplementedError, "%s is on device %S; onchip runs on the CPU and on CUDA GPUs", name,
               nb::getattr(tensor, "device").ptr());
  throw nb::python_error();
}

void read_sides(onchip_tensor& tensor, nb::handle shape, nb::handle strides, const char* name) {
  const Py_ssize_t rank = PyTuple_Size(shape.ptr());
  if (rank < 0) throw nb::python_error();
  if (rank > ONCHIP_MAX_RANK) {
    PyErr_Format(PyExc_ValueError, "%s has %zd dimensions; onchip takes at most %d", name, rank, ONCHIP_MAX_RANK);
    throw nb::python_error();
  }
  tensor.rank = static_cast<int32_t>(rank);
  for (Py_ssize_t side = 0; side < rank; ++side) {
    tensor.shape[side] = PyLong_AsLongLong(PyTuple_GetItem(shape.ptr(), side));
    tensor.strides[side] = PyLong_AsLongLong(PyTuple_GetItem(strides.ptr(), side));
  }
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
}

onchip_tensor read_layout(nb::handle layout, const char* name) {
  onchip_tensor tensor{};
  tensor.data = reinterpret_cast<void*>(nb::cast<uintptr_t>(layout.attr("address")));
  tensor.dtype = dtype_named(nb::cast<nb::str>(layout.attr("dtype")).c_str(), name);
  tensor.device = nb::cast<int32_t>(layout.attr("device"));
  read_sides(tensor, nb::getattr(layout, "shape"), nb::getattr(layout, "strides"), name);
  return tensor;
}

onchip_tensor read_attributes(nb::handle source, const char* name) {
  static const nb::handle data_ptr = interned("data_ptr");
  static const nb::handle dtype = interned("dtype");
  static const nb::handle shape = interned("shape");
  static const nb::handle stride = interned("stride");
  onchip_tensor tensor{};
  tensor.dtype = torch_dtype(attribute(source, dtype), name);
  tensor.device = torch_device(source, name);
  tensor.data = PyLong_AsVoidPtr(call_method(source, data_ptr).ptr());
  read_sides(tensor, attribute(source, shape), call_method(source, stride), name);
  return tensor;
}

onchip_tensor read_torch(nb::handle source, const char* name) {
  static const nb::handle is_neg = interned("is_neg");
  const std::optional<onchip_tensor> viewed = read_through_dlpack(source);
  const onchip_tensor tensor = viewed ? *viewed : read_attributes(source, name);
  // Lazily negated views are imaginary parts of complex tensors, which have no bfloat16 form.
  if (tensor.dtype != ONCHIP_BFLOAT16 && call_method(source, is_neg).is(Py_True)) {
    PyErr_Format(PyExc_ValueError, "%s is a lazily negated view; pass %s.resolve_neg()", name, name);
    throw nb::python_error();
  }
  return tensor;
}

}  // namespace

onchip_tensor read_tensor(nb::handle source, const char* name) {
  if (source.is_none()) return {};
  return PyTuple_Check(source.ptr()) ? read_layout(source, name) : read_torch(source, name);
}

}  // namespace onchip::python
