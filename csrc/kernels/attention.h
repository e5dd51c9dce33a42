// A bundle of queries against one span of pages. Neighbouring tokens that point at the same page
// go through it as one matrix, so shared text is read from memory once for all its readers.

constexpr int kQueryStride = kMaxHeadDim + 32;  // an odd number of cache lines
constexpr int kOpeningBytes = 8192;             // of a span, asked for while its work is set up
constexpr int kPageVectors = kPageTokens / kLanes;

struct Queries {
  alignas(64) int16_t values[kBundleRows][kQueryStride];
  float scales[kBundleRows];
  float cap;  // on the scaled scores, which are exponents of 2
  int first_visible[kBundleRows], last_visible[kBundleRows];  // positions
};

// Consecutive queries that read the same page.
struct Visit {
  const uint8_t* page;
  int position, first_row, rows;
};

// The slots of a page that a query sees. The others may hold anything, NaN included.
template <bool kPartial>
struct Sight {
  int first, last;

  PADDOCK_INLINE Floats operator()(int slot, Floats value, float otherwise) const {
    if constexpr (!kPartial) return value;
    const Ints slots = lane_numbers() + slot;
    return ((slots >= first) & (slots <= last)) ? value : splat(otherwise);
  }
};

using TileScores = int32_t[kTileRows][kPageTokens];

struct TileWeights {
  alignas(64) int16_t values[kTileRows][kPageTokens];
  Fold::Factors factors[kTileRows];
};

// A page's unnormalised softmax for each query, as int16 weights for the page's int16 values. Each
// value's scale goes into the exponent, so the largest weight belongs to the largest contribution.
// The passes are separate so that the processor can overlap the rows' long chains of operations.
template <bool kPartial, bool kCapped>
PADDOCK_NOINLINE void weigh(const Queries& queries, const Visit tile, int head_dim,
                            const TileScores& scores, float* folds,
                            TileWeights& __restrict weights) {
  const auto& scales = *reinterpret_cast<const PageScales*>(tile.page + scales_offset(head_dim));
  const auto sight_of = [&](int row) {
    return Sight<kPartial>{queries.first_visible[tile.first_row + row] - tile.position,
                           queries.last_visible[tile.first_row + row] - tile.position};
  };
  Floats exponents[kTileRows][kPageVectors], shifts[kTileRows], sums[kTileRows];
  for (int row = 0; row < tile.rows; ++row) {
    const Floats query_scale = splat(queries.scales[tile.first_row + row]);
    Floats largest;
    PADDOCK_UNROLL for (int v = 0; v < kPageVectors; ++v) {
      const int i = v * kLanes;
      const Floats score = to_floats(load<Ints>(scores[row] + i)) * load<Floats>(scales.key + i);
      const Floats value_log2 = load<Floats>(scales.value_log2 + i);
      const Floats exponent = kCapped ? soft_cap(score * query_scale, queries.cap) + value_log2
                                      : multiply_add(score, query_scale, value_log2);
      exponents[row][v] = sight_of(row)(i, exponent, -1e30f);
      largest = v ? maximum(largest, exponents[row][v]) : exponents[row][v];
    }
    largest = reduce(largest, [](Floats a, Floats b) { return maximum(a, b); });
    shifts[row] = round_nearest(largest + (0.5f - kWeightBits));
  }
  for (int row = 0; row < tile.rows; ++row) {
    Floats sum{};
    PADDOCK_UNROLL for (int v = 0; v < kPageVectors; ++v) {
      const int i = v * kLanes;
      const Floats weight = exp2(exponents[row][v] - shifts[row]);
      sum = multiply_add(weight, sight_of(row)(i, load<Floats>(scales.value_inverse + i), 0), sum);
      store_int16(weights.values[row] + i, to_nearest_ints(weight));
    }
    sums[row] = sum;
  }
  for (int row = 0; row < tile.rows; ++row) {
    const Fold fold(folds, tile.first_row + row, head_dim);
    weights.factors[row] = fold.add_sums(shifts[row], sums[row]);
  }
}

template <int kRows, int kRowStride, class Finish>
PADDOCK_NOINLINE void multiply_int16(const int16_t* rows, const uint8_t* panel, int lines,
                                     RangePrefetcher& shared, Finish finish) {
  RangePrefetcher prefetcher = shared;
  Slice<Ints, kRows> slice{};
  slice.template accumulate<kRowStride * 2>(reinterpret_cast<const uint8_t*>(rows), panel, lines,
                                            prefetcher, DotInt16{});
  slice.each(finish);
  shared.next = prefetcher.next;
}

// A page's two products, for up to a tile of rows at a time. Only the first `slots` matter.
class PageOnVectors {
 public:
  PageOnVectors(const Visit& visit, const uint8_t* next_page, int head_dim)
      : page_(visit.page),
        head_dim_(head_dim),
        prefetcher_(next_page, scales_offset(head_dim), divide_up(visit.rows, kSliceRows)) {}

  PADDOCK_INLINE void score(const int16_t* queries, int rows, int slots, TileScores& scores) {
    const int padded = padded_head_dim(head_dim_);
    for (int slot = 0; slot < slots; slot += kPanelColumns) {
      for_each_slice(rows, [&](auto count, int row, int column) {
        int32_t* to = &scores[row][slot + column];
        multiply_int16<decltype(count)::value, kQueryStride>(
            queries + row * kQueryStride, page_ + slot * padded * 2 + column * kCellBytes,
            padded / 2, prefetcher_,
            [to](Ints& sum, int r, int c) { store(to + r * kPageTokens + c, sum); });
      });
    }
  }

