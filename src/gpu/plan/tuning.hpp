// Lets tools/tune.py overrule the planner. Builds without ONCHIP_TUNING compile this away.
#pragma once

#include <cstdlib>
#include <string>

namespace onchip::plan {

template <typename T>
T tuned([[maybe_unused]] const char* name, T chosen) {
#ifdef ONCHIP_TUNING
  const char* value = std::getenv((std::string("ONCHIP_TUNE_") + name).c_str());
  if (value != nullptr) return static_cast<T>(std::atoi(value));
#endif
  return chosen;
}

}  // namespace onchip::plan
