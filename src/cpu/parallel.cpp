#include "cpu/parallel.hpp"

#include <omp.h>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <ctime>
#include <exception>
#include <mutex>
#include <utility>

#include "common/portable.h"
#include "core/error.hpp"
#include "cpu/backend.hpp"

namespace onchip::cpu {
namespace {

using std::chrono::milliseconds;

// About ten microseconds, which is what waking threads costs.
constexpr double kMinParallelWork = 1 << 18;
// Some milliseconds. Less work ends soon enough unwatched, and OpenMP's barrier is quicker than a timed wait.
constexpr double kMinWatchedWork = 1 << 27;
constexpr double kWorkOfMovingAnElement = 16;
constexpr int64_t kMaxRowsPerTask = 64;
constexpr int64_t kMaxElementsPerTask = 1 << 20;
constexpr milliseconds kCheckInterval{50};

#ifdef __SSE__
unsigned float_mode() { return _mm_getcsr(); }
void set_float_mode(unsigned mode) { _mm_setcsr(mode); }
// A peaked softmax is full of subnormal probabilities, each of which would cost an x86 core a hundred cycles or more.
// One mode for all threads also keeps the result from depending on which of them takes a task.
constexpr unsigned kWorkerFloatMode = _MM_FLUSH_ZERO_ON | _MM_ROUND_NEAREST | _MM_MASK_MASK;
#else
unsigned float_mode() { return 0; }
void set_float_mode(unsigned /*mode*/) {}
constexpr unsigned kWorkerFloatMode = 0;
#endif

// Precise to a few milliseconds, and far cheaper to read than steady_clock.
milliseconds coarse_now() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return milliseconds(now.tv_sec * 1000 + now.tv_nsec / 1000000);
}

// What the threads of one run_workers share.
struct Team {
  std::atomic<bool> cancelled = false;
  std::exception_ptr failure;  // the first: later ones come from stop_if_cancelled
  std::mutex mutex;
  std::condition_variable all_done;
  int helpers_done = 0;

  void report_helper_done() {
    const std::lock_guard lock(mutex);
    if (++helpers_done == omp_get_num_threads() - 1) all_done.notify_one();
  }

  // False if they are still at work after one interval.
  bool wait_for_helpers() {
    std::unique_lock lock(mutex);
    return all_done.wait_for(lock, kCheckInterval, [&] { return helpers_done == omp_get_num_threads() - 1; });
  }
};

class Member;
thread_local Member* current_member = nullptr;
thread_local InterruptCheck interrupt_check;

// One thread's part in a team. Only the calling thread has an interrupt check.
class Member {
 public:
  Member(Team& team, InterruptCheck check) : team_(team), check_(check) { set_float_mode(kWorkerFloatMode); }
  ~Member() {
    set_float_mode(callers_mode_);
    current_member = outer_;
  }
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;

  void stop_if_cancelled() {
    if (team_.cancelled || (check_.function != nullptr && coarse_now() >= next_check_ && is_interrupted())) {
      throw Failure(ONCHIP_INTERRUPTED, "the call was interrupted, and its outputs are partly written");
    }
  }

 private:
  bool is_interrupted() {
    set_float_mode(callers_mode_);
    const bool interrupted = check_.function(check_.context) != 0;
    set_float_mode(kWorkerFloatMode);
    next_check_ = coarse_now() + kCheckInterval;
    return interrupted;
  }

  Team& team_;
  InterruptCheck check_;
  milliseconds next_check_ = coarse_now() + kCheckInterval;
  unsigned callers_mode_ = float_mode();
  Member* outer_ = std::exchange(current_member, this);  // not null if an interrupt check has called the library
};

}  // namespace

int thread_count() { return omp_get_max_threads(); }

void set_interrupt_check(InterruptCheck check) { interrupt_check = check; }

void stop_if_cancelled() {
  if (current_member != nullptr) current_member->stop_if_cancelled();
}

void run_workers(int64_t tasks, double work, const std::function<void(TaskQueue&)>& worker) {
  if (tasks == 0) return;
  TaskQueue queue(tasks);
  Team team;
  const InterruptCheck check = interrupt_check;
  if (tasks == 1 || work < kMinParallelWork) {
    const Member caller(team, check);
    return worker(queue);
  }

  const bool watched = check.function != nullptr && work >= kMinWatchedWork;
  // Always the whole team: libgomp ends the threads that a smaller one leaves out, and must then start them again.
#pragma omp parallel
  {
    const bool is_caller = omp_get_thread_num() == 0;
    Member member(team, is_caller ? check : InterruptCheck{});
    try {
      if (omp_get_thread_num() < tasks) worker(queue);
      // The last tasks may take minutes, and no other thread can run the check meanwhile.
      while (watched && is_caller && !team.wait_for_helpers()) member.stop_if_cancelled();
    } catch (...) {
      if (!team.cancelled.exchange(true)) team.failure = std::current_exception();
    }
    if (watched && !is_caller) team.report_helper_done();
  }
  if (team.failure) std::rethrow_exception(team.failure);
}

void for_each_row(int batch, int tokens, int heads, int64_t elements, const std::function<void(RowIndex)>& visit) {
  const int64_t count = int64_t{batch} * tokens * heads;
  const int64_t task_rows = std::clamp<int64_t>(kMaxElementsPerTask / (elements + 1), 1, kMaxRowsPerTask);
  for_each_task(ceil_div(count, task_rows), kWorkOfMovingAnElement * count * elements, [&](int64_t task) {
    const int64_t first = task * task_rows;
    RowIndex index = {static_cast<int>(first / heads / tokens), static_cast<int>(first / heads % tokens),
                      static_cast<int>(first % heads)};
    for (int64_t left = std::min(task_rows, count - first); left > 0; --left) {
      visit(index);
      if (++index.head == heads) index = {index.batch, index.token + 1, 0};
      if (index.token == tokens) index = {index.batch + 1, 0, 0};
    }
  });
}

}  // namespace onchip::cpu
