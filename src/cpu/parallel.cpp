#include "cpu/parallel.hpp"

#include <omp.h>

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

}  // namespace

int thread_count() { return omp_get_max_threads(); }

void run_workers(int64_t tasks, double work, const std::function<void(TaskQueue&)>& worker) {
  if (tasks == 0) return;
  TaskQueue queue(tasks);
  if (tasks == 1 || work < kMinParallelWork) return worker(queue);

  std::exception_ptr failure;
  // Always the whole team: libgomp ends the threads that a smaller one leaves out, and must then start them again.
#pragma omp parallel
  if (omp_get_thread_num() < tasks) {
    try {
      worker(queue);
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
