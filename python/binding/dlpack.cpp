#include "dlpack.hpp"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <utility>

namespace onchip::python {
namespace {

namespace nb = nanobind;

constexpr uint8_t kFloat8E4M3Code = 10;  // kDLFloat8_e4m3fn, which older nanobind does not name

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

int32_t dtype_of(nb::dlpack::dtype dtype) {
  if (dtype == nb::dlpack::dtype{static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1}) return ONCHIP_BFLOAT16;
  if (dtype == nb::dlpack::dtype{static_cast<uint8_t>(nb::dlpack::dtype_code::Float), 16, 1}) return ONCHIP_FLOAT16;
  if (dtype == nb::dtype<float>()) return ONCHIP_FLOAT32;
  if (dtype == nb::dtype<int32_t>()) return ONCHIP_INT32;
  if (dtype == nb::dtype<bool>()) return ONCHIP_BOOL;
  if (dtype == nb::dlpack::dtype{kFloat8E4M3Code, 8, 1}) return ONCHIP_FLOAT8_E4M3;
  return 0;
}

}  // namespace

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
  onchip_tensor tensor{};
  tensor.dtype = dtype_of(view.dtype);
  if (tensor.dtype == 0 || view.ndim > ONCHIP_MAX_RANK || view.strides == nullptr) return std::nullopt;
  tensor.data = static_cast<char*>(view.data) + view.byte_offset;
  tensor.device = on_gpu ? view.device.device_id : ONCHIP_CPU;
  tensor.rank = view.ndim;
  std::copy_n(view.shape, view.ndim, tensor.shape);
  std::copy_n(view.strides, view.ndim, tensor.strides);
  return tensor;
}

}  // namespace onchip::python
