// A bundle of queries against one span of pages. Neighbouring tokens that point at the same page
// go through it as one matrix, so shared text is read from memory once for all its readers.

constexpr int kQueryStride = kMaxHeadDim + 32;  // an odd number of cache lines
constexpr int kPageVectors = kPageTokens / kLanes;

struct Queries {
  alignas(64) int16_t values[kBundleRows][kQueryStride];
  float scales[kBundleRows];
  int first_visible[kBundleRows], last_visible[kBundleRows];  // positions
};

// Consecutive queries that read the same page.
struct Visit {
  const uint8_t* page;
  int position, first_row, rows;
};

// A page's unnormalised softmax for one query, as int16 weights for the page's int16 values. Each
// value's scale goes into the exponent, so the largest weight belongs to the largest contribution.
// Slots outside [first, last] may hold anything, NaN included.
template <bool kMasked>
PADDOCK_INLINE Fold::Factors weigh(const int32_t* scores, float query_scale,
                                   const PageScales& scales, int first, int last, int16_t* weights,
                                   const Fold& fold) {
  const auto visible = [&](int i, Floats value, float otherwise) {
    if constexpr (!kMasked) return value;
    const Ints slots = lane_numbers() + i;
    return (slots >= first) & (slots <= last) ? value : splat(otherwise);
  };
  Floats exponents[kPageVectors], largest;
  PADDOCK_UNROLL for (int v = 0; v < kPageVectors; ++v) {
    const int i = v * kLanes;
    const Floats score = to_floats(load<Ints>(scores + i)) * load<Floats>(scales.key + i);
    exponents[v] = visible(
        i, multiply_add(score, splat(query_scale), load<Floats>(scales.value_log2 + i)), -1e30f);
    largest = v ? maximum(largest, exponents[v]) : exponents[v];
  }
  largest = reduce(largest, [](Floats a, Floats b) { return maximum(a, b); });
  const Floats shift = round_nearest(largest + (0.5f - kWeightBits));
  Floats sums{};
  PADDOCK_UNROLL for (int v = 0; v < kPageVectors; ++v) {
    const int i = v * kLanes;
    const Floats weight = exp2(exponents[v] - shift);
    sums = multiply_add(weight, visible(i, load<Floats>(scales.value_inverse + i), 0), sums);
    store_int16(weights + i, to_nearest_ints(weight));
  }
  return fold.add_sums(shift, sums);
}

template <int kRows, int kRowStride, class Finish>
PADDOCK_NOINLINE void multiply_int16(const int16_t* rows, const uint8_t* panel, int lines,
                                     Prefetcher& shared, Finish finish) {
  Prefetcher prefetcher = shared;
  Slice<Ints, kRows> slice{};
  slice.template accumulate<kRowStride * 2>(reinterpret_cast<const uint8_t*>(rows), panel, lines,
                                            prefetcher, DotInt16{});
  slice.each(finish);
  shared = prefetcher;
}

void attend_tile(const Queries& queries, const Visit& tile, int head_dim, Prefetcher& prefetcher,
                 float* folds) {
  const int padded = padded_head_dim(head_dim), first_row = tile.first_row;
  int slots = 0;
  for (int row = first_row; row < first_row + tile.rows; ++row) {
    slots = greater(slots, lesser(kPageTokens, queries.last_visible[row] + 1 - tile.position));
  }

  alignas(64) int32_t scores[kTileRows][kPageTokens];
  if (slots <= kPanelColumns) __builtin_memset(scores, 0, tile.rows * sizeof scores[0]);
  for (int slot = 0; slot < slots; slot += kPanelColumns) {
    for_each_slice(tile.rows, [&](auto count, int row, int column) {
      int32_t* to = &scores[row][slot + column];
      multiply_int16<decltype(count)::value, kQueryStride>(
          queries.values[first_row + row], tile.page + slot * padded * 2 + column * kCellBytes,
          padded / 2, prefetcher,
          [to](Ints& sum, int r, int c) { store(to + r * kPageTokens + c, sum); });
    });
  }

  alignas(64) int16_t weights[kTileRows][kPageTokens];
  Fold::Factors factors[kTileRows];
  const auto& scales = *reinterpret_cast<const PageScales*>(tile.page + scales_offset(head_dim));
  for (int r = 0; r < tile.rows; ++r) {
    const int row = first_row + r;
    const int first = queries.first_visible[row] - tile.position;
    const int last = queries.last_visible[row] - tile.position;
    const Fold fold(folds, row, head_dim);
    const float scale = queries.scales[row];
    factors[r] = first <= 0 && last >= kPageTokens - 1
                     ? weigh<false>(scores[r], scale, scales, first, last, weights[r], fold)
                     : weigh<true>(scores[r], scale, scales, first, last, weights[r], fold);
  }

  const uint8_t* values = tile.page + values_offset(head_dim);
  const int stride = fold_floats(head_dim);
  for (int dim = 0; dim < padded; dim += kPanelColumns) {
    for_each_slice(tile.rows, [&](auto count, int row, int column) {
      float* to = Fold(folds, first_row + row, head_dim).weighted + dim + column;
      const Fold::Factors* own = factors + row;
      multiply_int16<decltype(count)::value, kPageTokens>(
          weights[row], values + dim * kPageTokens * 2 + column * kCellBytes, divide_up(slots, 2),
          prefetcher, [to, own, stride](Ints& sum, int r, int c) {
            add_weighted(to + r * stride + c, to_floats(sum), own[r]);
          });
    });
  }
}

void gather_queries(const AttendArgs& args, const Bundle& bundle, Queries& queries) {
  const int group = args.heads / args.kv_heads;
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
      const uint8_t* page = sees ? head_page(args, token.pages[index], bundle.kv_head) : nullptr;
      if (page && page != previous) visits[count++] = {page, position, t * group, 0};
      if (page) visits[count - 1].rows += group;
      previous = page;
    }
  }
  return count;
}

void attend_span(const AttendArgs& args, const Bundle& bundle, int span, float* folds) {
  Queries queries;
  gather_queries(args, bundle, queries);
  for (int row = 0; row < bundle.count * (args.heads / args.kv_heads); ++row) {
    Fold(folds, row, args.head_dim).clear();
  }
  Visit visits[kSpanPages * kBundleRows];
  const int count = plan_visits(args, bundle, span, visits);
  for (int i = 0; i < count; ++i) {
    const Visit& visit = visits[i];
    Prefetcher prefetcher(visits[lesser(i + 1, count - 1)].page, visit.rows);
    for (size_t at = 0; at < sizeof(PageScales); at += 64) {
      __builtin_prefetch(visit.page + scales_offset(args.head_dim) + at);
    }
    for (int row = 0; row < visit.rows; row += kTileRows) {
      const Visit tile{visit.page, visit.position, visit.first_row + row,
                       lesser(kTileRows, visit.rows - row)};
      attend_tile(queries, tile, args.head_dim, prefetcher, folds);
    }
  }
}
