#include <stdexcept>

#include "cpu/backward_plan.hpp"
#include "cpu/forward_plan.hpp"
#include "cpu/parallel.hpp"
#include "cpu_fixture.hpp"

namespace onchip::cpu_test {
namespace {

Attention one_head(int queries, int keys) {
  Attention problem;
  problem.batch = problem.heads = problem.kv_heads = 1;
  problem.head_dim = problem.v_head_dim = 128;
  problem.q_tokens = queries;
  problem.kv_tokens = keys;
  return problem;
}

TEST(CpuThreads, AllHaveWorkInTheForwardPassOfOneHead) {
  for (const int queries : {1, 100, 8192}) {
    EXPECT_GE(cpu::plan_forward(one_head(queries, 100000), 32).tasks.size(), 32) << queries;
  }
}

TEST(CpuThreads, AllHaveWorkInTheBackwardPassOfOneHead) {
  Backward problem;
  problem.forward = one_head(8192, 8192);
  problem.d_q.dtype = problem.d_k.dtype = ONCHIP_FLOAT32;
  EXPECT_GE(cpu::plan_backward(problem, 32).tasks.size(), 32);
  EXPECT_EQ(cpu::plan_backward(problem, 1).tasks.size(), 1);
}

TEST(CpuThreads, KeepPartialResultsSmallBesideTheKeys) {
  for (const int queries : {1, 1000, 100000}) {
    EXPECT_LE(cpu::plan_forward(one_head(queries, 1 << 20), 256).partials, (1 << 20) / 8) << queries;
  }
}

TEST(CpuThreads, LeaveTheCallersSubnormalsAlone) {
  cpu::run_workers(1, 0, [](cpu::TaskQueue&) {});
  const volatile float smallest_normal = std::numeric_limits<float>::min();
  EXPECT_GT(smallest_normal / 3, 0);
}

TEST(CpuThreads, HandAnExceptionToTheCaller) {
  const auto worker = [](cpu::TaskQueue& queue) {
    for (int64_t task = 0; queue.take(task);) {
      if (task == 50) throw std::length_error("task 50");
    }
  };
  with_threads(4, [&] { EXPECT_THROW(cpu::run_workers(100, 1e12, worker), std::length_error); });
}

}  // namespace
}  // namespace onchip::cpu_test
