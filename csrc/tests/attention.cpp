#include <numeric>

#include "testing.h"

namespace paddock {
namespace {

struct Case {
  int heads, kv_heads, head_dim, tokens, window;
  bool normed;
  float magnitude;  // of the values
  int unrotated = 0;
  float cap = 0;
  bool has_sinks = false;
};

constexpr float kEpsilon = 1e-6f;

// One layer's attention over random text, whose cache starts out full of NaN.
class Layer {
 public:
  Layer(const Case& test, std::mt19937& random)
      : test_(test),
        qkv_(test.tokens, (test.heads + 2 * test.kv_heads) * test.head_dim, random),
        rotary_(test.tokens, test.head_dim - test.unrotated, random),
        norm_(random_floats(test.head_dim, random)),
        sinks_(random_floats(test.heads, random)),
        pages_(divide_up(test.tokens, kPageTokens)) {
    std::iota(pages_.begin(), pages_.end(), 0);
    std::shuffle(pages_.begin(), pages_.end(), random);
    const int half = rotary_.stride / 2;
    for (int t = 0; t < test.tokens; ++t) {
      for (int i = 0; i < half; ++i) {
        rotary_.at(t, i) = float(std::cos(t / (1.0 + i)));
        rotary_.at(t, half + i) = float(std::sin(t / (1.0 + i)));
      }
      for (int i = (test.heads + test.kv_heads) * test.head_dim; i < qkv_.stride; ++i) {
        qkv_.at(t, i) *= test.magnitude;
      }
    }
  }

  std::vector<float> run(Threads& threads, int chunk) {
    const size_t page_stride = size_t(test_.kv_heads) * head_page_bytes(test_.head_dim);
    std::vector<uint8_t> cache(pages_.size() * page_stride, 0xff);
    std::mt19937 random;
    Rows qkv = qkv_, target(test_.tokens, test_.heads * test_.head_dim, random);
    const float* norm = test_.normed ? norm_.data() : nullptr;
    for (int start = 0; start < test_.tokens; start += chunk) {
      Step step;
      for (int t = start; t < std::min(test_.tokens, start + chunk); ++t) {
        step.tokens.push_back({t, {pages_.data(), nullptr}});
      }
      const AttentionArgs args{qkv.matrix(start), test_.heads, test_.kv_heads, test_.head_dim,
                               cache.data(),      page_stride, kAllPages};
      const int pages = int(pages_.size());
      const float *rotary = rotary_.values.data(),
                  *sinks = test_.has_sinks ? sinks_.data() : nullptr;
      StoreKv({args, rotary, rotary, rotary_.stride, norm, norm, kEpsilon, nullptr, true}, pages,
              test_.tokens)
          .run(threads, step);
      Attend({args, target.matrix(start), test_.window, scale(), test_.cap, sinks}, pages)
          .run(threads, step);
    }
    return target.values;
  }

  std::vector<double> reference(int token, int head) {
    const int kv_head = head / (test_.heads / test_.kv_heads), size = test_.head_dim;
    const std::vector<double> query = rotated(token, head);
    std::vector<double> result(size);
    double total = test_.has_sinks ? std::exp(sinks_[head]) : 0;
    for (int t = std::max(0, token - test_.window + 1); t <= token; ++t) {
      const std::vector<double> key = rotated(t, test_.heads + kv_head);
      const double score = scale() * std::inner_product(key.begin(), key.end(), query.begin(), 0.0);
      const double weight = std::exp(test_.cap ? test_.cap * std::tanh(score / test_.cap) : score);
      total += weight;
      const float* value = &qkv_.at(t, (test_.heads + test_.kv_heads + kv_head) * size);
      for (int i = 0; i < size; ++i) result[i] += weight * value[i];
    }
    for (double& value : result) value /= total;
    return result;
  }

 private:
  float scale() const { return 2 / std::sqrt(float(test_.head_dim)); }

  std::vector<double> rotated(int token, int head) {
    const int size = test_.head_dim, half = rotary_.stride / 2;
    const float* source = &qkv_.at(token, head * size);
    std::vector<double> x(source, source + size);
    const double rms =
        std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / size + kEpsilon);
    for (int i = 0; i < size && test_.normed; ++i) x[i] *= norm_[i] / rms;
    std::vector<double> result = x;
    for (int i = 0; i < half; ++i) {
      const double cosine = rotary_.at(token, i), sine = rotary_.at(token, half + i);
      result[i] = x[i] * cosine - x[half + i] * sine;
      result[half + i] = x[half + i] * cosine + x[i] * sine;
    }
    return result;
  }

  Case test_;
  Rows qkv_, rotary_;
  std::vector<float> norm_, sinks_;
  std::vector<int32_t> pages_;
};

void check(const Kernels& kernels, const Case& test, std::mt19937& random) {
  Layer layer(test, random);
  Threads many(kernels, 3), one(kernels, 1);
  const std::vector<float> whole = layer.run(one, test.tokens);
  for (int token = test.tokens - 1; token >= 0; token -= 1 + token / 16) {
    for (int head = 0; head < test.heads; ++head) {
      const std::vector<double> expected = layer.reference(token, head);
      for (int i = 0; i < test.head_dim; ++i) {
        // Values, which reach about 4, keep 13 bits, and so do their weights.
        expect_near(whole[(token * test.heads + head) * test.head_dim + i] / test.magnitude,
                    expected[i] / test.magnitude, 4e-3, "attention");
      }
    }
  }
  for (const int chunk : {1, 37}) {
    expect(layer.run(many, chunk) == whole, "attention depends on the chunks or the threads");
  }
}

}  // namespace

// A token that goes alone has too few rows for the tiles, so `check` compares them with the
// vectors.
void test_attention_on_tiles(const Kernels& kernels) {
  std::mt19937 random(3);
  check(kernels, {3, 1, 64, 150, 150, false, 1}, random);
  check(kernels, {2, 2, 80, 130, 64, false, 1e6f}, random);
  check(kernels, {7, 1, 256, 70, 40, true, 1e-3f}, random);
  check(kernels, {4, 2, 24, 100, 90, false, 1, 20, 1.5f, true}, random);
}

void test_attention(const Kernels& kernels) {
  std::mt19937 random(2);
  check(kernels, {3, 1, 64, 1100, 1100, false, 1}, random);
  check(kernels, {4, 2, 24, 700, 100, true, 1}, random);
  check(kernels, {2, 2, 80, 130, 64, false, 1e6f}, random);
  check(kernels, {14, 1, 256, 70, 1, true, 1e-3f}, random);
  check(kernels, {4, 2, 32, 600, 90, false, 1, 20, 1.5f, true}, random);
  check(kernels, {2, 1, kMaxHeadDim, 70, 70, true, 1, 0, 0, true}, random);
}

}  // namespace paddock
