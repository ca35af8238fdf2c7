#include "arguments.hpp"

#include <array>
#include <cmath>

namespace onchip::python {
namespace {

[[noreturn]] void refuse(PyObject* kind, const char* name, nb::handle value, const char* accepted) {
  PyErr_Clear();
  PyErr_Format(kind, "%s is %R; expected %s", name, value.ptr(), accepted);
  throw nb::python_error();
}

// Reads the fields of a named tuple in their order, which is several times faster than by name.
class Fields {
 public:
  explicit Fields(nb::handle tuple) : tuple_(tuple) {}

  onchip_tensor tensor(const char* name) { return read_tensor(next(), name); }

  bool flag() {
    const int truth = PyObject_IsTrue(next().ptr());
    if (truth < 0) throw nb::python_error();
    return truth != 0;
  }

  // C spells "absent" as NaN or as a negative count, so from Python neither may pass for a value.
  double real(const char* name, double if_none) {
    const nb::handle value = next();
    if (value.is_none()) return if_none;
    if (!PyFloat_Check(value.ptr()) && nb::getattr(value, "requires_grad", nb::none()).is(Py_True)) {
      refuse(PyExc_TypeError, name, value, "a number, as it gets no gradient");
    }
    const double number = PyFloat_AsDouble(value.ptr());
    if (PyErr_Occurred() != nullptr) refuse(PyExc_TypeError, name, value, "a number");
    if (std::isnan(number)) refuse(PyExc_ValueError, name, value, "a finite number");
    return number;
  }

  int64_t count(const char* name, int64_t if_none) {
    const nb::handle value = next();
    if (value.is_none()) return if_none;
    const int64_t number = PyNumber_AsSsize_t(value.ptr(), nullptr);  // saturates
    if (PyErr_Occurred() != nullptr) refuse(PyExc_TypeError, name, value, "an integer or None");
    if (number < 0) refuse(PyExc_ValueError, name, value, "None or an integer that is not negative");
    return number;
  }

  uint64_t bits(const char* name) {
    const nb::handle value = next();
    const uint64_t number = PyLong_AsUnsignedLongLongMask(value.ptr());
    if (PyErr_Occurred() != nullptr) refuse(PyExc_TypeError, name, value, "an integer");
    return number;
  }

  onchip_precision precision() {
    const nb::handle value = next();
    if (value.is_none()) return ONCHIP_PRECISION_OF_INPUTS;
    if (!PyUnicode_Check(value.ptr()) || PyUnicode_CompareWithASCIIString(value.ptr(), "fp8") != 0) {
      refuse(PyExc_ValueError, "precision", value, "None or 'fp8'");
    }
    return ONCHIP_PRECISION_FP8;
  }

  nb::handle next() {
    PyObject* field = PyTuple_GetItem(tuple_.ptr(), position_++);
    if (field == nullptr) throw nb::python_error();
    return field;
  }

