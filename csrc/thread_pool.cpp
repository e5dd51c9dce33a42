#include "thread_pool.h"

#include <chrono>
#include <system_error>

namespace paddock {
namespace {

// Long enough to bridge the gaps inside a step, and short enough to sleep between steps.
constexpr auto kAwakeTime = std::chrono::microseconds(200);

// Attention needs about 200 KB, and with musl a `std::thread` has only 128.
constexpr size_t kStackBytes = 8 << 20;

// Spins for a microsecond or two, then offers the core to whoever else wants it.
template <class Condition>
bool wait_briefly(const Condition& condition) {
  for (int spin = 0; spin < 64; ++spin) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  const auto begin = [](void* erased) -> void* {
    ThreadPool& pool = *static_cast<ThreadPool*>(erased);
    pool.work(++pool.started_);
    return nullptr;
  };
  workers_.reserve(threads);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  int error = 0;
  for (pthread_t worker; !error && int(workers_.size()) + 1 < threads;) {
    error = pthread_create(&worker, &attributes, begin, this);
    if (!error) workers_.push_back(worker);
  }
  pthread_attr_destroy(&attributes);
  if (!error) return;
  stop();
  throw std::system_error(error, std::generic_category());
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    ++job_;
  }
  wake_.notify_all();
  for (const pthread_t worker : workers_) pthread_join(worker, nullptr);
}

// A quarter of what is left: each claim stalls the core, and the last ones must be small.
ThreadPool::Range ThreadPool::Share::claim(bool from_front) {
  Range seen = range.load(std::memory_order_relaxed);
  while (seen.first < seen.end) {
    const int count = (seen.end - seen.first + 3) / 4;
    const int cut = from_front ? seen.first + count : seen.end - count;
    const Range front{seen.first, cut}, back{cut, seen.end};
    if (range.compare_exchange_weak(seen, from_front ? back : front, std::memory_order_acquire)) {
      return from_front ? front : back;
    }
  }
  return {};
}

void ThreadPool::run(int count, const void* task, Call call) {
  task_ = task;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto boundary = [&](int thread) { return int(int64_t{count} * thread / size()); };
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].range.store({boundary(thread), boundary(thread + 1)},
                                std::memory_order_release);
  }
  ++job_;
  if (sleepers_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  while (!wait_briefly([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

// `task_` is read only after a claim, and the job cannot end until that claim is reported.
void ThreadPool::drain(int thread) {
  int finished = 0;
  for (int offset = 0; offset < size(); ++offset) {
    Share& share = shares_[(thread + offset) % size()];
    for (Range own; own = share.claim(offset == 0), own.first < own.end;) {
      for (int index = own.first; index < own.end; ++index, ++finished) call_(task_, index, thread);
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::work(int thread) {
  for (uint64_t seen = 0;;) {
    const auto has_news = [&] { return job_ != seen; };
    const auto bedtime = std::chrono::steady_clock::now() + kAwakeTime;
    while (!wait_briefly(has_news)) {
      if (std::chrono::steady_clock::now() < bedtime) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, has_news);
      --sleepers_;
    }
    seen = job_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace paddock
