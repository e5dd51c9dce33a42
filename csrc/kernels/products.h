// What a tile does with one vector of cells and `kInputBytes` of one row, for each kind of cell.

// Four bytes at a time: from a wider load, GCC broadcasts through a general register, slowly.
template <class Value>
PADDOCK_INLINE auto broadcast(const uint8_t* input, int index = 0) {
  return splat(load<Value>(input + index * sizeof(Value)));
}

// A method of multiplying int8 values. `dot` gives the products plus some terms that cancel, of
// which `row_terms` are those that depend on the row alone.
struct Direct {
  using Value = int8_t;
  static constexpr bool kHasColumnTerms = false;

  static PADDOCK_INLINE void store_values(Value* to, Ints values) { store_int8(to, values); }
  static PADDOCK_INLINE Words row_terms(Words values) { return values * kWeightOffset; }

  static PADDOCK_INLINE Ints dot(Ints sum, Ints weights, const uint8_t* input) {
    return dot_int8(sum, weights, broadcast<int32_t>(input));
  }
};

// Winograd's inner product takes half the multiplications, so it wins where they are scarce:
//
//   (w0 + x1) (w1 + x0) = w0 x0 + w1 x1 + x0 x1 + w0 w1
//
// The last term is what a row of zeros gives. Finding it costs a pass over the panel, which only
// several rows repay.
struct Winograd {
  using Value = int16_t;
  static constexpr bool kHasColumnTerms = true;

  // In the order x0, x2, x1, x3, which is how a mask and a shift take a cell apart.
  static PADDOCK_INLINE void store_values(Value* to, Ints values) {
    const Ints reversed = (Ints)swap_lanes<1>(swap_lanes<2>((Floats)values));
    store_int16(to, (lane_numbers() + 1) & 2 ? reversed : values);
  }

  static PADDOCK_INLINE Words row_terms(Words values) {
    const Words partners = (Words)swap_lanes<1>((Floats)values) & (Words)(-(lane_numbers() & 1));
    return values * (partners + 128);  // weights are stored plus 128
  }

  static PADDOCK_INLINE Ints dot(Ints sum, Ints weights, const uint8_t* input) {
    using Halves = uint16_t __attribute__((vector_size(sizeof(Ints))));
    const Halves even = (Halves)weights & 0xff, odd = (Halves)weights >> 8;
    return dot_int16(sum, (Ints)(even + (Halves)broadcast<int32_t>(input, 1)),
                     (Ints)(odd + (Halves)broadcast<int32_t>(input, 0)));
  }
};

template <class Method>
struct DotInt8 {
  static constexpr int kInputBytes = 4 * sizeof(typename Method::Value);

  explicit DotInt8(const LinearArgs&) {}

  PADDOCK_INLINE Ints operator()(Ints sum, Ints cells, const uint8_t* input) const {
    return Method::dot(sum, cells, input);
  }
};

template <class Method>
struct DotInt4 {
  static constexpr int kInputBytes = 8 * sizeof(typename Method::Value);
  Ints levels;

  explicit DotInt4(const LinearArgs& args) {
    for (size_t at = 0; at < sizeof levels; at += 16) {
      __builtin_memcpy(reinterpret_cast<char*>(&levels) + at, args.levels, 16);
    }
  }

  // The compiler looks each cell up once for all the rows.
  PADDOCK_INLINE Ints operator()(Ints sum, Ints cells, const uint8_t* input) const {
    sum = Method::dot(sum, look_up(levels, (Words)cells & 0x0f0f0f0f), input);
    return Method::dot(sum, look_up(levels, (Words)cells >> 4 & 0x0f0f0f0f),
                       input + kInputBytes / 2);
  }
};

struct DotInt16 {
  static constexpr int kInputBytes = 4;

  PADDOCK_INLINE Ints operator()(Ints sum, Ints cells, const uint8_t* input) const {
    return dot_int16(sum, cells, broadcast<int32_t>(input));
  }
};

struct DotBf16 {
  static constexpr int kInputBytes = 8;

  PADDOCK_INLINE Floats operator()(Floats sum, Ints cells, const uint8_t* input) const {
    sum = multiply_add((Floats)((Words)cells << 16), broadcast<float>(input, 0), sum);
    return multiply_add((Floats)((Words)cells & 0xffff0000), broadcast<float>(input, 1), sum);
  }
};

struct DotF32 {
  static constexpr int kInputBytes = 4;

  PADDOCK_INLINE Floats operator()(Floats sum, Ints cells, const uint8_t* input) const {
    return multiply_add((Floats)cells, broadcast<float>(input), sum);
  }
};
