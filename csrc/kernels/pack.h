// Prepares one row of a linear layer's source: norm, balancing, rotation and rounding to int8.

template <int kDistance = 1>
PADDOCK_INLINE Floats hadamard_lanes(Floats vector) {
  const Floats signs = (lane_numbers() & kDistance) == 0 ? splat(1.0f) : splat(-1.0f);
  vector = multiply_add(vector, signs, swap_lanes<kDistance>(vector));
  if constexpr (kDistance < kLanes / 2) return hadamard_lanes<kDistance * 2>(vector);
  return vector;
}

// Spreads each outlier over `width` values, so that it no longer sets their scale alone. The
// weights carry the inverse transform, its factor 1 / width included.
void hadamard(float* values, int count, int width) {
  for (int i = 0; i < count; i += kLanes)
    store(values + i, hadamard_lanes(load<Floats>(values + i)));
  for (int distance = kLanes; distance < width; distance *= 2) {
    for (int start = 0; start < count; start += 2 * distance) {
      for (int i = start; i < start + distance; i += kLanes) {
        const Floats low = load<Floats>(values + i), high = load<Floats>(values + i + distance);
        store(values + i, low + high);
        store(values + i + distance, low - high);
      }
    }
  }
}

// In values, from the start of the packed rows.
PADDOCK_INLINE size_t packed_offset(int row, int depth_index, int depth) {
  return (size_t(row / kTileRows) * depth + depth_index) * kTileRows +
         row % kTileRows * kBlockDepth;
}

PADDOCK_INLINE size_t group_offset(int row, int group, int groups) {
  return (size_t(row / kTileRows) * groups + group) * kTileRows + row % kTileRows;
}

void quantize_row(const LinearArgs& args, int row, const float* values, const PackedRows& packed) {
  const int groups = args.depth / args.scale_group;
  for (int group = 0; group < groups; ++group) {
    const int start = group * args.scale_group;
    const float largest = largest_magnitude(values + start, args.scale_group) + 1e-30f;
    const float inverse = 127 / largest;
    Words sum{};
    for (int block = start; block < start + args.scale_group; block += kBlockDepth) {
      uint8_t* to = packed.values + packed_offset(row, block, args.depth);
      PADDOCK_UNROLL for (int i = 0; i < kBlockDepth; i += kLanes) {
        const Ints rounded = to_nearest_ints(load<Floats>(values + block + i) * inverse);
        store_int8(to + i, rounded);
        sum += (Words)rounded;
      }
    }
    const auto add = [](Floats a, Floats b) { return (Floats)((Words)a + (Words)b); };
    const size_t at = group_offset(row, group, groups);
    packed.scales[at] = largest / 127;
    packed.corrections[at] = ((Words)reduce((Floats)sum, add) * -uint32_t{kWeightOffset})[0];
  }
}

void pack_row(const LinearArgs& args, int row, const PackedRows& packed, float* values) {
  copy_padded(values, args.source.data + row * args.source.stride, args.width, args.depth);
  if (args.norm) rms_norm(values, args.width, args.depth, args.norm, args.norm_epsilon);
  if (!is_float(args.encoding)) {
    if (const float* scales = args.source_scales) {
      for (int i = 0; i < args.width; ++i) values[i] *= scales[i];
    }
    hadamard(values, args.depth, args.rotation);
    return quantize_row(args, row, values, packed);
  }
  for (int block = 0; block < args.depth; block += kBlockDepth) {
    __builtin_memcpy(packed.values + packed_offset(row, block, args.depth) * sizeof(float),
                     values + block, kBlockDepth * sizeof(float));
  }
}
