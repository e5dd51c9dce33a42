#include <cstring>
#include <numeric>

#include "testing.h"

namespace paddock {
namespace {

struct Case {
  Encoding encoding;
  Output output;
  int rows, width, rotation, scale_group;
  bool normed;
};

constexpr int kPanels = 3, kColumns = kPanels * kPanelColumns;
constexpr float kEpsilon = 1e-5f;

// Random stored weights, and what they stand for.
struct Weights {
  Weights(Encoding encoding, int depth, std::mt19937& random) : values(size_t(kColumns) * depth) {
    const int size = divide_up(int(encoding), 8), per_cell = 8 * kCellBytes / int(encoding);
    bytes.resize(values.size() * int(encoding) / 8);
    for (uint8_t& level : levels) level = uint8_t(random());
    const std::vector<float> normal = random_floats(values.size(), random);
    for (int column = 0; column < kColumns; ++column) {
      for (int k = 0; k < depth; ++k) {
        const int line = (column / kPanelColumns * depth + k) / per_cell;
        uint8_t* at =
            &bytes[line * kLineBytes + column % kPanelColumns * kCellBytes + k * size % kCellBytes];
        float& value = values[column * depth + k];
        if (is_float(encoding)) {
          const float* whole = &normal[column * depth + k];
          std::memcpy(at, reinterpret_cast<const char*>(whole + 1) - size, size);
          std::memcpy(reinterpret_cast<char*>(&value + 1) - size, at, size);
        } else if (encoding == Encoding::kInt4) {
          const int index = random() % 16;
          value = levels[index] - 128;
          *at |= index << (k & 4);
        } else {
          // The first columns are all extremes, which would saturate a 16-bit sum.
          value = column == 0 ? 127 : column == 1 ? -128 : int(random() % 256) - 128;
          *at = uint8_t(value + 128);
        }
      }
    }
  }

