#include "api/refusal.hpp"

#include <charconv>
#include <utility>

#include "core/error.hpp"

namespace onchip::api {
namespace {

template <typename... Arguments>
std::string digits(Arguments... arguments) {
  char buffer[32];
  return {buffer, std::to_chars(buffer, buffer + sizeof buffer, arguments...).ptr};
}

}  // namespace

Phrase::Phrase(const char* words) : text(words) {}
Phrase::Phrase(std::string words) : text(std::move(words)) {}
Phrase::Phrase(int number) : text(digits(number)) {}
Phrase::Phrase(int64_t number) : text(digits(number)) {}
Phrase::Phrase(size_t number) : text(digits(number)) {}
Phrase::Phrase(double number) : text(digits(number)) {}
Phrase::Phrase(const void* address) : text("0x") { text += digits(reinterpret_cast<uintptr_t>(address), 16); }

Phrase::Phrase(Name name) : text(name.text) {
  if (name.index >= 0) text.append("[").append(digits(name.index)).append("]");
}

Phrase::Phrase(std::span<const int64_t> numbers) : text("[") {
  for (const int64_t number : numbers) text.append(text.size() > 1 ? ", " : "").append(digits(number));
  text += ']';
}

std::string dtype_name(int dtype) {
  switch (dtype) {
    case ONCHIP_FLOAT32:
      return "float32";
    case ONCHIP_FLOAT16:
      return "float16";
    case ONCHIP_BFLOAT16:
      return "bfloat16";
    case ONCHIP_INT32:
      return "int32";
    case ONCHIP_INT64:
      return "int64";
    case ONCHIP_FLOAT8_E4M3:
      return "float8_e4m3";
    case ONCHIP_BOOL:
      return "bool";
    case ONCHIP_QUANTIZED:
      return "quantized";
    case ONCHIP_PREPARED_MASK:
      return "prepared_mask";
    default:
      return digits(dtype);
  }
}

std::string device_name(int device) { return device == ONCHIP_CPU ? "the CPU" : "GPU " + digits(device); }

void refuse(std::initializer_list<Phrase> message, onchip_status status) {
  std::string text;
  for (const Phrase& phrase : message) text += phrase.text;
  throw Failure(status, text);
}

}  // namespace onchip::api
