// Runs a test on every instruction set that this processor has.
#pragma once

#include <omp.h>

#include "cpu/backend.hpp"
#include "support/cpu_reference.hpp"

namespace onchip::cpu_test {

// Runs `body` with that many threads.
template <typename Body>
void with_threads(int threads, Body body) {
  const int before = omp_get_max_threads();
  omp_set_num_threads(threads);
  body();
  omp_set_num_threads(before);
}

class CpuTest : public testing::TestWithParam<std::string> {
 protected:
  static const cpu::TileOps& ops() { return cpu::widest_tile_ops(GetParam().c_str()); }

  static void run_forward(Case& problem) { cpu::forward(problem.forward(), ops()); }

  static void run_both(Case& problem) {
    run_forward(problem);
    cpu::backward(problem.backward(), ops());
  }

  static void check_forward(Case& problem, double tolerance = 1e-5) {
    run_forward(problem);
    const Reference reference(problem);
    EXPECT_TRUE(is_close(problem.out, reference.out, tolerance));
    EXPECT_TRUE(is_close(problem.lse, reference.lse, tolerance));
  }

  static void check_backward(Case& problem, double tolerance = 1e-4) {
    run_both(problem);
    const Reference reference(problem);
    EXPECT_TRUE(is_close(problem.d_q, reference.d_q, tolerance));
    EXPECT_TRUE(is_close(problem.d_k, reference.d_k, tolerance));
    EXPECT_TRUE(is_close(problem.d_v, reference.d_v, tolerance));
    if (problem.options.sinks) {
      EXPECT_TRUE(is_close(problem.d_sinks, reference.d_sinks, tolerance));
    }
  }
};

inline auto instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::TileOps* ops : cpu::supported_tile_ops()) names.emplace_back(ops->name);
  return testing::ValuesIn(names);
}

inline std::string name_of(const testing::TestParamInfo<std::string>& info) { return info.param; }

}  // namespace onchip::cpu_test