  std::vector<uint8_t> bytes;
  uint8_t levels[16];
  std::vector<float> values;
};

// What the weights should multiply, and how far each value may be from it on the kernels.
struct Input {
  std::vector<double> values, errors;
};

Input reference_input(const LinearArgs& args, const float* row) {
  std::vector<double> x(row, row + args.width);
  if (args.norm) {
    double squares = 0;
    for (const double value : x) squares += value * value;
    for (int k = 0; k < args.width; ++k) {
      x[k] *= args.norm[k] / std::sqrt(squares / args.width + kEpsilon);
    }
  }
  x.resize(args.depth);
  Input input{x, std::vector<double>(args.depth, 1e-5)};
  if (args.encoding == Encoding::kBf16) {  // the tiles keep 16 bits of each
    for (int k = 0; k < args.depth; ++k) input.errors[k] = std::max(1e-5, std::abs(x[k]) / 65536);
  }
  if (is_float(args.encoding)) return input;
  for (int k = 0; k < args.width && args.source_scales; ++k) x[k] *= args.source_scales[k];
  for (int k = 0; k < args.depth; ++k) {
    input.values[k] = 0;
    for (int j = 0; j < args.rotation; ++j) {
      input.values[k] += x[k - k % args.rotation + j] * (__builtin_parity(j & k) ? -1 : 1);
    }
  }
  for (int start = 0; start < args.depth; start += args.scale_group) {
    double step = 1e-30;
    for (int k = start; k < start + args.scale_group; ++k) {
      step = std::max(step, std::abs(input.values[k]) / 127);
    }
    for (int k = start; k < start + args.scale_group; ++k) {
      const double exact = input.values[k] / step, rounded = std::round(exact);
      // Only a value next to a tie may round the other way.
      input.errors[k] = step * (std::abs(exact - rounded) > 0.499 ? 1.001 : 1e-4);
      input.values[k] = rounded * step;
    }
  }
  return input;
}

void check_row(const LinearArgs& args, const Weights& weights, const float* source,
               const float* before, const float* after) {
  const Input input = reference_input(args, source);
  double sums[kColumns] = {}, errors[kColumns] = {};
  for (int c = 0; c < kColumns; ++c) {
    for (int k = 0; k < args.depth; ++k) {
      const double weight =
          weights.values[c * args.depth + k] * (args.column_scales ? args.column_scales[c] : 1);
      sums[c] += weight * input.values[k];
      errors[c] += std::abs(weight) * input.errors[k];
    }
    sums[c] += args.bias[c];
    errors[c] += 1e-5;
  }
  for (int c = 0; c < kColumns && args.output != Output::kGated; ++c) {
    const double kept = args.output == Output::kAdd ? before[c] : 0;
    const double scaled = sums[c] * args.scale;
    const double result = args.cap ? args.cap * std::tanh(scaled / args.cap) : scaled;
    expect_near(after[c], kept + result, errors[c] + 1e-5 * args.cap, "linear");
  }
  for (int c = 0; c < kColumns / 2 && args.output == Output::kGated; ++c) {
    const int gate = c / 16 * kPanelColumns + c % 16, up = gate + 16;
    expect_near(after[c], reference_gated(args.activation, sums[gate], sums[up]),
                1.2 * errors[gate] * (std::abs(sums[up]) + errors[up] + 1) +
                    errors[up] * (std::abs(sums[gate]) + 1),
                "gated");
  }
}

void check(const Kernels& kernels, const Case& test, std::mt19937& random) {
  const int depth = round_up(test.width, kBlockDepth);
  const Weights weights(test.encoding, depth, random);
  const std::vector<float> norm = random_floats(test.width, random);
  const std::vector<float> source_scales = random_floats(test.width, random);
  const std::vector<float> bias = random_floats(kColumns, random);
  std::vector<float> scales = random_floats(kColumns, random);
  for (float& scale : scales) scale *= 1e-4f;
  Rows source(test.rows, test.width, random);
  // Rotation turns this row into equal values, so all of them round to 127.
  for (int k = 0; k < test.width; ++k) source.at(0, k) = k % std::max(test.rotation, 1) == 0;
  Rows before(test.rows, test.output == Output::kGated ? kColumns / 2 : kColumns, random);
  Rows together = before, alone = before;

  LinearArgs args{source.matrix(),
                  together.matrix(),
                  test.output,
                  test.width,
                  test.normed ? norm.data() : nullptr,
                  kEpsilon,
                  test.encoding,
                  weights.bytes.data(),
                  kPanels,
                  depth,
                  bias.data(),
                  is_float(test.encoding) ? nullptr : scales.data(),
                  test.rows % 4 ? nullptr : source_scales.data(),
                  weights.levels,
                  test.rotation,
                  test.scale_group,
                  some_activation(test.rows / 3),
                  test.rows % 5 ? 1 : 0.25f,
                  test.rows % 4 == 1 ? 2.0f : 0};
  Threads many(kernels, 3), one(kernels, 1);
  Step step{std::vector<Token>(test.rows), {}};
  Linear(args).run(many, step);
  step.tokens.resize(1);
  for (int row = 0; row < test.rows; ++row) {
    check_row(args, weights, &source.at(row, 0), &before.at(row, 0), &together.at(row, 0));
    args.source = source.matrix(row);
    args.target = alone.matrix(row);
    Linear(args).run(one, step);
  }
  expect(together.values == alone.values, "a row's result depends on its batch");

  for (const float poison : {NAN, INFINITY}) {
    args.source.data[test.width - 1] = poison;
    Linear(args).run(one, step);
    expect(!std::isfinite(args.target.data[0]), "a value that is not finite was lost");
  }
}

// A matrix in strips of bf16, and what it stands for.
struct Strips {
  Strips(int columns, int depth, std::mt19937& random)
      : depth(depth),
        values(random_floats(size_t(columns) * depth, random)),
        cells(values.size() / 2) {
    for (int column = 0; column < columns; ++column) {
      for (int k = 0; k < depth; ++k) {
        float& value = values[column * depth + k];
        uint32_t bits;
        std::memcpy(&bits, &value, sizeof bits);
        bits &= 0xffff0000;
        std::memcpy(&value, &bits, sizeof bits);
        const int line = (column / kStripColumns * depth + k) / 2;
        cells[line * kStripColumns + column % kStripColumns] |= k % 2 ? bits : bits >> 16;
      }
    }
  }

