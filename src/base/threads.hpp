// One pool of worker threads, for loops on the host.
#pragma once

#include <sched.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "config.hpp"

namespace marvin {

class Workers {
 public:
  using Body = std::function<void(Index begin, Index end)>;

  // Never destroyed: global nets may use it after main returns.
  static Workers& shared() {
    static auto* const workers = new Workers;
    return *workers;
  }

  int count() const { return count_; }

  // The caller works too, so loops may nest and several threads may call at once.
  void run(Index count, Index grain, const Body& body) {
    Loop loop{.body = &body, .count = count, .piece = greater(grain, divide_up(count, Index{4} * count_))};
    std::unique_lock lock(mutex_);
    open_.push_back(&loop);
    changed_.notify_all();
    while (loop.next < loop.count) run_piece(loop, lock);
    changed_.wait(lock, [&] { return loop.running == 0; });
    if (loop.error) std::rethrow_exception(loop.error);
  }

 private:
  struct Loop {
    const Body* body;
    Index count;
    Index piece;
    Index next = 0;
    int running = 0;
    std::exception_ptr error{};
  };

  Workers() {
    cpu_set_t allowed;
    count_ = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    for (int i = 1; i < count_; ++i) std::thread([this] { serve(); }).detach();
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return !open_.empty(); });
      run_piece(*open_.front(), lock);
    }
  }

  void run_piece(Loop& loop, std::unique_lock<std::mutex>& lock) {
    const Index begin = loop.next;
    const Index end = loop.next = lesser(loop.count, begin + loop.piece);
    if (end == loop.count) std::erase(open_, &loop);
    ++loop.running;
    lock.unlock();
    std::exception_ptr error;
    try {
      (*loop.body)(begin, end);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error) loop.error = error;
    if (--loop.running == 0 && loop.next == loop.count) changed_.notify_all();
  }

  int count_ = 1;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Loop*> open_;
};

// Calls body(begin, end) on pieces of 0..count-1. Fewer than `grain` turns are not worth waking a thread for.
inline void parallel_for(Index count, Index grain, const Workers::Body& body) {
  if (count > grain) {
    Workers::shared().run(count, greater<Index>(grain, 1), body);
  } else if (count > 0) {
    body(0, count);
  }
}

}  // namespace marvin
