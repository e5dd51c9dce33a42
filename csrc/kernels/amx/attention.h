// Attention's products on the tile registers, which cannot multiply int16. Each value is split
// into a signed high byte and an unsigned low one:
//
//   a b = 65536 ah bh + 256 (ah bl + al bh) + al bl
//
// That is exact, so the results have the bits of `PageOnVectors`'s.

// Splitting a page costs about what a few rows do on the vector units.
constexpr int kLeastRowsForTiles = 2 * kTileRows;
constexpr int kMaxTiledHeadDim = 256;  // a split page is on the stack
static_assert(kPageTokens == kBlockDepth);

// A block of 64 values along the summed dimension: of one row, or of each column of a panel. A cell
// takes two values from the block's first half and two from its second, in rows and panels alike.
template <int kBytes>
struct alignas(64) SplitBlock {
  uint8_t low[kBytes], high[kBytes];

  PADDOCK_INLINE void fill(const void* values, bool has_second_half = true) {
    const uint8_t* from = static_cast<const uint8_t*>(values);
    for (int at = 0; at < kBytes; at += sizeof(Words)) {
      const Words first = load<Words>(from + at);
      const Words second = has_second_half ? load<Words>(from + kBytes + at) : Words{};
      store(low + at, (first & 0x00ff00ff) | (second << 8 & 0xff00ff00));
      store(high + at, (first >> 8 & 0x00ff00ff) | (second & 0xff00ff00));
    }
  }
};

using SplitRow = SplitBlock<kBlockDepth>;
using SplitPanel = SplitBlock<kBlockDepth * kPanelColumns>;

// Calls `finish(sum, row, column)`. `left` is [block][row], and has a whole tile of rows.
template <class Unit, class Finish>
PADDOCK_INLINE void multiply_split(const SplitRow* left, int rows, const SplitPanel* right,
                                   int blocks, Finish finish) {
  alignas(64) uint32_t parts[3][kTileRows][kPanelColumns];
  for (int column = 0; column < kPanelColumns; column += kPanelColumns / 2) {
    Unit::template zero<0>(), Unit::template zero<1>(), Unit::template zero<2>();
    for (int block = 0; block < blocks; ++block) {
      if (column == 0 || blocks > 1) {
        Unit::template load<4>(left[block * kTileRows].high, sizeof(SplitRow));
        Unit::template load<5>(left[block * kTileRows].low, sizeof(SplitRow));
      }
      Unit::template load<6>(right[block].high + column * kCellBytes, kLineBytes);
      Unit::template dot<Cells::kSigned, 0, 4, 6>();
      Unit::template dot<Cells::kUnsignedBySigned, 1, 5, 6>();
      Unit::template load<7>(right[block].low + column * kCellBytes, kLineBytes);
      Unit::template dot<Cells::kSignedByUnsigned, 1, 4, 7>();
      Unit::template dot<Cells::kUnsigned, 2, 5, 7>();
    }
    Unit::template store<0>(&parts[0][0][column], kLineBytes);
    Unit::template store<1>(&parts[1][0][column], kLineBytes);
    Unit::template store<2>(&parts[2][0][column], kLineBytes);
  }
  for (int row = 0; row < rows; ++row) {
    for (int c = 0; c < kPanelColumns; c += kLanes) {
      const auto part = [&](int index) { return load<Words>(&parts[index][row][c]); };
      finish((Ints)((part(0) << 16) + (part(1) << 8) + part(2)), row, c);
    }
  }
}

// As `PageOnVectors`. The page is split once, for all its readers.
template <class Unit>
class PageOnTiles {
 public:
  PageOnTiles(const Visit& visit, const uint8_t* next_page, int head_dim)
      : head_dim_(head_dim),
        padded_(padded_head_dim(head_dim)),
        blocks_(divide_up(padded_, kBlockDepth)),
        ahead_(reinterpret_cast<uintptr_t>(next_page)),
        step_(round_up(scales_offset(head_dim) / divide_up(visit.rows, kTileRows), 64)) {
    for (int panel = 0; panel < kPageTokens / kPanelColumns; ++panel) {
      const uint8_t* keys = visit.page + panel * kPanelColumns * padded_ * 2;
      for (int block = 0; block < blocks_; ++block) {
        keys_[panel][block].fill(keys + block * sizeof(SplitPanel), is_whole(block));
      }
    }
    for (int panel = 0; panel < padded_ / kPanelColumns; ++panel) {
      values_[panel].fill(visit.page + values_offset(head_dim) + panel * sizeof(SplitPanel));
    }
  }

  PADDOCK_INLINE void score(const int16_t* queries, int rows, int slots, TileScores& scores) {
    prefetch(reinterpret_cast<const void*>(ahead_), step_);
    ahead_ += step_;
    for (int row = 0; row < rows; ++row) {
      for (int block = 0; block < blocks_; ++block) {
        const int16_t* query = queries + row * kQueryStride + block * kBlockDepth;
        rows_[block * kTileRows + row].fill(query, is_whole(block));
      }
    }
    for (int slot = 0; slot < slots; slot += kPanelColumns) {
      multiply_split<Unit>(rows_, rows, keys_[slot / kPanelColumns], blocks_,
                           [&](Ints sum, int r, int c) { store(&scores[r][slot + c], sum); });
    }
  }

  // Slots that no row sees have weights of zero.
  PADDOCK_INLINE void add_values(const TileWeights& weights, int rows, int, float* folds) {
    for (int row = 0; row < rows; ++row) rows_[row].fill(weights.values[row]);
    const int stride = fold_floats(head_dim_);
    for (int dim = 0; dim < padded_; dim += kPanelColumns) {
      float* to = Fold(folds, 0, head_dim_).weighted + dim;
      multiply_split<Unit>(rows_, rows, &values_[dim / kPanelColumns], 1,
                           [&](Ints sum, int r, int c) {
                             add_weighted(to + r * stride + c, to_floats(sum), weights.factors[r]);
                           });
    }
  }

 private:
  static constexpr int kMaxBlocks = kMaxTiledHeadDim / kBlockDepth;

  bool is_whole(int block) const { return (block + 1) * kBlockDepth <= padded_; }

  int head_dim_, padded_, blocks_;
  uintptr_t ahead_;  // in the next page
  int step_;
  TilesInUse<Unit> in_use_;
  SplitRow rows_[kMaxBlocks * kTileRows];
  SplitPanel keys_[kPageTokens / kPanelColumns][kMaxBlocks];
  SplitPanel values_[kMaxTiledHeadDim / kPanelColumns];
};

template <class Unit>
void visit_page_on_tiles(const Queries& queries, const Visit& visit, const uint8_t* next_page,
                         int head_dim, float* folds) {
  const bool repays = visit.rows >= kLeastRowsForTiles && head_dim <= kMaxTiledHeadDim;
  const auto visit_it = repays ? visit_page<PageOnTiles<Unit>> : visit_page<PageOnVectors>;
  visit_it(queries, visit, next_page, head_dim, folds);
}