  double times(int column, const double* input) const {
    return std::inner_product(input, input + depth, &values[column * depth], 0.0);
  }

  int depth;
  std::vector<float> values;
  std::vector<uint32_t> cells;
};

// Rows of two adapters and of the base, in runs of every length.
void check_adapters(const Kernels& kernels, Encoding encoding, std::mt19937& random) {
  constexpr int kRows = 31, kWidth = 100, kDepth = 128, kRanks[] = {16, 48}, kWindows[] = {6, 32};
  constexpr uint16_t kStarts[2 * kPanels] = {0, 0, 3, 10, 1, 8};
  const Weights weights(encoding, kDepth, random);
  const std::vector<float> norm = random_floats(kWidth, random), scales(kColumns, 1e-3f);
  std::vector<Strips> downs, ups;
  LowRank factors[2];
  for (int i = 0; i < 2; ++i) {
    const uint32_t* down = downs.emplace_back(kRanks[i], kDepth, random).cells.data();
    const uint32_t* up = ups.emplace_back(kColumns, kWindows[i], random).cells.data();
    factors[i] = {down, up, kStarts, kRanks[i], kDepth, 2 * kPanels, kWindows[i]};
  }
  const Adapter adapters[] = {{&factors[0], 1}, {&factors[1], 1}};
  const auto kind = [](int row) { return int(std::sqrt(2 * row)) % 3; };

  Rows source(kRows, kWidth, random), plain(kRows, kColumns, random);
  Rows together = plain, alone = plain;
  LinearArgs args{source.matrix(),
                  plain.matrix(),
                  Output::kStore,
                  kWidth,
                  norm.data(),
                  kEpsilon,
                  encoding,
                  weights.bytes.data(),
                  kPanels,
                  kDepth,
                  nullptr,
                  scales.data(),
                  nullptr,
                  weights.levels,
                  64,
                  64};
  args.place = 0;
  Threads many(kernels, 3), one(kernels, 1);
  Step step{std::vector<Token>(kRows), {}};
  Linear(args).run(many, step);
  for (int row = 0; row < kRows; ++row) {
    step.tokens[row].adapter = kind(row) < 2 ? &adapters[kind(row)] : nullptr;
  }
  args.target = together.matrix();
  Linear(args).run(many, step);

  LinearArgs unrounded = args;
  unrounded.encoding = Encoding::kF32;
  for (int row = 0; row < kRows; ++row) {
    const Input input = reference_input(unrounded, &source.at(row, 0));
    const int own = kind(row);
    std::vector<double> reduced;
    for (int r = 0; own < 2 && r < kRanks[own]; ++r) {
      reduced.push_back(downs[own].times(r, input.values.data()));
    }
    for (int c = 0; c < kColumns; ++c) {
      const double change = own < 2 ? ups[own].times(c, &reduced[kStarts[c / kStripColumns]]) : 0;
      expect_near(together.at(row, c), plain.at(row, c) + change, own < 2 ? 1e-3 : 0, "adapter");
    }
    args.source = source.matrix(row);
    args.target = alone.matrix(row);
    Step single{{step.tokens[row]}, {}};
    Linear(args).run(one, single);
  }
  expect(together.values == alone.values, "a row's result depends on its neighbours' adapters");
}

// Each panel of the weights is one expert. What a plain product gives for it is the reference.
void check_experts(const Kernels& kernels, Encoding encoding, int rows, bool source_per_choice,
                   std::mt19937& random) {
  constexpr int kDepth = 128, kChosen = 2, kExperts = kPanels + 1;  // the first is not here
  const Weights weights(encoding, kDepth, random);
  const std::vector<float> bias = random_floats(kColumns, random);
  const std::vector<float> scales = random_floats(kColumns, random);
  Rows scores(rows, kExperts, random),
      source(rows * (source_per_choice ? kChosen : 1), kDepth, random);
  Rows plain(source.rows, kColumns, random), results(rows * kChosen, kPanelColumns, random);
  Rows before = results, total(rows, kPanelColumns, random), blended = total;
  std::vector<int32_t> chosen(rows * kChosen);
  std::vector<float> shares(rows * kChosen);
  const Choices choices{chosen.data(), shares.data(), rows, kChosen};
  LinearArgs args{source.matrix(),
                  plain.matrix(),
                  Output::kStore,
                  kDepth,
                  nullptr,
                  0,
                  encoding,
                  weights.bytes.data(),
                  kPanels,
                  kDepth,
                  bias.data(),
                  scales.data(),
                  nullptr,
                  weights.levels,
                  64,
                  64};
  Threads threads(kernels, 3);
  Step step{std::vector<Token>(source.rows), {}};
  Linear(args).run(threads, step);

  step.tokens.resize(rows);
  args.target = results.matrix();
  args.panels = 1;
  Route({scores.matrix(), kExperts, choices, true, nullptr}).run(threads, step);
  Linear(args, Stack{choices, 1, kPanels, source_per_choice}).run(threads, step);
  Blend({results.matrix(), blended.matrix(), kPanelColumns, choices, true, 0.5f})
      .run(threads, step);

  for (int row = 0; row < rows; ++row) {
    std::vector<float> ranked(&scores.at(row, 0), &scores.at(row, 0) + kExperts);
    std::sort(ranked.rbegin(), ranked.rend());
    for (int place = 0; place < kChosen; ++place) {
      const int choice = row * kChosen + place, expert = chosen[choice];
      expect(scores.at(row, expert) == ranked[place], "the wrong expert was chosen");
      const double share = sigmoid(ranked[place] - ranked[1 - place]);
      for (int c = 0; c < kPanelColumns; ++c) {
        const float expected =
            expert ? plain.at(source_per_choice ? choice : row, (expert - 1) * kPanelColumns + c)
                   : before.at(choice, c);
        expect(results.at(choice, c) == expected, "an expert's result depends on its batch");
        total.at(row, c) += 0.5 * share * expected;
      }
    }
    for (int c = 0; c < kPanelColumns; ++c) {
      expect_near(blended.at(row, c), total.at(row, c), 1e-2, "blend");
    }
  }
}

}  // namespace

void test_linear_on_tiles(const Kernels& kernels) {
  std::mt19937 random(2);
  for (const Encoding encoding : {Encoding::kInt4, Encoding::kInt8, Encoding::kBf16}) {
    for (const int rows : {3, 5, 12, 13, 24, 25, 41}) {
      check(kernels, {encoding, Output(rows % 3), rows, 190, 64, rows % 2 ? 192 : 64, true},
            random);
    }
    check_experts(kernels, encoding, 30, false, random);
    check_adapters(kernels, encoding, random);
  }
}

void test_linear(const Kernels& kernels) {
  std::mt19937 random(1);
  for (const Encoding encoding :
       {Encoding::kInt4, Encoding::kInt8, Encoding::kBf16, Encoding::kF32}) {
    for (int rows = 1; rows <= kTileRows + 1; ++rows) {
      check(kernels, {encoding, Output(rows % 3), rows, 192, 64, rows % 2 ? 192 : 64, rows > 6},
            random);
    }
    check(kernels, {encoding, Output::kAdd, 29, 100, 128, 64, true}, random);
    check(kernels, {encoding, Output::kGated, 5, 512, 256, 128, false}, random);
    check(kernels, {encoding, Output::kStore, 75, 8192, 64, 8192, false}, random);
    check_adapters(kernels, encoding, random);
    for (const int rows : {1, 4, 50}) {
      for (const bool per_choice : {false, true})
        check_experts(kernels, encoding, rows, per_choice, random);
    }
  }
}

}  // namespace paddock
