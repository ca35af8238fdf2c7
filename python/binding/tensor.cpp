// PyTorch tensors are read without PyTorch's headers, so that one build serves every PyTorch version.
#include "tensor.hpp"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "dlpack.hpp"

namespace onchip::python {
namespace {

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object attribute(nb::handle object, nb::handle name) { return checked(PyObject_GetAttr(object.ptr(), name.ptr())); }

nb::object call_method(nb::handle object, nb::handle name) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), name.ptr()));
}

int32_t dtype_named(std::string_view dtype, const char* name) {
  constexpr std::array<std::pair<std::string_view, onchip_dtype>, 7> kDtypes{{{"float32", ONCHIP_FLOAT32},
                                                                              {"float16", ONCHIP_FLOAT16},
                                                                              {"bfloat16", ONCHIP_BFLOAT16},
                                                                              {"int32", ONCHIP_INT32},
                                                                              {"int64", ONCHIP_INT64},
                                                                              {"float8_e4m3fn", ONCHIP_FLOAT8_E4M3},
                                                                              {"bool", ONCHIP_BOOL}}};
  if (dtype.starts_with("torch.")) dtype.remove_prefix(sizeof "torch");
  for (const auto& [known, code] : kDtypes) {
    if (dtype == known) return code;
  }
  PyErr_Format(PyExc_TypeError,
               "%s has type %s; onchip takes bfloat16, float16 and float32, float8_e4m3fn for caches, bool for "
               "masks, and int32 or int64 for indices",
               name, std::string(dtype).c_str());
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
  tensor.data = address_of(layout);
  tensor.dtype = dtype_named(nb::cast<nb::str>(layout.attr("dtype")).c_str(), name);
  tensor.device = nb::cast<int32_t>(layout.attr("device"));
  read_sides(tensor, nb::getattr(layout, "shape"), nb::getattr(layout, "strides"), name);
  return tensor;
}

onchip_tensor read_attributes(nb::handle source, const char* name) {
  static const nb::handle dtype = interned("dtype");
  static const nb::handle shape = interned("shape");
  static const nb::handle stride = interned("stride");
  onchip_tensor tensor{};
  tensor.dtype = torch_dtype(attribute(source, dtype), name);
  tensor.device = torch_device(source, name);
  tensor.data = address_of(source);
  read_sides(tensor, attribute(source, shape), call_method(source, stride), name);
  return tensor;
}

onchip_tensor read_torch(nb::handle source, const char* name) {
  static const nb::handle is_neg = interned("is_neg");
  const std::optional<onchip_tensor> viewed = read_through_dlpack(source);
  const onchip_tensor tensor = viewed ? *viewed : read_attributes(source, name);
  // Lazily negated views are imaginary parts of complex tensors, which come in these types only.
  if ((tensor.dtype == ONCHIP_FLOAT32 || tensor.dtype == ONCHIP_FLOAT16) && call_method(source, is_neg).is(Py_True)) {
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

onchip_tensor read_opaque(nb::handle bytes, const char* name, onchip_dtype dtype, nb::handle shape) {
  onchip_tensor tensor{};
  tensor.data = address_of(bytes);
  tensor.dtype = dtype;
  tensor.device = PyTuple_Check(bytes.ptr()) ? nb::cast<int32_t>(bytes.attr("device")) : torch_device(bytes, name);
  const nb::tuple sides(shape);
  read_sides(tensor, sides, sides, name);  // the library ignores the strides
  return tensor;
}

void* address_of(nb::handle source) {
  static const nb::handle address = interned("address");
  static const nb::handle data_ptr = interned("data_ptr");
  const nb::object number = PyTuple_Check(source.ptr()) ? attribute(source, address) : call_method(source, data_ptr);
  return reinterpret_cast<void*>(nb::cast<uintptr_t>(number));
}

onchip_tensor with_rank(onchip_tensor tensor, int32_t rank) {
  if (tensor.dtype == 0 || tensor.rank >= rank) return tensor;
  const int32_t added = rank - tensor.rank;
  std::shift_right(tensor.shape, tensor.shape + rank, added);
  std::shift_right(tensor.strides, tensor.strides + rank, added);
  std::fill_n(tensor.shape, added, 1);
  std::fill_n(tensor.strides, added, 0);
  tensor.rank = rank;
  return tensor;
}

}  // namespace onchip::python
