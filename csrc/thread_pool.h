#pragma once

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace paddock {

// Runs numbered tasks on the calling thread and its workers.
//
// Each thread starts on a contiguous share, so that it streams through memory, and then takes from
// the far end of the others'. A job waits for its tasks and never for a thread, so a worker that
// is asleep or has lost its core delays nobody.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return int(shares_.size()); }

  // Calls `task(index, thread)` for each index below `count`. One caller at a time.
  template <class Task>
  void for_each(int count, const Task& task) {
    if (count == 1 || size() == 1) {
      for (int index = 0; index < count; ++index) task(index, 0);
      return;
    }
    run(count, &task, [](const void* erased, int index, int thread) {
      (*static_cast<const Task*>(erased))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);

  struct alignas(8) Range {
    int first, end;
  };

  struct alignas(128) Share {
    std::atomic<Range> range{Range{}};
    Range claim(bool from_front);
  };

  void run(int count, const void* task, Call call);
  void drain(int thread);
  void work(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<pthread_t> workers_;
  std::atomic<int> started_{0};  // workers, which take their numbers from this
  const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<uint64_t> job_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace paddock
