// PyTorch tensors are read without PyTorch's headers, so that one build serves every PyTorch version.
#include "tensor.hpp"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace onchip::python {
namespace {

struct Dtype {
  onchip_dtype code;
  std::string_view name;
  nb::dlpack::dtype in_dlpack;  // DLDataTypeCode, bits and lanes
};
constexpr Dtype kDtypes[]{{ONCHIP_BFLOAT16, "bfloat16", {4, 16, 1}},
                          {ONCHIP_FLOAT16, "float16", {2, 16, 1}},
                          {ONCHIP_FLOAT32, "float32", {2, 32, 1}},
                          {ONCHIP_INT32, "int32", {0, 32, 1}},
                          {ONCHIP_INT64, "int64", {0, 64, 1}},
                          {ONCHIP_BOOL, "bool", {6, 8, 1}},
                          {ONCHIP_FLOAT8_E4M3, "float8_e4m3fn", {10, 8, 1}},
                          {ONCHIP_FLOAT8_E8M0, "float8_e8m0fnu", {14, 8, 1}},
                          {ONCHIP_INT8, "int8", {0, 8, 1}}};

int32_t dtype_named(std::string_view dtype, const char* name) {
  if (dtype.starts_with("torch.")) dtype.remove_prefix(sizeof "torch");
  const Dtype* found = std::ranges::find(kDtypes, dtype, &Dtype::name);
  if (found != std::end(kDtypes)) return found->code;
  fail(PyExc_TypeError,
       "%s has type %s; onchip takes bfloat16, float16 and float32, float8_e4m3fn with scales, int8 for caches, "
       "float8_e8m0fnu for their block scales, bool for masks, and int32 or int64 for indices",
       name, std::string(dtype).c_str());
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
  if (nb::getattr(tensor, is_cuda).is(Py_True)) return nb::cast<int32_t>(tensor.attr(get_device)());
  if (nb::getattr(tensor, is_cpu).is(Py_True)) return ONCHIP_CPU;
  fail(PyExc_NotImplementedError, "%s is on device %S; onchip runs on the CPU and on CUDA GPUs", name,
       nb::getattr(tensor, "device").ptr());
}

void read_sides(onchip_tensor& tensor, nb::handle shape, nb::handle strides, const char* name) {
  const Py_ssize_t rank = PyTuple_Size(shape.ptr());
  if (rank < 0) throw nb::python_error();
  if (rank > ONCHIP_MAX_RANK) {
    fail(PyExc_ValueError, "%s has %zd dimensions; onchip takes at most %d", name, rank, ONCHIP_MAX_RANK);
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
  tensor.dtype = torch_dtype(nb::getattr(source, dtype), name);
  tensor.device = torch_device(source, name);
  tensor.data = address_of(source);
  read_sides(tensor, nb::getattr(source, shape), source.attr(stride)(), name);
  return tensor;
}

// DLPackExchangeAPI of DLPack 1, up to the one entry that is used here.
struct ExchangeTable {
  uint32_t major_version;
  uint32_t minor_version;
  const void* earlier_table;
  const void* owning_conversions[3];
  int (*view)(void* object, nb::dlpack::dltensor* result);
};

const ExchangeTable* exchange_table(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return table->major_version == 1 && table->view != nullptr ? table : nullptr;
}

// Nearly every call sees one type. The GIL guards the cache, and the reference keeps the type's address its own.
const ExchangeTable* cached_exchange_table(nb::handle type) {
  static nb::handle cached_type;
  static const ExchangeTable* cached_table = nullptr;
  if (!type.is(cached_type)) {
    cached_table = exchange_table(type);
    std::exchange(cached_type, type.inc_ref()).dec_ref();
  }
  return cached_table;
}

onchip_tensor read_torch(nb::handle source, const char* name) {
  static const nb::handle is_neg = interned("is_neg");
  const std::optional<onchip_tensor> viewed = read_through_dlpack(source);
  const onchip_tensor tensor = viewed ? *viewed : read_attributes(source, name);
  // Lazily negated views are imaginary parts of complex tensors, which come in these types only.
  if ((tensor.dtype == ONCHIP_FLOAT32 || tensor.dtype == ONCHIP_FLOAT16) && source.attr(is_neg)().is(Py_True)) {
    fail(PyExc_ValueError, "%s is a lazily negated view; pass %s.resolve_neg()", name, name);
  }
  return tensor;
}

}  // namespace

onchip_tensor read_tensor(nb::handle source, const char* name) {
  if (source.is_none()) return {};
  return PyTuple_Check(source.ptr()) ? read_layout(source, name) : read_torch(source, name);
}

std::optional<onchip_tensor> read_through_dlpack(nb::handle source) {
  const ExchangeTable* table = cached_exchange_table(source.type());
  if (table == nullptr) return std::nullopt;
  nb::dlpack::dltensor view;
  if (table->view(source.ptr(), &view) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const bool on_gpu = view.device.device_type == nb::device::cuda::value;
  if (!on_gpu && view.device.device_type != nb::device::cpu::value) return std::nullopt;
  const Dtype* dtype = std::ranges::find_if(kDtypes, [&](const Dtype& known) { return known.in_dlpack == view.dtype; });
  if (dtype == std::end(kDtypes) || view.ndim > ONCHIP_MAX_RANK || view.strides == nullptr) return std::nullopt;
  onchip_tensor tensor{};
  tensor.dtype = dtype->code;
  tensor.data = static_cast<char*>(view.data) + view.byte_offset;
  tensor.device = on_gpu ? view.device.device_id : ONCHIP_CPU;
  tensor.rank = view.ndim;
  std::copy_n(view.shape, view.ndim, tensor.shape);
  std::copy_n(view.strides, view.ndim, tensor.strides);
  return tensor;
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
  const nb::object number = PyTuple_Check(source.ptr()) ? nb::getattr(source, address) : source.attr(data_ptr)();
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

void swap_length_and_heads(onchip_tensor& tensor) {
  std::swap(tensor.shape[1], tensor.shape[2]);
  std::swap(tensor.strides[1], tensor.strides[2]);
}

}  // namespace onchip::python
