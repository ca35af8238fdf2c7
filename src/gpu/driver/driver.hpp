// The CUDA driver, opened at run time.
#pragma once

#include <string>

#include "gpu/driver/driver_abi.hpp"

namespace onchip::cuda {

struct Driver : abi::Functions {
  int version = 0;
};

// Initialised on first use. Throws, saying what to install, where there is no usable driver.
const Driver& driver();

// 0 without a driver. Does not initialise CUDA, which a process that will fork must avoid.
int installed_driver_version();

[[noreturn, gnu::cold]] void fail(abi::Result result, const std::string& action);

inline void check(abi::Result result, const char* action) {
  if (result != abi::kSuccess) fail(result, action);
}

// While any thread captures a graph in global mode, CUDA refuses calls that might allocate or wait, and spoils the
// capture. This permits them on this thread; they must not touch the captured stream.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(driver().cuThreadExchangeStreamCaptureMode(&mode_), "relaxing the capture mode"); }
  ~RelaxedCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  int mode_ = abi::kCaptureModeRelaxed;
};

}  // namespace onchip::cuda