  PADDOCK_INLINE void add_values(const TileWeights& weights, int rows, int slots, float* folds) {
    const uint8_t* values = page_ + values_offset(head_dim_);
    const int stride = fold_floats(head_dim_);
    for (int dim = 0; dim < padded_head_dim(head_dim_); dim += kPanelColumns) {
      for_each_slice(rows, [&](auto count, int row, int column) {
        float* to = Fold(folds, row, head_dim_).weighted + dim + column;
        const Fold::Factors* own = weights.factors + row;
        multiply_int16<decltype(count)::value, kPageTokens>(
            weights.values[row], values + dim * kPageTokens * 2 + column * kCellBytes,
            divide_up(slots, 2), prefetcher_, [to, own, stride](Ints& sum, int r, int c) {
              add_weighted(to + r * stride + c, to_floats(sum), own[r]);
            });
      });
    }
  }

 private:
  const uint8_t* page_;
  int head_dim_;
  RangePrefetcher prefetcher_;
};

template <class Page>
void attend_tile(const Queries& queries, const Visit& tile, int head_dim, Page& page,
                 float* folds) {
  int slots = 0;
  bool is_partial = false;
  for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
    slots = greater(slots, lesser(kPageTokens, queries.last_visible[row] + 1 - tile.position));
    is_partial |= queries.first_visible[row] > tile.position ||
                  queries.last_visible[row] < tile.position + kPageTokens - 1;
  }

  alignas(64) TileScores scores;
  if (slots <= kPanelColumns) __builtin_memset(scores, 0, tile.rows * sizeof scores[0]);
  page.score(queries.values[tile.first_row], tile.rows, slots, scores);

  TileWeights weights;
  const auto uncapped = is_partial ? weigh<true, false> : weigh<false, false>;
  (queries.cap ? weigh<true, true> : uncapped)(queries, tile, head_dim, scores, folds, weights);
  page.add_values(weights, tile.rows, slots, folds + tile.first_row * fold_floats(head_dim));
}

template <class Page>
void visit_page(const Queries& queries, const Visit& visit, const uint8_t* next_page, int head_dim,
                float* folds) {
  Page page(visit, next_page, head_dim);
  for (int row = 0; row < visit.rows; row += kTileRows) {
    const Visit tile{visit.page, visit.position, visit.first_row + row,
                     lesser(kTileRows, visit.rows - row)};
    attend_tile(queries, tile, head_dim, page, folds);
  }
}

void gather_queries(const AttendArgs& args, const Bundle& bundle, Queries& queries) {
  const int group = args.heads / args.kv_heads;
  queries.cap = args.cap * kLog2E;
  for (int row = 0; row < bundle.count * group; ++row) {
    const int token = bundle.first + row / group, head = bundle.kv_head * group + row % group;
    const float* query = args.qkv.data + token * args.qkv.stride + head * args.head_dim;
    queries.scales[row] =
        round_query_or_key(query, args.head_dim, queries.values[row]) * (args.scale * kLog2E);
    queries.last_visible[row] = bundle.tokens[token].position;
    queries.first_visible[row] = bundle.tokens[token].position - args.window + 1;
  }
}

// Returns how many there are.
int plan_visits(const AttendArgs& args, const Bundle& bundle, int span, Visit* visits) {
  const int group = args.heads / args.kv_heads;
  int count = 0;
  for (int index = span * kSpanPages; index < (span + 1) * kSpanPages; ++index) {
    const int position = index * kPageTokens;
    const uint8_t* previous = nullptr;
    for (int t = 0; t < bundle.count; ++t) {
      const Token& token = bundle.tokens[bundle.first + t];
      const int distance = token.position - position;
      const bool sees = distance >= 0 && distance - (kPageTokens - 1) < args.window;
      const uint8_t* page = sees ? head_page(args, token, index, bundle.kv_head) : nullptr;
      if (page && page != previous) visits[count++] = {page, position, t * group, 0};
      if (page) visits[count - 1].rows += group;
      previous = page;
    }
  }
  return count;
}

template <auto kVisitPage = visit_page<PageOnVectors>>
void attend_spans(const AttendArgs& args, const Bundle& bundle, int first_span, int end_span,
                  float* folds, float* scratch) {
  const auto prefetch_scales = [&](const uint8_t* page) {
    prefetch(page + scales_offset(args.head_dim), sizeof(PageScales));
  };
  Queries queries;
  for (int span = first_span; span < end_span; ++span) {
    Visit visits[kSpanPages * kBundleRows];
    const int count = plan_visits(args, bundle, span, visits);
    if (count) {
      prefetch(visits[0].page, kOpeningBytes);
      prefetch_scales(visits[0].page);
    }
    if (span == first_span) gather_queries(args, bundle, queries);
    float* own = span == first_span ? folds : scratch;
    for (int row = 0; row < bundle.count * (args.heads / args.kv_heads); ++row) {
      Fold(own, row, args.head_dim).clear();
    }
    for (int i = 0; i < count; ++i) {
      const uint8_t* next_page = visits[lesser(i + 1, count - 1)].page;
      prefetch_scales(next_page);
      kVisitPage(queries, visits[i], next_page, args.head_dim, own);
    }
    if (span != first_span) merge_folds(args, bundle, own, folds);
  }
}
