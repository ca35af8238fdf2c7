#include "cpu/parallel.hpp"

#include <omp.h>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <exception>

#include "common/portable.h"
#include "cpu/backend.hpp"

namespace onchip::cpu {
namespace {

// About ten microseconds, which is what waking threads costs.
constexpr double kMinParallelWork = 1 << 18;
constexpr double kWorkOfMovingAnElement = 16;
constexpr int64_t kRowsPerTask = 64;

#ifdef __SSE__
// A peaked softmax is full of subnormal weights, each of which would cost an x86 core a hundred cycles or more. One
// mode for all threads also keeps the result from depending on which of them takes a task.
class FlushSubnormals {
 public:
  FlushSubnormals() { _mm_setcsr(_MM_FLUSH_ZERO_ON | _MM_ROUND_NEAREST | _MM_MASK_MASK); }
  ~FlushSubnormals() { _mm_setcsr(callers_mode_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
  unsigned callers_mode_ = _mm_getcsr();
};
#else
struct FlushSubnormals {};
#endif

void run_worker(const std::function<void(TaskQueue&)>& worker, TaskQueue& queue) {
  [[maybe_unused]] const FlushSubnormals mode;
  worker(queue);
}

}  // namespace

int thread_count() { return omp_get_max_threads(); }

void run_workers(int64_t tasks, double work, const std::function<void(TaskQueue&)>& worker) {
  if (tasks == 0) return;
  TaskQueue queue(tasks);
  if (tasks == 1 || work < kMinParallelWork) return run_worker(worker, queue);

  std::exception_ptr failure;
  // Always the whole team: libgomp ends the threads that a smaller one leaves out, and must then start them again.
#pragma omp parallel
  if (omp_get_thread_num() < tasks) {
    try {
      run_worker(worker, queue);
    } catch (...) {
      queue.cancel();
#pragma omp critical(onchip_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void for_each_row(int batch, int tokens, int heads, int64_t elements, const std::function<void(RowIndex)>& visit) {
  const int64_t count = int64_t{batch} * tokens * heads;
  run_workers(ceil_div(count, kRowsPerTask), kWorkOfMovingAnElement * count * elements, [&](TaskQueue& queue) {
    for (int64_t task = 0; queue.take(task);) {
      const int64_t first = task * kRowsPerTask;
      RowIndex index = {static_cast<int>(first / heads / tokens), static_cast<int>(first / heads % tokens),
                        static_cast<int>(first % heads)};
      for (int64_t left = std::min(kRowsPerTask, count - first); left > 0; --left) {
        visit(index);
        if (++index.head == heads) index = {index.batch, index.token + 1, 0};
        if (index.token == tokens) index = {index.batch + 1, 0, 0};
      }
    }
  });
}

}  // namespace onchip::cpu
