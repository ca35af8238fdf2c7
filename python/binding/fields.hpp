// Reads the named tuples and option dicts of onchip._arguments by name.
#pragma once

#include <algorithm>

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

// A field of a named tuple, as it is or as a tensor.
nb::object field(nb::handle tuple, Key key);
onchip_tensor tensor_field(nb::handle tuple, Key key);

// Each reader leaves `target` at its default if the option is absent or, flags apart, None. It refuses only what the
// C structs cannot express; the library checks the rest.
class OptionReader {
 public:
  explicit OptionReader(nb::handle options) : options_(options) {}

  template <typename Integer>
  void flag(Key key, Integer& target) {
    if (const nb::handle value = find(key)) target = truth_of(value, key.text);
  }
  void real(Key key, double& target);
  void count(Key key, int64_t& target, const char* name = nullptr);
  void bits(Key key, uint64_t& target);
  void precision(Key key, int32_t& target);

  // Null if absent or None.
  nb::handle object(Key key);

  // Fails if an option was never read, so that none can be dropped in silence.
  void finish() const;

 private:
  static bool truth_of(nb::handle value, const char* name);
  nb::handle find(Key key);

  nb::handle options_;
  Py_ssize_t found_ = 0;
};

}  // namespace onchip::python
