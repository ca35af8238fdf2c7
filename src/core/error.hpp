#pragma once

#include <stdexcept>
#include <string>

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

}  // namespace onchip
