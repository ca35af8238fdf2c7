#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "cpu/tensors.hpp"

namespace onchip::cpu {

// What the plans aim for, so that the threads finish together.
inline constexpr int kTasksPerThread = 4;

// As for onchip_set_interrupt_check.
struct InterruptCheck {
  int32_t (*function)(void*) = nullptr;
  void* context = nullptr;
};

// For the calls that this thread makes.
void set_interrupt_check(InterruptCheck check);

// Throws if the call was interrupted or another worker has failed. It takes nanoseconds. Taking a task calls it, and a
// task that can last over 100 ms must call it too.
void stop_if_cancelled();

// Hands out 0, 1, 2 ... to whichever thread asks.
class TaskQueue {
 public:
  explicit TaskQueue(int64_t count) : count_(count) {}

  bool take(int64_t& task) {
    stop_if_cancelled();
    task = next_.fetch_add(1, std::memory_order_relaxed);
    return task < count_;
  }

 private:
  int64_t count_;
  std::atomic<int64_t> next_ = 0;
};

// Runs `worker` once on each thread that the work, in multiply-adds, is worth waking. Rethrows a worker's exception.
void run_workers(int64_t tasks, double work, const std::function<void(TaskQueue&)>& worker);

// The same, for tasks that keep no state from one to the next.
template <typename Visit>
void for_each_task(int64_t tasks, double work, const Visit& visit) {
  run_workers(tasks, work, [&](TaskQueue& queue) {
    for (int64_t task = 0; queue.take(task);) visit(task);
  });
}

// Visits every row of [batch, tokens, heads]. Each visit passes over about `elements` elements of memory.
void for_each_row(int batch, int tokens, int heads, int64_t elements, const std::function<void(RowIndex)>& visit);

}  // namespace onchip::cpu
