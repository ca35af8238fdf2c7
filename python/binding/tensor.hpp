#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "onchip/onchip.hpp"

namespace onchip::python {

namespace nb = nanobind;

// For a static variable. It is never freed, because static destructors run after the interpreter has gone.
inline nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

// Raises a Python exception, with PyErr_Format's format.
template <class... Values>
[[noreturn]] void fail(PyObject* kind, const char* format, Values... values) {
  PyErr_Format(kind, format, values...);
  throw nb::python_error();
}

// Views a PyTorch tensor or an onchip._layout.Layout; None gives an absent tensor. `name` is for error messages.
onchip_tensor read_tensor(nb::handle source, const char* name);

// In the place of a result, Python may pass a bool: whether it asks for a new tensor. Until there is one, it is absent.
inline onchip_tensor read_result(nb::handle result, const char* name) {
  return PyBool_Check(result.ptr()) ? onchip_tensor{} : read_tensor(result, name);
}

// Views a tensor through DLPack's C exchange table, which recent PyTorch offers and which is several times faster than
// its Python attributes. Gives nothing, and raises nothing, where the table is missing or the tensor is unusual.
std::optional<onchip_tensor> read_through_dlpack(nb::handle source);

// Views an array of bytes that the library has filled, or is to fill, as a tensor of `dtype` and `shape`.
onchip_tensor read_opaque(nb::handle bytes, const char* name, onchip_dtype dtype, nb::handle shape);

// Where a PyTorch tensor or a Layout begins.
void* address_of(nb::handle source);

// Puts dimensions of length 1 in front of a tensor that is present, as broadcasting does, until it has `rank`.
onchip_tensor with_rank(onchip_tensor tensor, int32_t rank);

// Between [batch, heads, length, dim] and the library's [batch, length, heads, dim].
void swap_length_and_heads(onchip_tensor& tensor);

}  // namespace onchip::python
