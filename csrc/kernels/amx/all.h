// Kernels for Intel's tile registers, to be included after ../all.h.
//
// `Unit` has the instructions: configure, release, zero<t>, load<t>, store<t> and
// dot<cells, sums, left, right>.

// What the left and the right tile of a product hold. The integers are bytes.
enum class Cells { kSigned, kSignedByUnsigned, kUnsignedBySigned, kUnsigned, kBf16 };

// Registers 0 to 5 have a row for each of a tile's, and 6 and 7 hold 16 half lines of a panel.
struct alignas(64) TileShapes {
  uint8_t palette = 1, start_row = 0, reserved[14]{};
  uint16_t row_bytes[16]{64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16]{kTileRows, kTileRows, kTileRows, kTileRows, kTileRows, kTileRows, 16, 16};
};
static_assert(sizeof(TileShapes) == 64 && kBlockDepth == 64 && kTileRows <= 16);

// A thread that keeps its tiles is slower to switch, and its core cannot sleep as deeply.
template <class Unit>
struct TilesInUse {
  static constexpr TileShapes kShapes{};
  PADDOCK_INLINE TilesInUse() { Unit::configure(kShapes); }
  PADDOCK_INLINE ~TilesInUse() { Unit::release(); }
};

#include "attention.h"
#include "products.h"

// Products of fewer than `kLeastRows` integer rows stay on the vector units.
template <class Unit, int kLeastRows>
constexpr Kernels with_tiles(Kernels kernels) {
  kernels.few_rows = {1, pack_row_for_tiles<Direct>, multiply_panel_on_tiles<Unit, kManyRows>};
  kernels.many_rows = {1, pack_row_for_tiles<Unsigned>, multiply_panel_on_tiles<Unit, kLeastRows>};
  kernels.attend_spans = attend_spans<visit_page_on_tiles<Unit>>;
  return kernels;
}
