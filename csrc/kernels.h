// The single-threaded kernels that each instruction set provides, and their arguments.
#pragma once

#include "layout.h"

namespace paddock {

// Rows of floats. `stride` leaves room for whole panels to be stored.
struct Matrix {
  float* data;
  size_t stride;
  int rows;
};

// Each is the bits of one weight.
enum class Encoding { kInt4 = 4, kInt8 = 8, kBf16 = 16, kF32 = 32 };

namespace {
constexpr bool is_float(Encoding encoding) { return encoding >= Encoding::kBf16; }
}  // namespace

enum class Output {
  kStore,
  kAdd,
  kSwiGlu,  // each panel is 16 gate columns, then their 16 up columns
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
};

// The source of a linear layer, ready to multiply.
struct PackedRows {
  uint8_t* values;
  float* scales;         // [tile][group][row]
  int32_t* corrections;  // likewise: what cancels the terms that depend on the row alone
};

struct Token {
  int position;
  const int32_t* pages;  // of its sequence
};

struct AttentionArgs {
  Matrix qkv;  // a row is the query heads, then the key heads, then the value heads
  int heads, kv_heads, head_dim;
  uint8_t* cache;  // this layer's part of page 0
  size_t page_stride;
};

struct StoreKvArgs : AttentionArgs {
  const float* rotary;                 // [position][cosines, sines]
  const float *query_norm, *key_norm;  // or null
  float norm_epsilon;
};

struct AttendArgs : AttentionArgs {
  Matrix target;
  int window;
  float scale;
};

// Consecutive tokens of a step, with the query heads of one KV head.
struct Bundle {
  const Token* tokens;  // the whole step's
  int first, count, kv_head;
};

// Each `scratch` is the thread's own, with room for `depth` floats.
struct LinearKernels {
  int value_bytes;  // of a packed source value, where the weights are integers
  void (*pack_row)(const LinearArgs&, int row, const PackedRows&, float* scratch);
  void (*multiply_panel)(const LinearArgs&, const PackedRows&, int panel, int first_row, int rows,
                         float* scratch);
};

constexpr int kManyRows = 5;

struct Kernels {
  const char* name;

  LinearKernels few_rows, many_rows;  // with the same results, bit for bit

  // Rotates the row's queries in place, and writes its keys and values to its page.
  void (*store_kv)(const StoreKvArgs&, int row, const Token&);
  // Writes one fold (see `fold_floats`) for each of the bundle's queries.
  void (*attend_span)(const AttendArgs&, const Bundle&, int span, float* folds);
  void (*merge_folds)(const AttendArgs&, const Bundle&, const float* later, float* folds);
  void (*finish_folds)(const AttendArgs&, const Bundle&, const float* folds);
};

}  // namespace paddock
