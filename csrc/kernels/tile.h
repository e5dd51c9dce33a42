// The inner loop of every product: a few rows times a slice of a panel, summed in registers.

constexpr int kSliceColumns = kSliceVectors * kLanes;

// Far enough to cover memory latency when one tile streams the weights.
constexpr int kStreamAheadBytes = 8192;

PADDOCK_INLINE void prefetch(const void* from, int bytes) {
  for (int at = 0; at < bytes; at += 64)
    __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
}

// Reads ahead of a tile. Spreading the next panel's reads over all the tiles that use this one
// keeps memory and arithmetic busy together.
struct Prefetcher {
  uintptr_t next;
  int step;  // bytes for each line that a tile multiplies

  // `rows` will each pass over the panel once, in the slices of `for_each_slice`.
  Prefetcher(const void* from, int rows)
      : next(reinterpret_cast<uintptr_t>(from)),
        step(divide_up(kLineBytes, divide_up(rows, kSliceRows) * (kPanelColumns / kSliceColumns))) {
  }

  PADDOCK_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    if constexpr (kSliceColumns == kPanelColumns) {
      __builtin_prefetch(reinterpret_cast<const void*>(next + 64), 0, 2);
    }
    next += step;
  }
};

template <int kCount>
struct RowCount {
  static constexpr int value = kCount;
};

template <int kMost = kSliceRows, class Visit>
PADDOCK_INLINE void with_row_count(int rows, Visit visit) {
  if (rows >= kMost) return visit(RowCount<kMost>{});
  if constexpr (kMost > 1) with_row_count<kMost - 1>(rows, visit);
}

// Cuts `rows` by 32 columns into the slices that fit the registers.
template <class Visit>
PADDOCK_INLINE void for_each_slice(int rows, Visit visit) {
  for (int row = 0; row < rows; row += kSliceRows) {
    for (int column = 0; column < kPanelColumns; column += kSliceColumns) {
      with_row_count(rows - row, [&](auto count) { visit(count, row, column); });
    }
  }
}

template <class Vector, int kRows>
struct Slice {
  Vector sums[kRows][kSliceVectors];

  // Calls `visit(sum, row, column)`.
  template <class Visit>
  PADDOCK_INLINE void each(Visit visit) {
    PADDOCK_UNROLL for (int row = 0; row < kRows; ++row) {
      PADDOCK_UNROLL for (int v = 0; v < kSliceVectors; ++v) visit(sums[row][v], row, v * kLanes);
    }
  }

  // `dot(sum, cells, input)` adds the products of a vector of cells with a row's `Dot::Input`.
  template <int kRowBytes, class Dot, class Input = typename Dot::Input>
  PADDOCK_INLINE void accumulate(const uint8_t* rows, const uint8_t* panel, int lines,
                                 Prefetcher& prefetcher, Dot dot) {
    for (int line = 0; line < lines; ++line, rows += sizeof(Input), panel += kLineBytes) {
      prefetcher.advance();
      Ints cells[kSliceVectors];
      PADDOCK_UNROLL for (int v = 0; v < kSliceVectors; ++v) {
        cells[v] = load<Ints>(panel + v * sizeof(Ints));
      }
      PADDOCK_UNROLL for (int row = 0; row < kRows; ++row) {
        const Input input = load<Input>(rows + row * kRowBytes);
        PADDOCK_UNROLL for (int v = 0; v < kSliceVectors; ++v) {
          sums[row][v] = dot(sums[row][v], cells[v], input);
        }
      }
    }
  }
};

template <class Value>
struct Pair {
  Value first, second;
};

struct DotInt4 {
  using Input = Pair<int32_t>;
  Ints levels;

  explicit DotInt4(const LinearArgs& args) {
    for (size_t at = 0; at < sizeof levels; at += 16) {
      __builtin_memcpy(reinterpret_cast<char*>(&levels) + at, args.levels, 16);
    }
  }

  // The compiler looks each cell up once for all the rows.
  PADDOCK_INLINE Ints operator()(Ints sum, Ints cells, Input input) const {
    sum = dot_int8(sum, look_up(levels, (Words)cells & 0x0f0f0f0f), splat(input.first));
    return dot_int8(sum, look_up(levels, (Words)cells >> 4 & 0x0f0f0f0f), splat(input.second));
  }
};

struct DotInt8 {
  using Input = int32_t;
  explicit DotInt8(const LinearArgs&) {}

  PADDOCK_INLINE Ints operator()(Ints sum, Ints cells, Input input) const {
    return dot_int8(sum, cells, splat(input));
  }
};

struct DotInt16 {
  using Input = int32_t;

  PADDOCK_INLINE Ints operator()(Ints sum, Ints cells, Input input) const {
    return dot_int16(sum, cells, splat(input));
  }
};

struct DotBf16 {
  using Input = Pair<float>;

  PADDOCK_INLINE Floats operator()(Floats sum, Ints cells, Input input) const {
    sum = multiply_add((Floats)((Words)cells << 16), splat(input.first), sum);
    return multiply_add((Floats)((Words)cells & 0xffff0000), splat(input.second), sum);
  }
};

struct DotF32 {
  using Input = float;

  PADDOCK_INLINE Floats operator()(Floats sum, Ints cells, Input input) const {
    return multiply_add((Floats)cells, splat(input), sum);
  }
};
