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

  Matrix matrix(int first = 0) {
    return {&at(first, 0), size_t(stride), rows - first, size_t(stride)};
  }
  float& at(int row, int column) { return values[size_t(row) * stride + column]; }

  int rows, stride;
  std::vector<float> values;
};

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

inline double reference_gated(Activation activation, double gate, double value) {
  switch (activation.kind) {
    case Activation::kSilu:
      return value * gate * sigmoid(gate);
    case Activation::kGelu:
      return value * gate / 2 *
             (1 + std::tanh(std::sqrt(2 / M_PI) * (gate + 0.044715 * std::pow(gate, 3))));
    case Activation::kSigmoid:
      return value * sigmoid(gate);
    default:
      const double limit = activation.limit;
      gate = std::min(gate, limit);
      return (std::clamp(value, -limit, limit) + 1) * gate * sigmoid(activation.slope * gate);
  }
}

inline Activation some_activation(int index) { return {Activation::Kind(index % 4), 1.702f, 1.5f}; }

extern const Kernels kEmulatedAmxKernels, kPortableKernels;

void test_elementwise(const Kernels& kernels);
void test_delta_rule(const Kernels& kernels);
void test_linear(const Kernels& kernels);
void test_attention(const Kernels& kernels);
// Fewer cases, since an emulator is slow. Integer results must have the vector units' bits.
void test_linear_on_tiles(const Kernels& kernels);
void test_attention_on_tiles(const Kernels& kernels);

}  // namespace paddock
