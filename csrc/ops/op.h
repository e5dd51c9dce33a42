// An operation spreads one kernel over a step's tokens and the threads.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "../kernels.h"
#include "../thread_pool.h"

namespace paddock {

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// Aligned memory that grows to the largest size asked of it. Growing may move it.
class Scratch {
 public:
  template <class Value>
  Value* reserve(size_t count) {
    const size_t lines = count * sizeof(Value) / sizeof(Line) + 1;
    if (lines > lines_.size()) lines_.resize(lines);
    return reinterpret_cast<Value*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::vector<Line> lines_;
};

struct Step {
  std::vector<Token> tokens;  // one for each row of the buffers
  std::vector<int> outputs;   // the rows whose results are wanted, ascending
  int highest_page = 0;

  int rows() const { return int(tokens.size()); }
};

struct Executor {
  Executor(const Kernels& kernels, int threads) : kernels(kernels), pool(threads) {}

  // Calls `visit(row, thread)`, in tasks large enough to be worth handing to another core.
  template <class Visit>
  void for_each_row(int rows, const Visit& visit) {
    const int grain = std::clamp(rows / (2 * pool.size()), 1, kTileRows);
    pool.for_each(divide_up(rows, grain), [&](int task, int thread) {
      for (int row = task * grain; row < std::min(rows, (task + 1) * grain); ++row) {
        visit(row, thread);
      }
    });
  }

  const Kernels& kernels;
  ThreadPool pool;
  Scratch values, scales, corrections, per_thread;
};

class Op {
 public:
  virtual ~Op() = default;
  virtual void run(Executor& executor, Step& step) const = 0;
};

class Linear : public Op {
 public:
  explicit Linear(const LinearArgs& args);
  void run(Executor& executor, Step& step) const override;

 private:
  LinearArgs args_;
};

class StoreKv : public Op {
 public:
  StoreKv(const StoreKvArgs& args, int pages, int positions);
  void run(Executor& executor, Step& step) const override;

 private:
  StoreKvArgs args_;
  int pages_, positions_;
};

class Attend : public Op {
 public:
  Attend(const AttendArgs& args, int pages);
  void run(Executor& executor, Step& step) const override;

 private:
  AttendArgs args_;
  int pages_;
};

// Drops every row but the step's outputs, from the step and from `buffers`.
class KeepOutputs : public Op {
 public:
  explicit KeepOutputs(std::vector<Matrix> buffers) : buffers_(std::move(buffers)) {}
  void run(Executor& executor, Step& step) const override;

 private:
  std::vector<Matrix> buffers_;
};

}  // namespace paddock
