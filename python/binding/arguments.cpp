#include "arguments.hpp"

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

 private:
  nb::handle next() {
    PyObject* field = PyTuple_GetItem(tuple_.ptr(), position_++);
    if (field == nullptr) throw nb::python_error();
    return field;
  }

  nb::handle tuple_;
  Py_ssize_t position_ = 0;
};

}  // namespace

onchip_attention_args read_attention(const nb::tuple& inputs, const nb::tuple& options, nb::handle out,
                                     nb::handle lse) {
  onchip_attention_args args;
  onchip_attention_args_init(&args);

  Fields input(inputs);
  args.q = input.tensor("q");
  args.k = input.tensor("k");
  args.v = input.tensor("v");
  args.sinks = input.tensor("sinks");
  args.alibi_slopes = input.tensor("alibi_slopes");
  args.cu_seqlens_q = input.tensor("cu_seqlens_q");
  args.cu_seqlens_k = input.tensor("cu_seqlens_k");
  args.dropout_seed_tensor = input.tensor("dropout_seed");
  args.out = read_tensor(out, "out");
  args.lse = read_tensor(lse, "lse");

  Fields option(options);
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
  return args;
}

}  // namespace onchip::python
