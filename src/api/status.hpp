// The border of the C ABI, where exceptions become a status and a message.
#pragma once

#include "onchip/onchip.h"

namespace onchip::api {

// Call inside a catch block. Keeps the message for onchip_last_error.
onchip_status status_of_current_exception() noexcept;

template <typename Body>
onchip_status guarded(const Body& body) noexcept {
  try {
    body();
    return ONCHIP_OK;
  } catch (...) {
    return status_of_current_exception();
  }
}

}  // namespace onchip::api
