#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#ifdef PADDOCK_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace paddock {

extern const Kernels kAmxKernels, kAvx512VnniKernels, kAvx512Kernels, kAvxVnniKernels, kAvx2Kernels,
    kAvx2WinogradKernels, kNeonKernels, kPortableKernels;

#ifdef PADDOCK_AMX
namespace {

// Linux must grant a process the tile registers.
std::optional<Kernels> amx_kernels() {
  constexpr unsigned kTilesInt8AndBf16 = 3u << 24 | 1u << 22;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  const bool is_granted = __builtin_cpu_supports("avx512vnni") &&
                          __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
                          (edx & kTilesInt8AndBf16) == kTilesInt8AndBf16 &&
                          syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return is_granted ? after_trial(kAmxKernels, kAvx512VnniKernels) : std::nullopt;
}

}  // namespace
#endif

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
#ifdef PADDOCK_AMX
    static const std::optional<Kernels> amx = amx_kernels();
    if (amx) supported.push_back(&*amx);
#endif
    // A processor with AVX-VNNI and AVX-512 has this too, so the order holds for every one.
    if (__builtin_cpu_supports("avx512vnni")) supported.push_back(&kAvx512VnniKernels);
    supported.push_back(&kAvx512Kernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef PADDOCK_AVX_VNNI
    // Few compilers have a name for this feature.
    unsigned eax, ebx, ecx, edx;
    if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & (1 << 4))) {
      supported.push_back(&kAvxVnniKernels);
    }
#endif
    // Up to Zen 2, a core adds three integer vectors in the time that it multiplies one.
    const bool multiplies_slowly = __builtin_cpu_is("amdfam17h");
    supported.push_back(multiplies_slowly ? &kAvx2WinogradKernels : &kAvx2Kernels);
    supported.push_back(multiplies_slowly ? &kAvx2Kernels : &kAvx2WinogradKernels);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) supported.push_back(&kNeonKernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  supported.push_back(&kNeonKernels);  // every Apple processor in a Mac has the dot products
#endif
  supported.push_back(&kPortableKernels);
  return supported;
}

}  // namespace paddock
