#include "dispatch.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace paddock {

extern const Kernels kAvx512VnniKernels, kAvx2Kernels, kNeonKernels, kPortableKernels;

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    supported.push_back(&kAvx512VnniKernels);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    supported.push_back(&kAvx2Kernels);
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
