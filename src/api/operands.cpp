#include "api/operands.hpp"

namespace onchip::api {
namespace {

constexpr int64_t kTmaAlignment = 16;
constexpr int64_t kTmaStrideLimit = int64_t{1} << 40;
// More than any address space, and small enough that sums of offsets cannot overflow.
constexpr int64_t kMaxSideElements = int64_t{1} << 54;

bool is_dtype(int dtype) { return dtype >= ONCHIP_FLOAT32 && dtype <= ONCHIP_QUANTIZED_INT8; }

std::string device_name(int device) { return device == ONCHIP_CPU ? "the CPU" : joined({"GPU ", device}); }

size_t block_alignment(int device) { return device == ONCHIP_CPU ? 16 : kGpuBlockAlignment; }

bool is_aligned_block(const void* data, int device) {
  return reinterpret_cast<uintptr_t>(data) % block_alignment(device) == 0;
}

void check_type(Name name, const onchip_tensor& tensor, Types types) {
  if (is_dtype(tensor.dtype) && (types.bits >> tensor.dtype & 1U) != 0) return;
  std::string accepted;
  for (int dtype = ONCHIP_FLOAT32; is_dtype(dtype); ++dtype) {
    if ((types.bits >> dtype & 1U) != 0) accepted.append(accepted.empty() ? "" : " or ").append(dtype_name(dtype));
  }
  refuse({name, " has dtype ", dtype_name(tensor.dtype), "; it must be ", accepted, types.reason});
}

Extent check_extent(Name name, const onchip_tensor& tensor) {
  const int bytes = element_bytes(tensor.dtype);
  const auto address = reinterpret_cast<uintptr_t>(tensor.data);
  if ((address & (bytes - 1)) != 0) {
    refuse({name, " has address ", tensor.data, "; it must be a multiple of ", bytes, ", the size of an element"});
  }
  Extent extent{address, address + bytes - 1};
  for (int side = 0; side < tensor.rank; ++side) {
    int64_t offset = 0;
    if (__builtin_mul_overflow(tensor.strides[side], tensor.shape[side] - 1, &offset) || offset > kMaxSideElements ||
        offset < -kMaxSideElements) {
      refuse({name, " has shape ", sizes_of(tensor), " and strides ", strides_of(tensor),
              "; no side may span more than 2^54 elements"});
    }
    (offset < 0 ? extent.first : extent.last) += offset * bytes;
  }
  return extent;
}

}  // namespace

std::string dtype_name(int dtype) {
  constexpr const char* kNames[] = {"float32", "float16",   "bfloat16",      "int32",       "int64", "float8_e4m3",
                                    "bool",    "quantized", "prepared_mask", "float8_e8m0", "int8",  "quantized_int8"};
  return is_dtype(dtype) ? kNames[dtype - ONCHIP_FLOAT32] : std::to_string(dtype);
}

Operands::Operands(Purpose purpose, Name first, int device)
    : purpose_(purpose), first_(first), device_(purpose == Purpose::kPrecompile ? 0 : device) {
  if (device_ < ONCHIP_CPU) refuse({first, " has device ", device, "; it must be ONCHIP_CPU (-1) or a CUDA ordinal"});
}

View Operands::add(Name name, const onchip_tensor& tensor, Types types, const Shape& shape, Access access) {
  check_shape(name, tensor, shape);
  check_type(name, tensor, types);
  if (purpose_ != Purpose::kPrecompile) {
    if (tensor.device != device_) {
      refuse({name, " is on ", device_name(tensor.device), "; it must be on ", device_name(device_), ", the device of ",
              first_});
    }
    if (!is_empty(tensor) && !is_opaque(tensor.dtype)) add_memory(name, tensor, access);
  }
  View view{.data = tensor.data, .dtype = tensor.dtype};
  for (int side = 0; side < shape.rank; ++side) {
    if (tensor.shape[side] > 1) view.*shape.sides[side] = is_opaque(tensor.dtype) ? 1 : tensor.strides[side];
  }
  return view;
}

void Operands::add_block(Name name, void* data, int64_t bytes, Access access) {
  if (purpose_ == Purpose::kPrecompile || bytes == 0) return;
  if ((data == nullptr && purpose_ == Purpose::kRun) || !is_aligned_block(data, device_)) {
    refuse(
        {name, " has address ", data, "; it must point to ", bytes, " bytes, aligned to ", block_alignment(device_)});
  }
  add_memory(name, blocks_.at(block_count_++) = {data, ONCHIP_BOOL, device_, 1, {bytes}, {1}}, access);
}

void Operands::add_memory(Name name, const onchip_tensor& tensor, Access access) {
  if (tensor.data == nullptr && purpose_ == Purpose::kRun) {
    refuse({name, " has shape ", sizes_of(tensor), " and null data; only an empty tensor may have none"});
  }
  const Extent extent = check_extent(name, tensor);
  if (access != Access::kRead && overlaps_itself(tensor)) {
    refuse({name, " has shape ", sizes_of(tensor), " and strides ", strides_of(tensor),
            ", so it overlaps itself; each element of an output must have its own memory"});
  }
  if (tensor.data != nullptr) operands_[count_++] = {name.text, name.index, access, &tensor, extent};
}

void Operands::check_overlaps() const {
  const std::span operands(operands_.data(), count_);
  for (const Operand& output : operands) {
    if (output.access == Access::kRead) continue;
    for (const Operand& other : operands) {
      const bool is_input = other.access == Access::kRead;
      if ((!is_input && &other >= &output) || !output.extent.meets(other.extent)) continue;
      const bool may_be_same = is_input && output.access == Access::kWriteInPlace;
      if (may_be_same && same_elements(*output.tensor, *other.tensor)) continue;
      if (overlap(*output.tensor, output.extent, *other.tensor, other.extent)) {
        refuse({Name{output.name, output.index}, " at ", output.tensor->data, " overlaps ",
                Name{other.name, other.index}, " at ", other.tensor->data, "; an output must have its own memory",
                may_be_same ? ", or be exactly one of the inputs" : ""});
      }
    }
  }
}

void Operands::check_readable(Name name, const onchip_tensor& tensor) const {
  if (purpose_ == Purpose::kPrecompile || is_readable(tensor)) return;
  refuse({name, " has address ", tensor.data, ", shape ", sizes_of(tensor), " and strides ", strides_of(tensor),
          "; a GPU needs a last stride of 1, and an address and other strides that are multiples of ", kTmaAlignment,
          " bytes and not negative"},
         ONCHIP_UNREADABLE_LAYOUT);
}

void Operands::check_gpu_type(Name name, const onchip_tensor& tensor) const {
  if (device_ != ONCHIP_CPU && tensor.dtype == ONCHIP_FLOAT32) {
    refuse({name, " has dtype float32; on a GPU it must be float16 or bfloat16"}, ONCHIP_UNSUPPORTED);
  }
}

void Operands::check_cpu_only(bool used, const char* what) const {
  if (used && device_ != ONCHIP_CPU) {
    refuse({"onchip has no GPU kernel for ", what, "; only its CPU backend takes that"}, ONCHIP_UNSUPPORTED);
  }
}

bool is_readable(const onchip_tensor& tensor) {
  if (tensor.rank < 1 || tensor.rank > ONCHIP_MAX_RANK || !is_dtype(tensor.dtype)) return false;
  if (is_opaque(tensor.dtype)) return is_empty(tensor) || is_aligned_block(tensor.data, tensor.device);
  if (tensor.device == ONCHIP_CPU || is_empty(tensor)) return true;
  const int last = tensor.rank - 1;
  if (tensor.shape[last] > 1 && tensor.strides[last] != 1) return false;
  const int bytes = element_bytes(tensor.dtype);
  for (int side = 0; side < last; ++side) {
    if (tensor.shape[side] == 1) continue;
    const int64_t stride = tensor.strides[side];
    if (stride < 0 || stride >= kTmaStrideLimit || stride * bytes >= kTmaStrideLimit) return false;
    if (stride * bytes % kTmaAlignment != 0) return false;
  }
  return reinterpret_cast<uintptr_t>(tensor.data) % kTmaAlignment == 0;
}

}  // namespace onchip::api
