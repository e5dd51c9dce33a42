// A linear layer's products on the tile registers. Half a panel is a right-hand tile as it lies,
// and a block of packed rows is a left-hand one.

// The unit takes the weights as they are stored, which is plus 128.
struct Unsigned : Direct {
  static PADDOCK_INLINE Words row_terms(Words values) { return values * 128; }
};

// Each line of 4-bit cells becomes two of 8-bit ones.
inline void widen_panel(const LinearArgs& args, const uint8_t* panel, uint8_t* wide) {
  const Ints levels = DotInt4<Direct>(args).levels;
  for (int k = 0; k < args.depth; k += 8, panel += kLineBytes, wide += 2 * kLineBytes) {
    for (int at = 0; at < kLineBytes; at += sizeof(Words)) {
      const Words cells = load<Words>(panel + at);
      store(wide + at, look_up(levels, cells & 0x0f0f0f0f));
      store(wide + kLineBytes + at, look_up(levels, cells >> 4 & 0x0f0f0f0f));
    }
  }
}

// The unit multiplies bf16 by bf16, which would cost the source most of its precision. So each
// value becomes the sum of two, and keeps 16 bits. A block holds the large parts, then the small.
inline void pack_in_two_parts(const LinearArgs& args, int row, const PackedRows& packed,
                              int packed_row, float* values) {
  read_source(args, row, values);
  for (int block = 0; block < args.depth; block += kBlockDepth) {
    auto* to = reinterpret_cast<int16_t*>(packed.values) +
               2 * packed_offset(packed_row, block, args.depth);
    for (int i = 0; i < kBlockDepth; i += kLanes) {
      const Floats whole = load<Floats>(values + block + i);
      const Floats rest = whole - (Floats)((Words)whole & 0xffff0000);
      store_int16(to + i, (Ints)whole >> 16);
      store_int16(to + kBlockDepth + i, (Ints)((Words)rest + 0x8000) >> 16);
    }
  }
}

// Sums up to two tiles of rows against a panel. Registers 0 to 3 hold the sums, 4 and 5 the rows,
// and 6 and 7 the weights.
template <class Unit>
class TileSummer {
 public:
  // While it works, it reads the next panel ahead. `rows` will each pass over this one once.
  TileSummer(const uint8_t* panel, size_t panel_bytes, int rows, int depth)
      : ahead_(reinterpret_cast<uintptr_t>(panel) + panel_bytes),
        step_(round_up(
            divide_up(int(panel_bytes), divide_up(rows, 2 * kTileRows) * (depth / kBlockDepth)),
            64)),
        depth_(depth) {}

  // From `start` to `end` along the depth.
  template <bool kTwo, class Sums>
  void sum_ints(const uint8_t* rows, const uint8_t* weights, int start, int end, Sums* sums) {
    clear<kTwo>();
    for (int k = start; k < end; k += kBlockDepth) {
      read_ahead();
      load_weights(weights + k * kPanelColumns);
      add<kTwo, Cells::kSignedByUnsigned>(rows + packed_offset(0, k, depth_), 1);
    }
    keep<kTwo>(sums);
  }

  template <bool kTwo>
  void sum_bf16(const uint8_t* rows, const uint8_t* weights, TileSums* sums) {
    clear<kTwo>();
    for (int block = 0; block < depth_; block += kBlockDepth) {
      read_ahead();
      const uint8_t* large = rows + packed_offset(0, block, depth_) * sizeof(float);
      for (int k = 0; k < kBlockDepth; k += kBlockDepth / 2) {
        load_weights(weights + (block + k) * kPanelColumns * 2);
        add<kTwo, Cells::kBf16>(large + 2 * k, sizeof(float));
        add<kTwo, Cells::kBf16>(large + 2 * (kBlockDepth + k), sizeof(float));
      }
    }
    keep<kTwo>(sums);
  }

 private:
  PADDOCK_INLINE void read_ahead() {
    prefetch(reinterpret_cast<const void*>(ahead_), step_);
    ahead_ += step_;
  }

  template <bool kTwo>
  static PADDOCK_INLINE void clear() {
    Unit::template zero<0>(), Unit::template zero<1>();
    if (kTwo) Unit::template zero<2>(), Unit::template zero<3>();
  }

  static PADDOCK_INLINE void load_weights(const uint8_t* lines) {
    Unit::template load<6>(lines, kLineBytes);
    Unit::template load<7>(lines + kLineBytes / 2, kLineBytes);
  }

