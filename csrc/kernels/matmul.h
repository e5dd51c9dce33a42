// Packed rows times one panel of weights. The panel is read from memory once, however many rows
// there are, so eight candidates cost about what one does.

// The part of a panel that starts at one of its columns.
struct Columns {
  const uint8_t* weights;
  const float* terms;  // [group][column], as int32: see `Winograd`
};

template <class Method, class Dot>
PADDOCK_NOINLINE void sum_column_terms(const LinearArgs& args, const uint8_t* panel, float* terms) {
  static constexpr uint8_t kZeros[Dot::kInputBytes]{};
  const Dot dot(args);
  const int lines = args.scale_group * sizeof(typename Method::Value) / Dot::kInputBytes;
  for (int start = 0; start < args.depth; start += args.scale_group, terms += kPanelColumns) {
    Ints sums[kPanelColumns / kLanes]{};
    for (int line = 0; line < lines; ++line) {
      PADDOCK_UNROLL for (Ints& sum : sums) {
        sum = dot(sum, load<Ints>(panel), kZeros);
        panel += sizeof(Ints);
      }
    }
    __builtin_memcpy(terms, sums, sizeof sums);
  }
}

template <int kRows, class Method, class Dot>
PADDOCK_NOINLINE void multiply_ints(const LinearArgs& args, const PackedRows& packed, int row,
                                    Columns columns, WeightPrefetcher& shared, float* out) {
  constexpr int kValueBytes = sizeof(typename Method::Value), kRowBytes = kBlockDepth * kValueBytes;
  constexpr int kLines = kRowBytes / Dot::kInputBytes;
  const Dot dot(args);
  const int groups = args.depth / args.scale_group, blocks = args.scale_group / kBlockDepth;
  const uint8_t* rows = packed.values + packed_offset(row, 0, args.depth) * kValueBytes;
  const float* scales = packed.scales + group_offset(row, 0, groups);
  const int32_t* corrections = packed.corrections + group_offset(row, 0, groups);
  WeightPrefetcher prefetcher = shared;
  Slice<Ints, kRows> slice;
  slice.each([&](Ints&, int r, int c) { store(out + r * kPanelColumns + c, Floats{}); });
  for (int group = 0; group < groups; ++group, scales += kTileRows, corrections += kTileRows) {
    slice.each([&](Ints& sum, int r, int c) {
      sum = splat(corrections[r]);
      if constexpr (Method::kHasColumnTerms) {
        sum = (Ints)((Words)sum - load<Words>(columns.terms + group * kPanelColumns + c));
      }
    });
    for (int block = 0; block < blocks; ++block) {
      slice.template accumulate<kRowBytes>(rows, columns.weights, kLines, prefetcher, dot);
      rows += kTileRows * kRowBytes;
      columns.weights += kLines * kLineBytes;
    }
    slice.each([&](Ints& sum, int r, int c) {
      float* at = out + r * kPanelColumns + c;
      store(at, multiply_add(to_floats(sum), splat(scales[r]), load<Floats>(at)));
    });
  }
  shared.next = prefetcher.next;
}

template <int kRows, class Dot>
PADDOCK_NOINLINE void multiply_floats(const LinearArgs& args, const PackedRows& packed, int row,
                                      Columns columns, WeightPrefetcher& shared, float* out) {
  constexpr int kRowBytes = kBlockDepth * sizeof(float);
  constexpr int kLines = kRowBytes / Dot::kInputBytes;
  const uint8_t* rows = packed.values + packed_offset(row, 0, args.depth) * sizeof(float);
  WeightPrefetcher prefetcher = shared;
  Slice<Floats, kRows> slice{};
  for (int block = 0; block < args.depth; block += kBlockDepth) {
    slice.template accumulate<kRowBytes>(rows, columns.weights, kLines, prefetcher, Dot{});
    rows += kTileRows * kRowBytes;
    columns.weights += kLines * kLineBytes;
  }
  slice.each([&](Floats& sum, int r, int c) { store(out + r * kPanelColumns + c, sum); });
  shared.next = prefetcher.next;
}

template <int kRows, class Method>
PADDOCK_INLINE auto multiplier(Encoding encoding) {
  if (encoding == Encoding::kInt4) return multiply_ints<kRows, Method, DotInt4<Method>>;
  if (encoding == Encoding::kInt8) return multiply_ints<kRows, Method, DotInt8<Method>>;
  return multiply_floats<kRows, DotBf16>;
}

