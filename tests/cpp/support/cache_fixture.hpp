// Gives a test an empty kernel cache, and skips it where there is no NVRTC.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>

#include "onchip/onchip.hpp"

namespace onchip::test {

// Sets an environment variable, or with null unsets it, until the end of the scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    set(value);
  }
  ~ScopedVariable() { set(old_ ? old_->c_str() : nullptr); }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;

 private:
  void set(const char* value) { value == nullptr ? unsetenv(name_) : setenv(name_, value, 1); }

  const char* name_;
  std::optional<std::string> old_;
};

class WithEmptyCache : public ::testing::Test {
 protected:
  ~WithEmptyCache() override { std::filesystem::remove_all(scratch_); }

  void SetUp() override {
    const onchip_info machine = info();
    if (machine.nvrtc_version == 0) GTEST_SKIP() << machine.nvrtc_problem;
  }

  static std::string make_scratch() {
    std::string path = ::testing::TempDir() + "onchip-test-XXXXXX";
    EXPECT_NE(mkdtemp(path.data()), nullptr);
    return path;
  }

  const std::string scratch_ = make_scratch();
  const std::string cache_ = scratch_ + "/not/yet/there";
  const ScopedVariable cache_variable_{"ONCHIP_CACHE_DIR", cache_.c_str()};
};

}  // namespace onchip::test