 private:
  nb::handle tuple_;
  Py_ssize_t position_ = 0;
};

using Names = std::array<const char*, 3>;
constexpr Names kOperandNames{"q", "k", "v"};
constexpr Names kCacheNames{"q", "k_cache", "v_cache"};
constexpr int32_t kScoreRank = 4;

// The shapes of the three quantised operands lie end to end.
nb::object third_of(nb::handle shapes, size_t part) {
  const size_t rank = nb::len(shapes) / 3;
  return shapes[nb::slice(part * rank, (part + 1) * rank)];
}

void read_options(Fields& option, onchip_attention_args& args) {
  args.max_seqlen_q = option.count("max_seqlen_q", 0);
  args.max_seqlen_k = option.count("max_seqlen_k", 0);
  args.scale = option.real("scale", NAN);
  args.causal = option.flag();
  args.window_left = option.count("window[0]", ONCHIP_OPEN);
  args.window_right = option.count("window[1]", ONCHIP_OPEN);
  args.chunk = option.count("chunk", 0);
  args.softcap = option.real("softcap", 0);
  args.dropout = option.real("dropout", 0);
  args.dropout_seed = option.bits("dropout_seed");
  args.deterministic = option.flag();
  args.max_multiprocessors = option.count("max_multiprocessors", 0);
  args.precision = option.precision();
}

onchip_attention_args read_call(const Names& names, const nb::tuple& inputs, const nb::tuple& options, nb::handle out,
                                nb::handle lse) {
  onchip_attention_args args;
  onchip_attention_args_init(&args);

  Fields option(options);
  read_options(option, args);
  const nb::handle quantized_shapes = option.next();
  const nb::handle prepared_mask_shape = option.next();

  Fields input(inputs);
  const auto operand = [&](size_t part) {
    if (quantized_shapes.is_none()) return input.tensor(names[part]);
    return read_opaque(input.next(), names[part], ONCHIP_QUANTIZED, third_of(quantized_shapes, part));
  };
  args.q = operand(0);
  args.k = operand(1);
  args.v = operand(2);
  args.sinks = input.tensor("sinks");
  args.alibi_slopes = input.tensor("alibi_slopes");
  args.cu_seqlens_q = input.tensor("cu_seqlens_q");
  args.cu_seqlens_k = input.tensor("cu_seqlens_k");
  args.dropout_seed_tensor = input.tensor("dropout_seed");
  args.mask = prepared_mask_shape.is_none()
                  ? read_mask(input.next())
                  : with_rank(read_opaque(input.next(), "mask", ONCHIP_PREPARED_MASK, prepared_mask_shape), kScoreRank);
  args.bias = with_rank(input.tensor("bias"), kScoreRank);
  args.out = read_tensor(out, "out");
  args.lse = read_tensor(lse, "lse");
  return args;
}

// The library's own refusal would name C functions.
void refuse_plain_fp8(const onchip_tensor& tensor, const char* name) {
  if (tensor.dtype != ONCHIP_FLOAT8_E4M3) return;
  PyErr_Format(PyExc_TypeError,
               "%s has type float8_e4m3fn; pass unquantised tensors through onchip.quantize, or use onchip.compat.fa3, "
               "which takes E4M3 tensors with their descales",
               name);
  throw nb::python_error();
}

template <class Args>
void read_pages(const nb::tuple& pages, Args& args) {
  Fields field(pages);
  args.page_table = field.tensor("page_table");
  args.kv_lens = field.tensor("kv_lens");
  args.k_scale = with_rank(field.tensor("k_scale"), 1);
  args.v_scale = with_rank(field.tensor("v_scale"), 1);
}

}  // namespace

onchip_attention_args read_attention(const nb::tuple& inputs, const nb::tuple& options, nb::handle out,
                                     nb::handle lse) {
  const onchip_attention_args args = read_call(kOperandNames, inputs, options, out, lse);
  refuse_plain_fp8(args.q, "q");
  refuse_plain_fp8(args.k, "k");
  refuse_plain_fp8(args.v, "v");
  return args;
}

onchip_backward_args read_backward(const onchip_attention_args& forward, const nb::tuple& gradients, bool accumulate) {
  onchip_backward_args args;
  onchip_backward_args_init(&args);
  args.forward = &forward;
  args.accumulate = accumulate;

  Fields gradient(gradients);
  args.d_out = gradient.tensor("d_out");
  args.d_lse = gradient.tensor("d_lse");
  args.d_q = gradient.tensor("d_q");
  args.d_k = gradient.tensor("d_k");
  args.d_v = gradient.tensor("d_v");
  args.d_sinks = gradient.tensor("d_sinks");
  args.d_bias = with_rank(gradient.tensor("d_bias"), kScoreRank);
  return args;
}

onchip_quantize_args read_quantize(const nb::tuple& inputs) {
  onchip_quantize_args args;
  onchip_quantize_args_init(&args);
  args.q = read_tensor(inputs.attr("q"), "q");
  args.k = read_tensor(inputs.attr("k"), "k");
  args.v = read_tensor(inputs.attr("v"), "v");
  args.cu_seqlens_q = read_tensor(inputs.attr("cu_seqlens_q"), "cu_seqlens_q");
  args.cu_seqlens_k = read_tensor(inputs.attr("cu_seqlens_k"), "cu_seqlens_k");
  return args;
}

onchip_attention_args read_cached_attention(const nb::tuple& inputs, const nb::tuple& options, nb::handle out,
                                            nb::handle lse) {
  return read_call(kCacheNames, inputs, options, out, lse);
}

onchip_paged_args read_paged(const onchip_attention_args& attention, const nb::tuple& pages, bool share_prefixes) {
  onchip_paged_args args;
  onchip_paged_args_init(&args);
  args.attention = &attention;
  args.share_prefixes = share_prefixes;
  read_pages(pages, args);
  return args;
}

onchip_append_args read_append(const nb::tuple& tokens, nb::handle k_cache, nb::handle v_cache, const nb::tuple& pages,
                               nb::handle q_out, bool interleaved) {
  onchip_append_args args;
  onchip_append_args_init(&args);
  Fields field(tokens);
  args.k = field.tensor("k");
  args.v = field.tensor("v");
  args.q = field.tensor("q");
  args.cu_seqlens = field.tensor("cu_seqlens");
  args.positions = field.tensor("positions");
  args.rotary_cos = field.tensor("rotary_cos");
  args.rotary_sin = field.tensor("rotary_sin");
  args.k_cache = read_tensor(k_cache, "k_cache");
  args.v_cache = read_tensor(v_cache, "v_cache");
  read_pages(pages, args);
  args.q_out = read_tensor(q_out, "q_out");
  args.rotary_interleaved = interleaved;
  return args;
}

onchip_tensor read_mask(nb::handle mask) { return with_rank(read_tensor(mask, "mask"), kScoreRank); }

}  // namespace onchip::python