template <class Method>
PADDOCK_INLINE void multiply_tile(const LinearArgs& args, const PackedRows& packed, int first,
                                  int rows, Columns panel, WeightPrefetcher& prefetcher,
                                  TileSums& sums) {
  const auto run = [&](auto multiply, int row, int column) {
    multiply(args, packed, first + row, {panel.weights + column * kCellBytes, panel.terms + column},
             prefetcher, &sums[row][column]);
  };
  if (args.encoding == Encoding::kF32) {
    return for_each_slice<kF32SliceRows>(rows, [&](auto count, int row, int column) {
      run(multiply_floats<decltype(count)::value, DotF32>, row, column);
    });
  }
  for_each_slice(rows, [&](auto count, int row, int column) {
    run(multiplier<decltype(count)::value, Method>(args.encoding), row, column);
  });
}

void write_tile(const LinearArgs& args, const TileSums& sums, const TileSums* changes, int panel,
                const int* targets, int rows) {
  const int first_column = panel * kPanelColumns;
  const float* scales = args.column_scales ? args.column_scales + first_column : nullptr;
  const float* bias = args.bias ? args.bias + first_column : nullptr;
  const Output output = args.output;
  const Matrix target = args.target;
  const Activation activation = args.activation;
  const float scale = args.scale, cap = args.cap;
  for (int row = 0; row < rows; ++row) {
    const auto result = [&](int column) {
      Floats value = load<Floats>(&sums[row][column]);
      if (scales) value *= load<Floats>(scales + column);
      if (changes) value += load<Floats>(&(*changes)[row][column]);
      return bias ? value + load<Floats>(bias + column) : value;
    };
    float* to = target.data + targets[row] * target.stride;
    if (output == Output::kGated) {
      constexpr int kHalf = kPanelColumns / 2;
      for (int c = 0; c < kHalf; c += kLanes) {
        store(to + panel * kHalf + c, gated(activation, result(c), result(kHalf + c)));
      }
      continue;
    }
    for (int c = 0; c < kPanelColumns; c += kLanes) {
      float* at = to + first_column + c;
      const Floats value = cap ? soft_cap(result(c) * scale, cap) : result(c) * scale;
      store(at, output == Output::kAdd ? load<Floats>(at) + value : value);
    }
  }
}

PADDOCK_INLINE void finish_tile(const LinearArgs& args, const PackedRows& packed,
                                const TileSums& sums, int panel, int first, int rows) {
  alignas(64) TileSums changes;
  const bool is_adapted = packed.reduced.factors;
  if (is_adapted) expand_rows(packed.reduced, panel, first, rows, changes);
  write_tile(args, sums, is_adapted ? &changes : nullptr, panel, packed.targets + first, rows);
}

// `first_row` starts a tile.
template <class Method>
void multiply_panel(const LinearArgs& args, const PackedRows& packed, int panel, int first_row,
                    int rows, float* terms) {
  const size_t panel_bytes = size_t(args.depth) * kPanelColumns * int(args.encoding) / 8;
  const uint8_t* weights = args.weights + panel * panel_bytes;
  const int slices = divide_up(rows, args.encoding == Encoding::kF32 ? kF32SliceRows : kSliceRows);
  WeightPrefetcher prefetcher(weights + panel_bytes, panel_bytes, slices);
  if (args.column_scales) prefetch(args.column_scales + panel * kPanelColumns, kLineBytes);
  const int columns = args.output == Output::kGated ? kPanelColumns / 2 : kPanelColumns;
  if constexpr (Method::kHasColumnTerms) {
    if (args.encoding == Encoding::kInt4) {
      sum_column_terms<Method, DotInt4<Method>>(args, weights, terms);
    } else if (args.encoding == Encoding::kInt8) {
      sum_column_terms<Method, DotInt8<Method>>(args, weights, terms);
    }
  }

  for (int tile = first_row; tile < first_row + rows; tile += kTileRows) {
    const int tile_rows = lesser(kTileRows, first_row + rows - tile);
    for (int row = tile; row < tile + tile_rows; ++row) {
      const float* to =
          args.target.data + packed.targets[row] * args.target.stride + panel * columns;
      for (int column = 0; column < columns; column += 16) __builtin_prefetch(to + column, 1);
    }
    if (packed.reduced.factors) prefetch_up(packed.reduced, panel, tile, tile_rows);
    alignas(64) TileSums sums;
    multiply_tile<Method>(args, packed, tile, tile_rows, {weights, terms}, prefetcher, sums);
    finish_tile(args, packed, sums, panel, tile, tile_rows);
  }
}
