// The single-threaded kernels that each instruction set provides, and their arguments.
#pragma once

#include "layout.h"

namespace paddock {

// Rows of floats. A target's `columns` leave room for whole panels to be stored.
struct Matrix {
  float* data;
  size_t stride;
  int rows;
  size_t columns;
};

// Each is the bits of one weight.
enum class Encoding { kInt4 = 4, kInt8 = 8, kBf16 = 16, kF32 = 32 };

namespace {
constexpr bool is_float(Encoding encoding) { return encoding >= Encoding::kBf16; }
}  // namespace

enum class Output {
  kStore,
  kAdd,
  kGated,  // each panel is 16 gate columns, then the 16 values that they gate
};

// How a gate g lets a value v through.
struct Activation {
  enum Kind {
    kSilu,     // v g sigmoid(g)
    kGelu,     // v gelu(g), in the tanh form
    kSigmoid,  // v sigmoid(g)
    kClamped,  // (v + 1) g sigmoid(slope g), with g and the size of v held to `limit`
  } kind;
  float slope, limit;
};

struct LinearArgs {
  Matrix source, target;
  Output output;
  int width;          // of the source; `depth` is this, padded
  const float* norm;  // RMSNorm weights for the source, or null
  float norm_epsilon;

  Encoding encoding;
  const uint8_t* weights;
  int panels, depth;
  const float* bias;  // or null

  // For integer weights alone.
  const float* column_scales;
  const float* source_scales;  // one for each source value, applied before the rotation; or null
  const uint8_t* levels;       // the 16 int8 weights, as stored, that 4-bit ones stand for
  int rotation;                // width of the Hadamard transform that the weights went through
  int scale_group;             // source values that share a scale

  // What becomes of the results.
  Activation activation{};   // if they are gated
  float scale = 1, cap = 0;  // if not: they are multiplied, then soft-capped unless `cap` is 0

