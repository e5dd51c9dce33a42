#include "op.h"

namespace paddock {
namespace {

// Packed rows that stay in a core's L2 cache while the weights stream past them.
constexpr size_t kRowBlockBytes = 512 << 10;
// Sums of int8 products stay within 32 bits up to here.
constexpr int kMaxDepth = 1 << 17;

}  // namespace

Linear::Linear(const LinearArgs& args) : args_(args) {
  require(
      args.width > 0 && args.depth <= kMaxDepth && args.depth == round_up(args.width, kBlockDepth),
      "the weights do not match the source's width");
  require(size_t(args.width) <= args.source.stride, "the source is too narrow");
  const int columns = args.output == Output::kSwiGlu ? kPanelColumns / 2 : kPanelColumns;
  require(size_t(args.panels) * columns <= args.target.stride, "the target is too narrow");
  if (is_float(args.encoding)) return;
  const auto divides_depth = [&](int size) {
    return size > 0 && size % kBlockDepth == 0 && args.depth % size == 0;
  };
  require(args.column_scales, "integer weights need scales");
  require(args.levels || args.encoding != Encoding::kInt4, "4-bit weights need levels");
  require(divides_depth(args.scale_group), "the scale group does not divide the depth");
  require(divides_depth(args.rotation) && (args.rotation & (args.rotation - 1)) == 0,
          "the rotation is not a power of two that divides the depth");
}

void Linear::run(Executor& executor, Step& step) const {
  const int rows = step.rows(), tiles = divide_up(rows, kTileRows);
  require(rows <= args_.source.rows && rows <= args_.target.rows, "the step has too many rows");
  const auto& kernels = rows < kManyRows ? executor.kernels.few_rows : executor.kernels.many_rows;
  const size_t row_bytes =
      args_.depth * (is_float(args_.encoding) ? sizeof(float) : kernels.value_bytes);
  const size_t groups = size_t(tiles) * kTileRows * (args_.depth / kBlockDepth);
  const PackedRows packed{executor.values.reserve<uint8_t>(tiles * kTileRows * row_bytes),
                          executor.scales.reserve<float>(groups),
                          executor.corrections.reserve<int32_t>(groups)};
  float* scratch = executor.per_thread.reserve<float>(size_t(args_.depth) * executor.pool.size());
  executor.for_each_row(rows, [&](int row, int thread) {
    kernels.pack_row(args_, row, packed, scratch + size_t(thread) * args_.depth);
  });

  const int blocks = divide_up(tiles, std::max<int>(4, kRowBlockBytes / (kTileRows * row_bytes)));
  executor.pool.for_each(blocks * args_.panels, [&](int task, int thread) {
    const int block = task / args_.panels;
    const int first = block * tiles / blocks * kTileRows;
    const int end = std::min(rows, (block + 1) * tiles / blocks * kTileRows);
    kernels.multiply_panel(args_, packed, task % args_.panels, first, end - first,
                           scratch + size_t(thread) * args_.depth);
  });
}

}  // namespace paddock
