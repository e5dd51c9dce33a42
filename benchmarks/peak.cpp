// Prints this machine's peak rates as JSON. Build it for the machine; run it as `peak THREADS`.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

namespace {

struct Rate {
  double per_second;
  const char* instruction;
  bool operator<(const Rate& other) const { return per_second < other.per_second; }
};

int threads;

// The fastest of several tries, since noise only ever slows one down.
template <class Work>
double best_seconds(int tries, Work work) {
  double best = 1e9;
  while (tries--) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int index = 0; index < threads; ++index) team.emplace_back(work, index);
    for (auto& member : team) member.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count());
  }
  return best;
}

#if defined(__AVX512BW__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Vector = int32_t __attribute__((vector_size(kBytes)));

// Twelve independent sums hide the instruction's latency and still fit sixteen registers.
template <class Step>
double multiply_adds(int per_step, Step step) {
  constexpr int kSums = 12, kRounds = 8'000'000;
  const double seconds = best_seconds(10, [step](int) {
    Vector sums[kSums] = {};
    const Vector ones = Vector{} + 0x00010001;
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (int sum = 0; sum < kSums; ++sum) step(sums[sum], ones);
    }
  });
  return double(threads) * kRounds * kSums * per_step / seconds;
}

// Assembly, because compilers add moves around these intrinsics or hoist them out of the loop.
// In `code`, %0 is the sum, %1 is scratch and %2 is the input.
#if defined(__x86_64__)
#define REGISTER "x"
#else
#define REGISTER "w"
#endif
#define RATE(instruction, per_step, code)                                                    \
  Rate{multiply_adds(per_step,                                                          \
                     [](Vector& sum, Vector x) {                                        \
                       Vector scratch;                                                  \
                       asm volatile(code : "+" REGISTER(sum), "=&" REGISTER(scratch)    \
                                    : REGISTER(x));                                     \
                     }),                                                                \
       instruction}

#if defined(__AMX_INT8__) && defined(__AMX_BF16__) && defined(__linux__)
#define HAS_TILES

// Six sums of 16 by 16. It is 0 unless Linux grants the registers.
template <class Step>
double tile_multiply_adds(int depth, Step step) {
  constexpr int kArchPrctl = 158, kRequestPermission = 0x1023, kTileData = 18, kRounds = 500'000;
  if (syscall(kArchPrctl, kRequestPermission, kTileData) != 0) return 0;
  struct alignas(64) Shapes {
    uint8_t palette = 1, reserved[15]{};
    uint16_t row_bytes[16]{64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16]{16, 16, 16, 16, 16, 16, 16, 16};
  };
  const double seconds = best_seconds(10, [step](int) {
    const Shapes shapes;
    asm volatile("ldtilecfg %0" : : "m"(shapes));
    for (int round = 0; round < kRounds; ++round) step();
    asm volatile("tilerelease");
  });
  return double(threads) * kRounds * 6 * 16 * 16 * depth / seconds;
}

#define TILE_RATE(instruction, depth)                                                      \
  Rate{tile_multiply_adds(depth,                                                           \
                          [] {                                                             \
                            asm volatile(".irp sum, 0, 1, 2, 3, 4, 5\n" instruction        \
                                         " %tmm7, %tmm6, %tmm\\sum\n.endr");               \
                          }),                                                              \
       instruction}
#endif

Rate int8_rate() {
#if defined(HAS_TILES)
  return std::max(TILE_RATE("tdpbsud", 64), RATE("vpdpbusd", kBytes, "vpdpbusd %2, %2, %0"));
#elif defined(__AVX512VNNI__)
  return RATE("vpdpbusd", kBytes, "vpdpbusd %2, %2, %0");
#elif defined(__AVXVNNI__)
  return RATE("vpdpbusd", kBytes, "%{vex%} vpdpbusd %2, %2, %0");
#elif defined(__AVX2__)
  return RATE("vpmaddubsw", kBytes, "vpmaddubsw %2, %2, %1; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0");
#elif defined(__x86_64__)
  return RATE("pmaddwd", 8, "movdqa %2, %1; pmaddwd %2, %1; paddd %1, %0");
#else
  return std::max({
    RATE("smlal", 8, "smlal %0.8h, %2.8b, %2.8b"),
#if defined(__ARM_FEATURE_DOTPROD)
    RATE("sdot", 16, "sdot %0.4s, %2.16b, %2.16b"),
#endif
#if defined(__ARM_FEATURE_MATMUL_INT8)
    RATE("smmla", 32, "smmla %0.4s, %2.16b, %2.16b"),
#endif
  });
#endif
}

Rate half_rate() {
  return std::max({
#if defined(HAS_TILES)
    TILE_RATE("tdpbf16ps", 32),
#endif
#if defined(__AVX512BF16__)
    RATE("vdpbf16ps", kBytes / 2, "vdpbf16ps %2, %2, %0"),
#endif
#if defined(__AVX512VNNI__)
    RATE("vpdpwssd", kBytes / 2, "vpdpwssd %2, %2, %0"),
#elif defined(__AVXVNNI__)
    RATE("vpdpwssd", kBytes / 2, "%{vex%} vpdpwssd %2, %2, %0"),
#elif defined(__AVX2__)
    RATE("vpmaddwd", kBytes / 2, "vpmaddwd %2, %2, %1; vpaddd %1, %0, %0"),
#elif defined(__x86_64__)
    RATE("pmaddwd", 8, "movdqa %2, %1; pmaddwd %2, %1; paddd %1, %0"),
#else
    RATE("smlal", 4, "smlal %0.4s, %2.4h, %2.4h"),
#endif
#if defined(__ARM_FEATURE_FP16_VECTOR_ARITHMETIC)
    RATE("fmla", 8, "fmla %0.8h, %2.8h, %2.8h"),
#endif
  });
}

// One stream seldom keeps a core's memory requests full, so each thread reads several at once.
double read_rate() {
  constexpr size_t kTotal = size_t{1} << 30;  // far past any cache
  constexpr size_t kLine = 64, kAhead = 2048, kHugePage = size_t{2} << 20;
  char* const memory = static_cast<char*>(std::aligned_alloc(kHugePage, kTotal + kHugePage));
#if defined(MADV_HUGEPAGE)
  madvise(memory, kTotal, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, kTotal);
  double best = 0;
  for (const size_t streams : {1, 2, 4, 8, 12}) {
    // An odd number of lines, so that the streams fall in different cache sets.
    const size_t length = ((kTotal / threads / streams / kLine - 1) | 1) * kLine;
    const double seconds = best_seconds(5, [=](int thread) {
      const char* const share = memory + thread * streams * length;
      for (size_t offset = 0; offset < length; offset += kLine) {
        for (size_t stream = 0; stream < streams; ++stream) {
          const char* const line = share + stream * length + offset;
          __builtin_prefetch(line + kAhead, 0, 2);
          // Touching one word brings in the whole line.
          (void)*reinterpret_cast<const volatile uint64_t*>(line);
        }
      }
    });
    best = std::max(best, threads * streams * length / seconds);
  }
  std::free(memory);
  return best;
}

}  // namespace

int main(int count, char** arguments) {
  threads = count > 1 ? std::max(1, std::atoi(arguments[1])) : 1;
  const Rate int8 = int8_rate(), half = half_rate();
  std::printf(
      R"({"int8_rate": %.4g, "int8_instruction": "%s", "half_rate": %.4g, )"
      R"("half_instruction": "%s", "read_rate": %.4g})"
      "\n",
      int8.per_second, int8.instruction, half.per_second, half.instruction, read_rate());
}
