// Reading ahead of a product, so that memory and arithmetic are busy together.
//
// One core cannot ask for enough lines at once to use the memory's speed. The processor's own
// prefetcher asks for more, but follows each 4 KiB page apart, and on Intel follows only requests
// for the nearest cache. So these make such requests, in several pages by turns.

constexpr int kSliceColumns = kSliceVectors * kLanes;
constexpr int kPasses = kPanelColumns / kSliceColumns;  // of a slice of rows over a panel

// With this few bytes to fetch for each line, the arithmetic takes the time, and the cheapest
// requests are best: one a line, in order.
constexpr int kUnhurriedStep = kLineBytes / 4;

PADDOCK_INLINE void prefetch(const void* from, int bytes) {
  for (int at = 0; at < bytes; at += 64)
    __builtin_prefetch(static_cast<const char*>(from) + at, 0, 2);
}

PADDOCK_INLINE void request_line(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// Reads the next panel or page in four parts, spread over all the `slices` of rows that use this
// one. A product calls `advance` for each line that it multiplies.
struct RangePrefetcher {
  static constexpr int kStreams = 4, kRequests = kPasses == 1 ? 2 : 1;

  uintptr_t next, end;
  int step;  // bytes for each line
  size_t stream_bytes;

  RangePrefetcher(const void* from, size_t bytes, int slices)
      : next(reinterpret_cast<uintptr_t>(from)),
        end(next + bytes),
        step(divide_up(kLineBytes, slices * kPasses)),
        stream_bytes(bytes / kStreams) {}

  PADDOCK_INLINE void advance() {
    PADDOCK_UNROLL for (int request = 0; request < kRequests; ++request) {
      request_line(next);
      next += stream_bytes;
      next -= next < end ? 0 : kStreams * stream_bytes - divide_up(step, kRequests);
    }
  }
};

// Reads the weights in blocks of eight whole pages, wherever the panels begin. On Ice Lake that is
// a quarter faster than reading them in order.
struct BlockPrefetcher {
  static constexpr uintptr_t kPageBytes = 4096, kPages = 8, kBlockBytes = kPages * kPageBytes;

  uintptr_t next;  // as if it read in order
  int step;

  // A lone slice uses each line once, so it need stay only one block ahead.
  BlockPrefetcher(const uint8_t* next_panel, size_t panel_bytes, int slices)
      : next(reinterpret_cast<uintptr_t>(next_panel) +
             (slices == 1 ? kBlockBytes - panel_bytes : 0)),
        step(divide_up(kLineBytes, slices)) {}

  PADDOCK_INLINE void advance() {
    const uintptr_t page = next / 64 & (kPages - 2), place = next % kBlockBytes / kPages;
    const uintptr_t line = (next & -kBlockBytes) + page * kPageBytes + (place & -uintptr_t{64});
    request_line(line);
    request_line(line + kPageBytes);
    next += step;
  }
};

// With several passes, the first already needs the whole panel.
using WeightPrefetcher = std::conditional_t<kPasses == 1, BlockPrefetcher, RangePrefetcher>;
