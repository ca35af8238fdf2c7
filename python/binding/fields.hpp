// Reads the named tuples and option dicts of onchip._arguments by name.
#pragma once

#include <algorithm>
#include <cmath>
#include <string_view>

#include "tensor.hpp"

namespace onchip::python {

struct Key {
  const char* text;
  nb::handle interned;  // a lookup by an interned string compares pointers
};

template <size_t kSize>
struct Literal {
  constexpr Literal(const char (&given)[kSize]) { std::copy_n(given, kSize, text); }
  char text[kSize]{};
};

template <Literal kName>
Key operator""_key() {
  static const nb::handle key = interned(kName.text);
  return {kName.text, key};
}

// A named tuple of onchip._arguments, or a plain tuple of its first fields, which Python builds far faster.
template <Literal kType>
class Fields {
 public:
  Fields(const nb::tuple& tuple) : tuple_(tuple) {}

  // None past the end.
  template <Literal kName>
  [[nodiscard]] nb::handle get() const {
    static Py_ssize_t place = -1;  // the GIL guards it
    if (place < 0) {
      const nb::object names = nb::module_::import_("onchip._arguments").attr(kType.text).attr("_fields");
      place = nb::cast<Py_ssize_t>(names.attr("index")(nb::str(kName.text)));
    }
    return place < PyTuple_GET_SIZE(tuple_.ptr()) ? PyTuple_GET_ITEM(tuple_.ptr(), place) : Py_None;
  }

  template <Literal kName>
  [[nodiscard]] onchip_tensor tensor() const {
    return read_tensor(get<kName>(), kName.text);
  }

  template <Literal kName>
  [[nodiscard]] onchip_tensor result() const {
    return read_result(get<kName>(), kName.text);
  }

 private:
  nb::handle tuple_;
};

using Inputs = Fields<"Inputs">;
using Gradients = Fields<"Gradients">;
using Pages = Fields<"Pages">;
using NewTokens = Fields<"NewTokens">;

// Each reader leaves `target` at its default if the option is absent or, flags apart, None. It refuses only what the
// C structs cannot express; the library checks the rest.
class OptionReader {
 public:
  explicit OptionReader(nb::handle options) : options_(options) {}

  template <typename Integer>
  void flag(Key key, Integer& target) {
    if (const nb::handle value = find(key)) target = truth_of(value, key.text);
  }

  // C spells "absent" as NaN or as a negative count, so from Python neither may pass for a value.
  void real(Key key, double& target) {
    const nb::handle value = object(key);
    if (!value) return;
    if (!PyFloat_Check(value.ptr()) && nb::getattr(value, "requires_grad", nb::none()).is(Py_True)) {
      refuse(PyExc_TypeError, key.text, value, "a number, as it gets no gradient");
    }
    if (is_flag_or_text(value)) refuse(PyExc_TypeError, key.text, value, "a number");
    target = PyFloat_AsDouble(value.ptr());
    if (PyErr_Occurred() != nullptr) refuse(PyExc_TypeError, key.text, value, "a number");
    if (std::isnan(target)) refuse(PyExc_ValueError, key.text, value, "a finite number");
  }

  void count(Key key, int64_t& target, const char* name = nullptr) {
    const nb::handle value = object(key);
    if (!value) return;
    if (name == nullptr) name = key.text;
    if (is_flag_or_text(value)) refuse(PyExc_TypeError, name, value, "an integer or None");
    target = PyNumber_AsSsize_t(value.ptr(), nullptr);  // saturates
    if (PyErr_Occurred() != nullptr) refuse(PyExc_TypeError, name, value, "an integer or None");
    if (target < 0) refuse(PyExc_ValueError, name, value, "None or an integer that is not negative");
  }

  void bits(Key key, uint64_t& target) {
    const nb::handle value = object(key);
    if (!value) return;
    target = PyLong_AsUnsignedLongLongMask(value.ptr());
    if (PyErr_Occurred() != nullptr) refuse(PyExc_TypeError, key.text, value, "an integer");
  }

  template <typename Integer>
  void precision(Key key, Integer& target) {
    const nb::handle value = object(key);
    if (!value) return;
    const auto is = [&](const char* name) {
      return PyUnicode_Check(value.ptr()) && PyUnicode_CompareWithASCIIString(value.ptr(), name) == 0;
    };
    if (!is("fp8") && !is("int8")) refuse(PyExc_ValueError, key.text, value, "None, 'fp8' or 'int8'");
    target = is("fp8") ? ONCHIP_PRECISION_FP8 : ONCHIP_PRECISION_INT8;
  }

  // Null if absent or None.
  nb::handle object(Key key) {
    const nb::handle value = find(key);
    return value.is_none() ? nb::handle() : value;
  }

  [[nodiscard]] bool has_unread() const { return found_ != PyDict_Size(options_.ptr()); }

  // Fails if an option was never read, so that none can be dropped in silence.
  void finish() const {
    if (!has_unread()) return;
    refuse(PyExc_TypeError, "options", options_, "only those that this call takes");
  }

 private:
  [[noreturn]] static void refuse(PyObject* kind, const char* name, nb::handle value, const char* accepted) {
    PyErr_Clear();
    fail(kind, "%s is %R; expected %s", name, value.ptr(), accepted);
  }

  // Python and NumPy would convert these to numbers.
  static bool is_flag_or_text(nb::handle value) {
    if (PyFloat_CheckExact(value.ptr()) || PyLong_CheckExact(value.ptr())) return false;
    const nb::str dtype(nb::getattr(value, "dtype", nb::none()));
    return PyBool_Check(value.ptr()) || PyUnicode_Check(value.ptr()) ||
           std::string_view(dtype.c_str()).ends_with("bool");
  }

  // Truth alone would take "false" for True.
  static bool truth_of(nb::handle value, const char* name) {
    if (PyBool_Check(value.ptr())) return value.is(Py_True);
    const nb::int_ zero(0), one(1);
    if (!nb::getattr(value, "ndim", zero).equal(zero) || !(value.equal(zero) || value.equal(one))) {
      refuse(PyExc_TypeError, name, value, "True or False");
    }
    return value.equal(one);
  }

  nb::handle find(Key key) {
    PyObject* value = PyDict_GetItemWithError(options_.ptr(), key.interned.ptr());
    if (value != nullptr) ++found_;
    return value;
  }

  nb::handle options_;
  Py_ssize_t found_ = 0;
};

}  // namespace onchip::python
