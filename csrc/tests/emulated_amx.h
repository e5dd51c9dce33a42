// AMX's instructions in plain C++, so that kernels/amx is tested on any machine. It traps where
// the processor would: with no configuration, or on tiles whose shapes do not fit together.

struct EmulatedAmx {
  static inline thread_local const TileShapes* shapes = nullptr;
  static inline thread_local uint8_t tiles[8][16][64];

  static void configure(const TileShapes& given) {
    shapes = &given;
    if (given.palette != 1) __builtin_trap();
  }
  static void release() { shapes = nullptr; }

  template <int kTile>
  static void zero() {
    __builtin_memset(tiles[kTile], 0, 64 * shapes->rows[kTile]);
  }

  template <int kTile>
  static void load(const void* from, size_t stride) {
    for (int row = 0; row < shapes->rows[kTile]; ++row) {
      __builtin_memcpy(tiles[kTile][row], static_cast<const char*>(from) + row * stride,
                       shapes->row_bytes[kTile]);
    }
  }

  template <int kTile>
  static void store(void* to, size_t stride) {
    for (int row = 0; row < shapes->rows[kTile]; ++row) {
      __builtin_memcpy(static_cast<char*>(to) + row * stride, tiles[kTile][row],
                       shapes->row_bytes[kTile]);
    }
  }

  template <Cells kCells, int kSums, int kLeft, int kRight>
  static void dot() {
    static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
    const int rows = shapes->rows[kSums], lines = shapes->rows[kRight];
    if (rows != shapes->rows[kLeft] || shapes->row_bytes[kLeft] != 4 * lines ||
        shapes->row_bytes[kSums] != shapes->row_bytes[kRight]) {
      __builtin_trap();
    }
    for (int row = 0; row < rows; ++row) {
      for (int line = 0; line < lines; ++line) {
        for (int cell = 0; cell < shapes->row_bytes[kSums]; cell += 4) {
          add_cell<kCells>(&tiles[kSums][row][cell], &tiles[kLeft][row][4 * line],
                           &tiles[kRight][line][cell]);
        }
      }
    }
  }

  template <Cells kCells>
  static void add_cell(uint8_t* sum, const uint8_t* left, const uint8_t* right) {
    if constexpr (kCells == Cells::kBf16) {
      const auto value = [](const uint8_t* at) {
        const uint32_t bits = uint32_t(at[1]) << 24 | at[0] << 16;
        return paddock::load<float>(&bits);
      };
      paddock::store(sum, paddock::load<float>(sum) + value(left) * value(right) +
                              value(left + 2) * value(right + 2));
    } else {
      constexpr bool kLeftSigned = kCells == Cells::kSigned || kCells == Cells::kSignedByUnsigned;
      constexpr bool kRightSigned = kCells == Cells::kSigned || kCells == Cells::kUnsignedBySigned;
      uint32_t total = paddock::load<uint32_t>(sum);
      for (int k = 0; k < 4; ++k) {
        total += (kLeftSigned ? int8_t(left[k]) : int{left[k]}) *
                 (kRightSigned ? int8_t(right[k]) : int{right[k]});
      }
      paddock::store(sum, total);
    }
  }
};
