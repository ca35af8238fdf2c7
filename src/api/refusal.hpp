// Builds the message of a refused call. Nothing here runs for a call that is accepted.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <type_traits>

#include "onchip/onchip.h"

namespace onchip::api {

// An argument, or one element of an array of them.
struct Name {
  const char* text;
  int index = -1;
};

// Converts implicitly, so that a message reads as a list of its words and values.
struct Phrase {
  Phrase(const char* words);
  Phrase(std::string words);
  Phrase(Name name);
  Phrase(int number);
  Phrase(int64_t number);
  Phrase(size_t number);
  Phrase(double number);
  Phrase(const void* address);
  Phrase(std::span<const int64_t> numbers);

  std::string text;
};

std::string dtype_name(int dtype);
std::string device_name(int device);

[[noreturn, gnu::cold]] void refuse(std::initializer_list<Phrase> message,
                                    onchip_status status = ONCHIP_INVALID_ARGUMENT);

// Returns `value`, or refuses it. NaN is within no bounds.
template <typename T>
T within(const char* name, T value, std::type_identity_t<T> least, std::type_identity_t<T> most) {
  if (value >= least && value <= most) return value;
  refuse({name, " is ", value, "; it must be from ", least, " to ", most});
}

}  // namespace onchip::api
