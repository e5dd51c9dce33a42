// The tile registers are used only for what they are seen to do right on this processor.

#include <chrono>
#include <cmath>
#include <random>

#include "dispatch.h"
#include "ops/op.h"

namespace paddock {
namespace {

std::vector<float> sample_floats(size_t count) {
  std::minstd_rand random;
  std::vector<float> values(count);
  for (float& value : values) value = float(random() % 2001) / 1000 - 1;
  return values;
}

std::vector<float> sample_product(const Kernels& kernels, Encoding encoding) {
  constexpr int kRows = 30, kDepth = 128;
  std::vector<float> source = sample_floats(kRows * kDepth), target(kRows * kPanelColumns);
  const std::vector<float> scales(kPanelColumns, 1);
  // As bf16, these are of either sign, and between a half and two in size.
  std::vector<uint16_t> weights(kDepth * kPanelColumns);
  std::minstd_rand random;
  for (uint16_t& weight : weights) weight = (random() & 0x80ff) | 0x3f00;
  LinearArgs args{};
  args.source = {source.data(), kDepth, kRows, kDepth};
  args.target = {target.data(), kPanelColumns, kRows, kPanelColumns};
  args.width = args.depth = kDepth;
  args.rotation = args.scale_group = kBlockDepth;
  args.encoding = encoding;
  args.weights = reinterpret_cast<const uint8_t*>(weights.data());
  args.panels = 1;
  args.column_scales = scales.data();
  Threads threads(kernels, 1);
  Step step{std::vector<Token>(kRows), {}};
  Linear(args).run(threads, step);
  return target;
}

bool multiplies_alike(const Kernels& tiles, const Kernels& vectors) {
  const std::vector<float> found = sample_product(tiles, Encoding::kBf16),
                           expected = sample_product(vectors, Encoding::kBf16);
  const auto is_near = [](float a, float b) { return std::abs(a - b) < 1e-3f; };
  return std::equal(found.begin(), found.end(), expected.begin(), is_near) &&
         sample_product(tiles, Encoding::kInt8) == sample_product(vectors, Encoding::kInt8);
}

struct AttentionSample {
  std::vector<float> results;
  std::chrono::duration<double> time = std::chrono::hours(1);
};

// Small heads, on which the tiles have least to gain.
AttentionSample sample_attention(const Kernels& kernels) {
  constexpr int kHeads = 3, kSize = 64, kWidth = (kHeads + 2) * kSize, kTries = 5;
  constexpr int32_t kPages[] = {0, 1, 2, 3};
  constexpr int kPageCount = std::size(kPages), kTokens = kPageCount * kPageTokens;
  std::vector<float> qkv = sample_floats(kTokens * kWidth);
  Scratch cache;
  const AttentionArgs args{{qkv.data(), kWidth, kTokens, kWidth},
                           kHeads,
                           1,
                           kSize,
                           cache.reserve<uint8_t>(kPageCount * head_page_bytes(kSize)),
                           head_page_bytes(kSize),
                           kAllPages};
  Threads threads(kernels, 1);
  Step step;
  for (int position = 0; position < kTokens; ++position) {
    step.tokens.push_back({position, {kPages, nullptr}});
  }
  const float* no_rotation = qkv.data();
  StoreKv({args, no_rotation, no_rotation, 0, nullptr, nullptr, 0, nullptr, true}, kPageCount,
          kTokens)
      .run(threads, step);

  AttentionSample sample{std::vector<float>(qkv.size())};
  const Attend attend({args, {sample.results.data(), kWidth, kTokens, kWidth}, kTokens, 1, 0, {}},
                      kPageCount);
  for (int attempt = 0; attempt < kTries; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    attend.run(threads, step);
    sample.time =
        std::min<decltype(sample.time)>(sample.time, std::chrono::steady_clock::now() - start);
  }
  return sample;
}

}  // namespace

std::optional<Kernels> after_trial(Kernels tiles, const Kernels& vectors) {
  const AttentionSample on_tiles = sample_attention(tiles), on_vectors = sample_attention(vectors);
  if (!multiplies_alike(tiles, vectors) || on_tiles.results != on_vectors.results) return {};
  // It takes four products of bytes for each of int16, so the tiles may well be the slower.
  if (on_tiles.time >= on_vectors.time) tiles.attend_spans = vectors.attend_spans;
  return tiles;
}

}  // namespace paddock
