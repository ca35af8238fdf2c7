#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace onchip::cuda {

// 128-bit FNV-1a. It tells versions and damage apart; it is no defence against someone who can write the cache.
class Hash {
 public:
  static constexpr size_t kDigits = 32;

  // Lengths are hashed too, so that moving bytes from one piece to the next changes the result.
  Hash& add(std::string_view piece) {
    mix(std::to_string(piece.size()));
    mix(":");
    mix(piece);
    return *this;
  }

  [[nodiscard]] std::string hex() const {
    std::string digits(kDigits, '0');
    for (size_t i = 0; i < kDigits; ++i) digits[i] = "0123456789abcdef"[static_cast<size_t>(state_ >> 4 * i) % 16];
    return digits;
  }

 private:
  static constexpr __uint128_t kPrime = (__uint128_t{1} << 88) + 0x13b;

  void mix(std::string_view bytes) {
    for (const char byte : bytes) state_ = (state_ ^ static_cast<unsigned char>(byte)) * kPrime;
  }

  __uint128_t state_ = __uint128_t{0x6c62272e07bb0142} << 64 | 0x62b821756295c58d;
};

}  // namespace onchip::cuda
