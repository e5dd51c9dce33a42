#include "op.h"

namespace paddock {
namespace {

constexpr int kSpanTokens = kSpanPages * kPageTokens;
// With fewer bundles than this for each thread, their spans become tasks of their own.
constexpr size_t kBundlesPerThread = 8;

void check_shape(const AttentionArgs& args, bool has_kv) {
  require(args.head_dim > 0 && args.head_dim <= kMaxHeadDim && args.head_dim % 2 == 0,
          "the head size is out of range");
  require(args.kv_heads > 0 && args.heads > 0 && args.heads % args.kv_heads == 0 &&
              args.heads / args.kv_heads <= kBundleRows,
          "the query heads do not divide among the KV heads");
  require((args.heads + size_t{2} * has_kv * args.kv_heads) * args.head_dim <= args.qkv.columns,
          "the source is too narrow");
}

void check_step(const AttentionArgs& args, int pages, const Step& step) {
  require(step.rows() <= args.qkv.rows, "the step has too many rows");
  require(step.highest_page[args.table] < pages, "a page is outside the cache");
}

struct SpannedBundle : Bundle {
  int first_span, end_span;
};

// Tokens that start on the same page share text, so they travel together.
std::vector<SpannedBundle> make_bundles(const AttendArgs& args, const Step& step) {
  const int most_tokens = kBundleRows / (args.heads / args.kv_heads);
  std::vector<SpannedBundle> bundles;
  for (int row = 0; row < step.rows(); ++row) {
    const Token& token = step.tokens[row];
    const int first_span = std::max(0, token.position - args.window + 1) / kSpanTokens;
    if (row == 0 || bundles.back().count == most_tokens ||
        token.pages[kAllPages][0] != step.tokens[row - 1].pages[kAllPages][0]) {
      bundles.push_back({{step.tokens.data(), row, 0, 0}, first_span, 0});
    }
    SpannedBundle& bundle = bundles.back();
    ++bundle.count;
    bundle.first_span = std::min(bundle.first_span, first_span);
    bundle.end_span = std::max(bundle.end_span, token.position / kSpanTokens + 1);
  }
  // Head by head, so that a thread's consecutive tasks read the same pages.
  const size_t per_head = bundles.size();
  for (size_t index = per_head; index < per_head * args.kv_heads; ++index) {
    bundles.push_back(bundles[index - per_head]);
    ++bundles.back().kv_head;
  }
  return bundles;
}

void attend_by_bundle(Threads& threads, const AttendArgs& args,
                      const std::vector<SpannedBundle>& bundles) {
  const Kernels& kernels = threads.kernels;
  const size_t floats = kBundleRows * fold_floats(args.head_dim);
  float* scratch = threads.per_thread.reserve<float>(2 * floats * threads.pool.size());
  threads.pool.for_each(int(bundles.size()), [&](int task, int thread) {
    const SpannedBundle& bundle = bundles[task];
    float* folds = scratch + 2 * floats * thread;
    kernels.attend_spans(args, bundle, bundle.first_span, bundle.end_span, folds, folds + floats);
    kernels.finish_folds(args, bundle, folds);
  });
}

// The same arithmetic in the same order, with each span's folds kept until all are ready.
void attend_by_span(Threads& threads, const AttendArgs& args,
                    const std::vector<SpannedBundle>& bundles) {
  struct Part {
    const Bundle* bundle;
    int span;
    size_t offset;
  };
  std::vector<Part> parts;
  std::vector<size_t> first_parts;
  size_t floats = 0;
  for (const SpannedBundle& bundle : bundles) {
    first_parts.push_back(parts.size());
    for (int span = bundle.first_span; span < bundle.end_span; ++span) {
      parts.push_back({&bundle, span, floats});
      floats += bundle.count * (args.heads / args.kv_heads) * fold_floats(args.head_dim);
    }
  }
  const Kernels& kernels = threads.kernels;
  float* scratch = threads.values.reserve<float>(floats);
  threads.pool.for_each(int(parts.size()), [&](int task, int) {
    const Part& part = parts[task];
    kernels.attend_spans(args, *part.bundle, part.span, part.span + 1, scratch + part.offset,
                         nullptr);
  });
  threads.pool.for_each(int(bundles.size()), [&](int task, int) {
    const SpannedBundle& bundle = bundles[task];
    const Part* own = &parts[first_parts[task]];
    for (int i = 1; i < bundle.end_span - bundle.first_span; ++i) {
      kernels.merge_folds(args, bundle, scratch + own[i].offset, scratch + own->offset);
    }
    kernels.finish_folds(args, bundle, scratch + own->offset);
  });
}

}  // namespace

StoreKv::StoreKv(const StoreKvArgs& args, int pages, int positions)
    : args_(args), pages_(pages), positions_(positions) {
  check_shape(args, args.has_kv);
  require(args.rotary_width <= args.head_dim && args.rotary_width % 2 == 0,
          "the rotary table has the wrong width");
}

void StoreKv::run(Threads& threads, Step& step) const {
  check_step(args_, pages_, step);
  for (const Token& token : step.tokens) {
    require(token.position < positions_, "a position is outside the rotary table");
  }
  threads.for_each_row(
      step.rows(), [&](int row, int) { threads.kernels.store_kv(args_, row, step.tokens[row]); });
}

Attend::Attend(const AttendArgs& args, int pages) : args_(args), pages_(pages) {
  check_shape(args, false);
  require(args.window > 0, "the window is empty");
  require(size_t(args.heads) * args.head_dim <= args.target.columns, "the target is too narrow");
}

void Attend::run(Threads& threads, Step& step) const {
  check_step(args_, pages_, step);
  require(step.rows() <= args_.target.rows, "the step has too many rows");
  const std::vector<SpannedBundle> bundles = make_bundles(args_, step);
  const bool has_long = std::any_of(
      bundles.begin(), bundles.end(),
      [](const SpannedBundle& bundle) { return bundle.end_span - bundle.first_span > 1; });
  const bool is_scarce = bundles.size() < kBundlesPerThread * threads.pool.size();
  (has_long && is_scarce ? attend_by_span : attend_by_bundle)(threads, args_, bundles);
}

}  // namespace paddock
