// The inner loop of every product: a few rows times a slice of a panel, summed in registers.

constexpr int kSliceColumns = kSliceVectors * kLanes;

// A product of f32 needs no temporaries, which leaves registers for more rows.
constexpr int kF32SliceRows = kSliceVectors == 2 ? greater(6, kSliceRows) : kSliceRows;

using TileSums = float[kTileRows][kPanelColumns];

// Far enough to cover memory latency when one tile streams the weights.
constexpr int kStreamAheadBytes = 8192;

PADDOCK_INLINE void prefetch(const void* from, int bytes) {
  for (int at = 0; at < bytes; at += 64)
    __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
}

// Reads ahead of a tile. Spreading the next panel's reads over all the tiles that use this one
// keeps memory and arithmetic busy together.
struct Prefetcher {
  static constexpr int kPasses = kPanelColumns / kSliceColumns;
  // With several passes the whole panel must be fetched early, so the order is free. Memory is
  // faster when it is read at a few places at once.
  static constexpr int kStreams = 4;

  uintptr_t next, end;
  int step;  // bytes for each line that a tile multiplies
  size_t stream_bytes;

  // `rows` will each pass over the panel once, in the slices of `for_each_slice`.
  Prefetcher(const void* from, size_t bytes, int rows, int slice_rows = kSliceRows)
      : next(reinterpret_cast<uintptr_t>(from)),
        end(next + bytes),
        step(divide_up(kLineBytes, divide_up(rows, slice_rows) * kPasses)),
        stream_bytes(bytes / kStreams) {}

  PADDOCK_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    if constexpr (kPasses == 1) {
      __builtin_prefetch(reinterpret_cast<const void*>(next + 64), 0, 2);
      next += step;
    } else {
      next += stream_bytes;
      next -= next < end ? 0 : kStreams * stream_bytes - step;
    }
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
  template <int kRowBytes, class Dot>
  PADDOCK_INLINE void accumulate(const uint8_t* rows, const uint8_t* panel, int lines,
                                 Prefetcher& prefetcher, Dot dot) {
    for (int line = 0; line < lines; ++line, rows += Dot::kInputBytes, panel += kLineBytes) {
      prefetcher.advance();
      Ints cells[kSliceVectors];
      PADDOCK_UNROLL for (int v = 0; v < kSliceVectors; ++v) {
        cells[v] = load<Ints>(panel + v * sizeof(Ints));
      }
      PADDOCK_UNROLL for (int row = 0; row < kRows; ++row) {
        PADDOCK_UNROLL for (int v = 0; v < kSliceVectors; ++v) {
          sums[row][v] = dot(sums[row][v], cells[v], rows + row * kRowBytes);
        }
      }
    }
  }
};
