// The Python face of the kernels. Every shape is checked here or in an operation, so no argument
// can make a kernel reach outside its arrays. Python owns the arrays; operations keep them alive.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "ops/op.h"
#include "top_k.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace paddock {
namespace {

template <class Value, int kDimensions>
using Array = nb::ndarray<Value, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using Buffer = Array<float, 2>;
template <class Value>
using Optional = std::optional<Array<const Value, 1>>;
using Vector = Optional<float>;
using Weights = Array<const uint8_t, 3>;                           // [panel][line][byte]
using Cache = nb::ndarray<uint8_t, nb::ndim<3>, nb::device::cpu>;  // [page][KV head][byte]

template <class Base, class... Arrays>
struct Holding : Base {
  Holding(Base op, Arrays... arrays) : Base(std::move(op)), arrays(std::move(arrays)...) {}
  std::tuple<Arrays...> arrays;
};

template <class Base, class... Arrays>
Op* hold(Base op, Arrays... arrays) {
  return new Holding<Base, Arrays...>(std::move(op), std::move(arrays)...);
}

Matrix matrix(const Buffer& buffer) {
  return {buffer.data(), buffer.shape(1), int(buffer.shape(0))};
}

template <class Value>
const Value* values(const Optional<Value>& vector, size_t size) {
  require(!vector || vector->size() == size, "a vector has the wrong length");
  return vector ? vector->data() : nullptr;
}

Op* linear(Buffer source, Buffer target, Output output, int width, Vector norm, float norm_epsilon,
           Encoding encoding, Weights weights, Vector bias, Vector scales, Vector source_scales,
           Optional<uint8_t> levels, int rotation, int scale_group) {
  require(weights.shape(2) == kLineBytes, "the weights are not in panels");
  const int panels = int(weights.shape(0));
  const int depth = int(weights.shape(1)) * (8 * kCellBytes / int(encoding));
  const size_t columns = size_t(panels) * kPanelColumns;
  return hold(Linear({matrix(source), matrix(target), output, width, values(norm, width),
                      norm_epsilon, encoding, weights.data(), panels, depth, values(bias, columns),
                      values(scales, columns), values(source_scales, width), values(levels, 16),
                      rotation, scale_group}),
              source, target, norm, weights, bias, scales, source_scales, levels);
}

AttentionArgs attention_args(const Buffer& qkv, const Cache& cache, int heads, int head_dim) {
  require(head_dim > 0 && head_dim <= kMaxHeadDim, "the head size is out of range");
  const int bytes = head_page_bytes(head_dim);
  require(cache.shape(2) == size_t(bytes) && cache.stride(2) == 1 &&
              (cache.shape(1) == 1 || cache.stride(1) == bytes) && cache.stride(0) >= 0,
          "the cache has the wrong layout");
  return {matrix(qkv), heads, int(cache.shape(1)), head_dim, cache.data(), size_t(cache.stride(0))};
}

Op* store_kv(Buffer qkv, Cache cache, int heads, int head_dim, Array<const float, 2> rotary,
             Vector query_norm, Vector key_norm, float norm_epsilon) {
  require(rotary.shape(1) == size_t(head_dim), "the rotary table has the wrong width");
  return hold(StoreKv({attention_args(qkv, cache, heads, head_dim), rotary.data(),
                       values(query_norm, head_dim), values(key_norm, head_dim), norm_epsilon},
                      int(cache.shape(0)), int(rotary.shape(0))),
              qkv, cache, rotary, query_norm, key_norm);
}

Op* attend(Buffer qkv, Cache cache, int heads, int head_dim, Buffer target, int window,
           float scale) {
  return hold(Attend({attention_args(qkv, cache, heads, head_dim), matrix(target), window, scale},
                     int(cache.shape(0))),
              qkv, cache, target);
}

Op* keep_outputs(std::vector<Buffer> buffers) {
  std::vector<Matrix> matrices;
  for (const Buffer& buffer : buffers) matrices.push_back(matrix(buffer));
  return hold(KeepOutputs(std::move(matrices)), std::move(buffers));
}

// A run of one sequence's tokens: its first position, its length, how many of its last tokens are
// outputs, and the sequence's pages.
using Segment = std::tuple<int, int, int, std::vector<int32_t>>;

void run(Executor& executor, const std::vector<const Op*>& ops,
         const std::vector<Segment>& segments) {
  Step step;
  for (const auto& [start, count, outputs, pages] : segments) {
    require(start >= 0 && count > 0 && outputs >= 0 && outputs <= count, "a segment is malformed");
    require(size_t(start) + count <= pages.size() * kPageTokens, "a segment has too few pages");
    const auto [lowest, highest] = std::minmax_element(pages.begin(), pages.end());
    require(*lowest >= 0, "a page is outside the cache");
    step.highest_page = std::max(step.highest_page, *highest);
    for (int i = 0; i < count; ++i) {
      if (i >= count - outputs) step.outputs.push_back(step.rows());
      step.tokens.push_back({start + i, pages.data()});
    }
  }
  const nb::gil_scoped_release unlocked;
  for (const Op* op : ops) {
    if (step.rows() > 0) op->run(executor, step);
  }
}

void construct(Executor* executor, const std::string& instruction_set, int threads) {
  require(threads > 0, "there must be a thread");
  for (const Kernels* kernels : supported_kernels()) {
    if (instruction_set == kernels->name) return void(new (executor) Executor(*kernels, threads));
  }
  throw std::invalid_argument("this processor cannot run " + instruction_set);
}

}  // namespace
}  // namespace paddock