  template <bool kTwo, Cells kCells>
  PADDOCK_INLINE void add(const uint8_t* rows, size_t value_bytes) const {
    Unit::template load<4>(rows, kBlockDepth * value_bytes);
    Unit::template dot<kCells, 0, 4, 6>(), Unit::template dot<kCells, 1, 4, 7>();
    if (!kTwo) return;
    const uint8_t* second = rows + packed_offset(kTileRows, 0, depth_) * value_bytes;
    Unit::template load<5>(second, kBlockDepth * value_bytes);
    Unit::template dot<kCells, 2, 5, 6>(), Unit::template dot<kCells, 3, 5, 7>();
  }

  template <bool kTwo, class Sums>
  static PADDOCK_INLINE void keep(Sums* sums) {
    Unit::template store<0>(&sums[0][0][0], kLineBytes);
    Unit::template store<1>(&sums[0][0][kPanelColumns / 2], kLineBytes);
    if (!kTwo) return;
    Unit::template store<2>(&sums[1][0][0], kLineBytes);
    Unit::template store<3>(&sums[1][0][kPanelColumns / 2], kLineBytes);
  }

  uintptr_t ahead_;
  int step_, depth_;
};

// The sums of each scale group are exact, so the results have the bits of `multiply_ints`.
template <class Unit>
void sum_groups(TileSummer<Unit>& summer, const LinearArgs& args, const PackedRows& packed,
                const uint8_t* weights, int first, int rows, TileSums* sums) {
  const uint8_t* values = packed.values + packed_offset(first, 0, args.depth);
  const int groups = args.depth / args.scale_group;
  for (int group = 0; group < groups; ++group) {
    const int start = group * args.scale_group, end = start + args.scale_group;
    alignas(64) int32_t whole[2][kTileRows][kPanelColumns];
    rows > kTileRows ? summer.template sum_ints<true>(values, weights, start, end, whole)
                     : summer.template sum_ints<false>(values, weights, start, end, whole);
    for (int row = 0; row < rows; ++row) {
      const size_t at = group_offset(first + row, group, groups);
      const int32_t* from = whole[row / kTileRows][row % kTileRows];
      float* to = sums[row / kTileRows][row % kTileRows];
      for (int c = 0; c < kPanelColumns; c += kLanes) {
        const Ints exact = (Ints)(load<Words>(from + c) + uint32_t(packed.corrections[at]));
        const Floats before = group ? load<Floats>(to + c) : Floats{};
        store(to + c, multiply_add(to_floats(exact), splat(packed.scales[at]), before));
      }
    }
  }
}

template <class Method>
void pack_row_for_tiles(const LinearArgs& args, int row, const PackedRows& packed, int packed_row,
                        float* values) {
  const auto pack = args.encoding == Encoding::kBf16 ? pack_in_two_parts : pack_row<Method>;
  pack(args, row, packed, packed_row, values);
}

// Fewer than `kLeastRows` wait for memory either way, so with integers they stay on the vector
// units. With bf16 those would give other bits, and a row's result must not depend on its batch.
template <class Unit, int kLeastRows>
void multiply_panel_on_tiles(const LinearArgs& args, const PackedRows& packed, int panel,
                             int first_row, int rows, float* scratch) {
  const bool is_bf16 = args.encoding == Encoding::kBf16;
  if (!is_bf16 && (is_float(args.encoding) || rows < kLeastRows)) {
    return multiply_panel<Direct>(args, packed, panel, first_row, rows, scratch);
  }
  const size_t panel_bytes = size_t(args.depth) * kPanelColumns * int(args.encoding) / 8;
  const uint8_t* weights = args.weights + panel * panel_bytes;
  TileSummer<Unit> summer(weights, panel_bytes, rows, args.depth);
  if (args.encoding == Encoding::kInt4) {
    widen_panel(args, weights, reinterpret_cast<uint8_t*>(scratch));
    weights = reinterpret_cast<uint8_t*>(scratch);
  }

  const TilesInUse<Unit> in_use;
  for (int first = first_row; first < first_row + rows; first += 2 * kTileRows) {
    const int count = lesser(2 * kTileRows, first_row + rows - first);
    alignas(64) TileSums sums[2];
    if (is_bf16) {
      const uint8_t* values = packed.values + packed_offset(first, 0, args.depth) * sizeof(float);
      count > kTileRows ? summer.template sum_bf16<true>(values, weights, sums)
                        : summer.template sum_bf16<false>(values, weights, sums);
    } else {
      sum_groups(summer, args, packed, weights, first, count, sums);
    }
    for (int row = 0; row < count; row += kTileRows) {
      finish_tile(args, packed, sums[row / kTileRows], panel, first + row,
                  lesser(kTileRows, count - row));
    }
  }
}