  int place = -1;  // where an adapter keeps its factors for this matrix
};

// What a LoRA adapter adds to one product: up(down(source)). Fused projections each have a part of
// the rank, so a strip of `up` reads only `window` of the reduced values, from its own start.
struct LowRank {
  const uint32_t* down;    // [rank / 16][depth / 2][16], or null where nothing is added
  const uint32_t* up;      // [strips][window / 2][16]
  const uint16_t* starts;  // for each strip of `up`
  int rank, depth, strips, window;
};

struct Adapter {
  const LowRank* factors;  // by `LinearArgs::place`
  int count;
};

// A step's rows after their adapters' `down`.
struct ReducedRows {
  const LowRank* const* factors;  // for each row, or null. All of it is null if no row has any.
  float* values;
  size_t stride;
};

namespace {
// How many of the next rows can share a pass over a strip.
constexpr int run_length(const LowRank* const* factors, int rows) {
  int run = 1;
  while (run < lesser(rows, kStripRows) && factors[run] == factors[0]) ++run;
  return run;
}
}  // namespace

// The source of a linear layer, ready to multiply.
struct PackedRows {
  uint8_t* values;
  float* scales;         // [tile][group][row]
  int32_t* corrections;  // likewise: what cancels the terms that depend on the row alone
  const int* targets;    // the target's row for each of these
  ReducedRows reduced;
};

// target = (norm(source), gated, plus the target if `adds`) * scale
struct ElementwiseArgs {
  Matrix source, target;
  int width;
  int run;            // values that are normed together
  const float* norm;  // `run` RMSNorm weights, or null
  float norm_epsilon;
  Matrix gate;  // or one with no data
  Activation activation;
  bool adds;
  float scale;
};

// Layers that see a window have pages of their own, so that they can let go of old ones.
enum PageTable { kAllPages, kWindowPages };

struct Token {
  int position;
  const int32_t* pages[2];  // of its sequence, by `PageTable`
  int state = 0;            // its sequence's, for linear attention
  int snapshot = -1;        // another state, which gets a copy once this token is in
  bool is_long = false;     // whether its sequence takes the rotation for long texts
  const Adapter* adapter = nullptr;
};

struct AttentionArgs {
  Matrix qkv;  // a row is the query heads, then the key heads, then the value heads
  int heads, kv_heads, head_dim;
  uint8_t* cache;  // this layer's part of page 0
  size_t page_stride;
  PageTable table;
};

struct StoreKvArgs : AttentionArgs {
  const float *rotary, *long_rotary;   // [position][cosines, sines]
  int rotary_width;                    // a head's later values are not rotated
  const float *query_norm, *key_norm;  // or null
  float norm_epsilon;
  const float* query_scales;  // one for each position, or null
  bool has_kv;                // if not, a row is queries alone, for another layer's cache
};

struct AttendArgs : AttentionArgs {
  Matrix target;
  int window;
  float scale;
  float cap;           // a soft cap on the scores, or 0
  const float* sinks;  // for each head, a score that takes its share and adds no value; or null
};

// Linear attention by the gated delta rule. In place of pages, a sequence has a state of one size.
struct DeltaRuleArgs {
  Matrix qkv;    // the query heads, as many key heads, then the value heads
  Matrix gates;  // for each value head how strongly to write, then for each how much to forget
  Matrix target;
  int key_heads, value_heads, key_dim, value_dim;
  const float* filter;  // of the convolution over time: [tap][channel], oldest first
  int taps;
  const float *decay_rates, *decay_biases;  // for each value head
  float* states;  // this layer's part of state 0: each head's memory, then the filter's past inputs
  size_t state_stride;
};

// Consecutive tokens of one sequence.
struct Run {
  const Token* tokens;  // the whole step's
  int first, count;
};

// Consecutive tokens of a step, with the query heads of one KV head.
struct Bundle {
  const Token* tokens;  // the whole step's
  int first, count, kv_head;
};

// Each `scratch` is the thread's own, with room for a panel of 8-bit weights.
struct LinearKernels {
  int value_bytes;  // of a packed source value, where the weights are integers
  void (*pack_row)(const LinearArgs&, int row, const PackedRows&, int packed_row, float* scratch);
  void (*multiply_panel)(const LinearArgs&, const PackedRows&, int panel, int first_row, int rows,
                         float* scratch);
};

constexpr int kManyRows = 5;
constexpr int kMaxTaps = 16;

namespace {
constexpr int channels(const DeltaRuleArgs& args) {
  return 2 * args.key_heads * args.key_dim + args.value_heads * args.value_dim;
}
}  // namespace

struct Kernels {
  const char* name;

  LinearKernels few_rows, many_rows;  // with the same results, bit for bit
  // Up to `kStripRows` rows that have the same factors. `scratch` has `depth` floats for each.
  void (*reduce_rows)(const LinearArgs&, const ReducedRows&, int first, int rows, float* scratch);

  // Rotates the row's queries in place, and writes its keys and values to its page.
  void (*store_kv)(const StoreKvArgs&, int row, const Token&);
  // Writes one fold (see `fold_floats`) for each of the bundle's queries. For several spans,
  // `scratch` has room for as many again.
  void (*attend_spans)(const AttendArgs&, const Bundle&, int first_span, int end_span, float* folds,
                       float* scratch);
  void (*merge_folds)(const AttendArgs&, const Bundle&, const float* later, float* folds);
  void (*finish_folds)(const AttendArgs&, const Bundle&, const float* folds);

  // `scratch` has room for two runs, each padded to `kMaxLanes`.
  void (*elementwise)(const ElementwiseArgs&, int row, float* scratch);
  // Adds `weight` times one row to another.
  void (*add_scaled)(float* target, const float* source, float weight, int count);

  // Filters up to `kPanelColumns` channels in place.
  void (*convolve)(const DeltaRuleArgs&, const Run&, int first_channel);
  void (*delta_rule)(const DeltaRuleArgs&, const Run&, int value_head);
};

}  // namespace paddock
