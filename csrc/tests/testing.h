#pragma once

#include <cmath>
#include <random>
#include <string>

#include "../ops/op.h"

namespace paddock {

inline void expect(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error(what);
}

inline void expect_near(double actual, double expected, double tolerance, const char* what) {
  if (std::abs(actual - expected) <= tolerance) return;
  throw std::runtime_error(std::string(what) + ": " + std::to_string(actual) + " is not within " +
                           std::to_string(tolerance) + " of " + std::to_string(expected));
}

inline std::vector<float> random_floats(size_t count, std::mt19937& random) {
  std::vector<float> values(count);
  std::normal_distribution<float> normal;
  for (float& value : values) value = normal(random);
  return values;
}

// Sized exactly, so that the address sanitizer sees any overrun.
struct Rows {
  Rows(int rows, int width, std::mt19937& random)
      : rows(rows), stride(width), values(random_floats(size_t(rows) * width, random)) {}

  Matrix matrix(int first = 0) { return {&at(first, 0), size_t(stride), rows - first}; }
  float& at(int row, int column) { return values[size_t(row) * stride + column]; }

  int rows, stride;
  std::vector<float> values;
};

void test_linear(const Kernels& kernels);
void test_attention(const Kernels& kernels);

}  // namespace paddock
