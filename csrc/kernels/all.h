// See prelude.h. Each file builds on those before it.

// clang-format off
#include "vector_math.h"
#include "prefetch.h"
#include "tile.h"
#include "products.h"
#include "pack.h"
#include "low_rank.h"
#include "matmul.h"
#include "store_kv.h"
#include "fold.h"
#include "attention.h"
#include "elementwise.h"
#include "delta_rule.h"
// clang-format on

template <class Method>
constexpr LinearKernels kLinear{sizeof(typename Method::Value), pack_row<Method>,
                                multiply_panel<Method>};

template <class ManyRows = Direct>
constexpr Kernels kernels_named(const char* name) {
  return {name,        kLinear<Direct>, kLinear<ManyRows>, reduce_rows, store_kv, attend_spans<>,
          merge_folds, finish_folds,    elementwise,       add_scaled,  convolve, delta_rule};
}
