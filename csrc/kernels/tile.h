// The inner loop of every product: a few rows times a slice of a panel, summed in registers.

// A product of f32 needs no temporaries, which leaves registers for more rows.
constexpr int kF32SliceRows = kSliceVectors == 2 ? greater(6, kSliceRows) : kSliceRows;

using TileSums = float[kTileRows][kPanelColumns];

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
template <int kMost = kSliceRows, class Visit>
PADDOCK_INLINE void for_each_slice(int rows, Visit visit) {
  for (int row = 0; row < rows; row += kMost) {
    for (int column = 0; column < kPanelColumns; column += kSliceColumns) {
      with_row_count<kMost>(rows - row, [&](auto count) { visit(count, row, column); });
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

  // `dot(sum, cells, input)` adds the products of a vector of cells with part of a row.
  template <int kRowBytes, class Prefetcher, class Dot>
  PADDOCK_INLINE void accumulate(const uint8_t* rows, const uint8_t* panel, int lines,
                                 Prefetcher& prefetcher, Dot dot) {
    if constexpr (kPasses == 1 && kRows == kSliceRows) {
      if (prefetcher.step <= kUnhurriedStep) {
        _Pragma("GCC unroll 4") for (int line = 0; line < lines; ++line) {
          request_line(prefetcher.next);
          prefetcher.next += prefetcher.step;
          add_line<kRowBytes>(rows + line * Dot::kInputBytes, panel + line * kLineBytes, dot);
        }
        return;
      }
    }
    for (int line = 0; line < lines; ++line, rows += Dot::kInputBytes, panel += kLineBytes) {
      prefetcher.advance();
      add_line<kRowBytes>(rows, panel, dot);
    }
  }

  template <int kRowBytes, class Dot>
  PADDOCK_INLINE void add_line(const uint8_t* rows, const uint8_t* line, Dot dot) {
    Ints cells[kSliceVectors];
    PADDOCK_UNROLL for (int v = 0; v < kSliceVectors; ++v) {
      cells[v] = load<Ints>(line + v * sizeof(Ints));
    }
    PADDOCK_UNROLL for (int row = 0; row < kRows; ++row) {
      PADDOCK_UNROLL for (int v = 0; v < kSliceVectors; ++v) {
        sums[row][v] = dot(sums[row][v], cells[v], rows + row * kRowBytes);
      }
    }
  }
};
