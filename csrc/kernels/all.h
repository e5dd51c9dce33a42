// See prelude.h. Each file builds on those before it.

// clang-format off
#include "vector_math.h"
#include "tile.h"
#include "pack.h"
#include "matmul.h"
#include "store_kv.h"
#include "fold.h"
#include "attention.h"
// clang-format on

constexpr Kernels kernels_named(const char* name) {
  return {name, pack_row, multiply_panel, store_kv, attend_span, merge_folds, finish_folds};
}
