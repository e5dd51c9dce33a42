#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

namespace paddock {

// The indices of the `k` largest values, largest first, with ties to the lower index. NaN and
// minus infinity are never chosen, so there may be fewer.
inline std::vector<int32_t> top_k(const float* values, int count, size_t k) {
  const auto precedes = [values](int32_t a, int32_t b) {
    return values[a] > values[b] || (values[a] == values[b] && a < b);
  };
  std::vector<int32_t> best;
  if (k == 0) return best;
  float bar = -std::numeric_limits<float>::infinity();
  const auto trim = [&] {
    std::nth_element(best.begin(), best.begin() + (k - 1), best.end(), precedes);
    best.resize(k);
    bar = values[best.back()];
  };
  // Nearly every run is below the bar, and that test is vectorised.
  constexpr int kRun = 32;
  for (int start = 0; start < count; start += kRun) {
    const int end = std::min(count, start + kRun);
    int above = 0;
    for (int i = start; i < end; ++i) above |= values[i] > bar;
    if (!above) continue;
    for (int i = start; i < end; ++i) {
      if (values[i] > bar) best.push_back(i);
    }
    if (best.size() >= 2 * k) trim();
  }
  if (best.size() > k) trim();
  std::sort(best.begin(), best.end(), precedes);
  return best;
}

}  // namespace paddock
