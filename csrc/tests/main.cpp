// Checks each instruction set that this processor has against slow double-precision references.

#include <cstdio>

#include "../dispatch.h"
#include "testing.h"

namespace {

void test_thread_pool() {
  paddock::ThreadPool pool(5);
  for (int round = 0; round < 2000; ++round) {
    std::vector<int> visits(round % 23);
    pool.for_each(int(visits.size()), [&](int index, int) { ++visits[index]; });
    for (const int count : visits) paddock::expect(count == 1, "a task did not run exactly once");
    // Long enough for the workers to fall asleep.
    if (round % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

void test_trial_of_tiles() {
  using namespace paddock;
  expect(bool(after_trial(kEmulatedAmxKernels, kPortableKernels)), "sound tiles were refused");
  Kernels unpacked = kEmulatedAmxKernels, blind = kPortableKernels;
  unpacked.many_rows.pack_row = kPortableKernels.many_rows.pack_row;
  unpacked.attend_spans = kPortableKernels.attend_spans;
  blind.finish_folds = [](const AttendArgs&, const Bundle&, const float*) {};
  expect(!after_trial(unpacked, kPortableKernels), "wrong products passed the trial");
  expect(!after_trial(blind, kPortableKernels), "wrong attention passed the trial");
}

}  // namespace

int main() try {
  test_thread_pool();
  paddock::test_linear_on_tiles(paddock::kEmulatedAmxKernels);
  paddock::test_attention_on_tiles(paddock::kEmulatedAmxKernels);
  test_trial_of_tiles();
  for (const paddock::Kernels* kernels : paddock::supported_kernels()) {
    std::printf("%s: ", kernels->name);
    paddock::test_linear(*kernels);
    paddock::test_attention(*kernels);
    paddock::test_elementwise(*kernels);
    paddock::test_delta_rule(*kernels);
    std::printf("ok\n");
  }
} catch (const std::exception& error) {
  std::printf("FAILED: %s\n", error.what());
  return 1;
}
