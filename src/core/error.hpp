// Errors and their messages. Nothing here runs for a call that is accepted.
#pragma once

#include <charconv>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "onchip/onchip.h"

namespace onchip {

// Thrown anywhere inside the library; the C entry points turn it into a status and a message.
class Failure : public std::runtime_error {
 public:
  Failure(onchip_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] onchip_status status() const { return status_; }

 private:
  onchip_status status_;
};

// An argument, or one element of an array of them.
struct Name {
  const char* text;
  int index = -1;
};

// Converts implicitly, so that a message reads as a list of its words and values.
struct Phrase {
  Phrase(const char* words) : text(words) {}
  Phrase(std::string words) : text(std::move(words)) {}
  Phrase(Name name) : text(name.text) {
    if (name.index >= 0) text.append("[").append(digits(name.index)).append("]");
  }
  Phrase(const void* address) : text("0x") { text += digits(reinterpret_cast<uintptr_t>(address), 16); }

  template <typename Number, typename = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Phrase(Number number) : text(digits(number)) {}

  Phrase(std::span<const int64_t> numbers) : text("[") {
    for (const int64_t number : numbers) text.append(text.size() > 1 ? ", " : "").append(digits(number));
    text += ']';
  }

  template <typename... Arguments>
  static std::string digits(Arguments... arguments) {
    char buffer[32];
    return {buffer, std::to_chars(buffer, buffer + sizeof buffer, arguments...).ptr};
  }

  std::string text;
};

inline std::string joined(std::initializer_list<Phrase> message) {
  std::string text;
  for (const Phrase& phrase : message) text += phrase.text;
  return text;
}

[[noreturn, gnu::cold]] inline void refuse(std::initializer_list<Phrase> message,
                                           onchip_status status = ONCHIP_INVALID_ARGUMENT) {
  throw Failure(status, joined(message));
}

// Returns `value`, or refuses it. NaN is within no bounds.
template <typename T>
T within(const char* name, T value, std::type_identity_t<T> least, std::type_identity_t<T> most) {
  if (value >= least && value <= most) return value;
  refuse({name, " is ", value, "; it must be from ", least, " to ", most});
}

}  // namespace onchip
