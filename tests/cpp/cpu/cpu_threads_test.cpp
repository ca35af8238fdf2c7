#include <memory>
#include <stdexcept>
#include <thread>

#include "core/error.hpp"
#include "cpu/backward_plan.hpp"
#include "cpu/forward_plan.hpp"
#include "cpu/parallel.hpp"
#include "gpu/plan/common.hpp"
#include "support/cpu_fixture.hpp"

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

// Interrupts at its third check.
class CpuInterrupt : public testing::Test {
 protected:
  CpuInterrupt() { onchip_set_interrupt_check(check, this); }
  ~CpuInterrupt() override { onchip_set_interrupt_check(nullptr, nullptr); }

  static int32_t check(void* context) {
    auto* test = static_cast<CpuInterrupt*>(context);
    EXPECT_EQ(std::this_thread::get_id(), test->caller_);
    const volatile float smallest_normal = std::numeric_limits<float>::min();
    EXPECT_GT(smallest_normal / 3, 0) << "the check runs in the workers' floating-point mode";
    return ++test->checks_ == 3 ? 1 : 0;
  }

  // Ends after ten seconds, so that a test fails instead of hanging.
  static void long_task() {
    for (int step = 0; step < 10000; ++step) {
      cpu::stop_if_cancelled();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    ADD_FAILURE() << "a task ran to its end";
  }

  static onchip_status status_of(int threads, const std::function<void(cpu::TaskQueue&)>& worker) {
    onchip_status status = ONCHIP_OK;
    with_threads(threads, [&] {
      try {
        cpu::run_workers(threads, 1e12, worker);
      } catch (const Failure& failure) {
        status = failure.status();
      }
    });
    return status;
  }

  std::thread::id caller_ = std::this_thread::get_id();
  int checks_ = 0;
};

TEST_F(CpuInterrupt, StopsEveryThread) {
  for (const int threads : {1, 3}) {
    checks_ = 0;
    EXPECT_EQ(status_of(threads, [](cpu::TaskQueue&) { long_task(); }), ONCHIP_INTERRUPTED);
    EXPECT_EQ(checks_, 3);
  }
}

TEST_F(CpuInterrupt, IsNoticedAfterTheCallerHasRunOutOfTasks) {
  const auto worker = [](cpu::TaskQueue&) {
    if (omp_get_thread_num() == 2) long_task();
  };
  EXPECT_EQ(status_of(3, worker), ONCHIP_INTERRUPTED);
}

// All queries are padding, so the only long step is to clear the operand, and that must stop too.
TEST_F(CpuInterrupt, StopsTheQuantiserWhileItClearsItsOperands) {
  std::array<int, 2> offsets = {0, 0};
  Attention inputs = one_head(1 << 24, 0);
  inputs.cu_seqlens_q = inputs.cu_seqlens_k = {offsets.data(), ONCHIP_INT32, 1};
  const QuantizedLayout layout = plan::quantized_layout(inputs);
  const std::unique_ptr<u8[]> q(new u8[layout.q_bytes()]);  // 2 GB of pages that exist only once they are written
  std::vector<u8> k(layout.k_bytes()), v(layout.v_bytes());
  u8& last = q[layout.q_bytes() - 1] = 0xFF;
  checks_ = 2;  // so the first check interrupts
  with_threads(1, [&] {
    EXPECT_THROW(cpu::quantize({inputs, q.get(), k.data(), v.data()}, cpu::chosen_tile_ops()), Failure);
  });
  EXPECT_EQ(last, 0xFF);
}

}  // namespace
}  // namespace onchip::cpu_test
