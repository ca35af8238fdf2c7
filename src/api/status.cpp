#include "api/status.hpp"

#include <new>
#include <string>

#include "core/error.hpp"

namespace onchip::api {
namespace {

thread_local std::string last_error;

onchip_status record(onchip_status status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";  // short enough to need no allocation
  }
  return status;
}

}  // namespace

onchip_status status_of_current_exception() noexcept {
  try {
    throw;
  } catch (const Failure& failure) {
    return record(failure.status(), failure.what());
  } catch (const std::bad_alloc&) {
    return record(ONCHIP_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return record(ONCHIP_INTERNAL_ERROR, error.what());
  } catch (...) {
    return record(ONCHIP_INTERNAL_ERROR, "unknown exception");
  }
}

}  // namespace onchip::api

const char* onchip_last_error() { return onchip::api::last_error.c_str(); }