NB_MODULE(_kernels, module) {
  using namespace paddock;
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("PANEL_COLUMNS") = kPanelColumns;
  module.attr("BLOCK_DEPTH") = kBlockDepth;
  module.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  module.attr("MAX_GROUP_HEADS") = kBundleRows;
  module.def("head_page_bytes", &head_page_bytes);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  module.def("top_k", [](Array<const float, 1> values, size_t k) {
    const std::vector<int32_t> best = top_k(values.data(), int(values.size()), k);
    return nb::ndarray<nb::numpy, const int32_t>(best.data(), {best.size()}).cast();
  });

  nb::enum_<Encoding>(module, "Encoding")
      .value("INT4", Encoding::kInt4)
      .value("INT8", Encoding::kInt8)
      .value("BF16", Encoding::kBf16)
      .value("F32", Encoding::kF32);
  nb::enum_<Output>(module, "Output")
      .value("STORE", Output::kStore)
      .value("ADD", Output::kAdd)
      .value("SWIGLU", Output::kSwiGlu);

  // A converted copy of a buffer would take the results with it, hence `noconvert`.
  nb::class_<Op>(module, "Op");
  module.def("linear", &linear, "source"_a.noconvert(), "target"_a.noconvert(), "output"_a,
             "width"_a, "norm"_a.none(), "norm_epsilon"_a, "encoding"_a, "weights"_a.noconvert(),
             "bias"_a.none(), "scales"_a.none(), "source_scales"_a.none(), "levels"_a.none(),
             "rotation"_a, "scale_group"_a);
  module.def("store_kv", &paddock::store_kv, "qkv"_a.noconvert(), "cache"_a.noconvert(), "heads"_a,
             "head_dim"_a, "rotary"_a, "query_norm"_a.none(), "key_norm"_a.none(),
             "norm_epsilon"_a);
  module.def("attend", &attend, "qkv"_a.noconvert(), "cache"_a.noconvert(), "heads"_a, "head_dim"_a,
             "target"_a.noconvert(), "window"_a, "scale"_a);
  module.def("keep_outputs", &keep_outputs, "buffers"_a.noconvert());
  nb::class_<Executor>(module, "Executor")
      .def("__init__", &construct, "instruction_set"_a, "threads"_a)
      .def("run", &run, "ops"_a, "segments"_a);
}
