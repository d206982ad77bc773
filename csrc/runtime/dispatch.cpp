#include "runtime/dispatch.h"

#include <atomic>
#include <stdexcept>

#if defined(FORERUN_X86)
#include <cpuid.h>
#elif defined(FORERUN_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace forerun {

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(FORERUN_X86)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    found.push_back(&kAvx512);
    unsigned eax = 0, ebx, ecx, edx;
    __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
    // The bf16 dot product has been timed, and found to pay, only on AMD.
    if (eax >> 5 & 1) found.insert(__builtin_cpu_is("amd") ? found.begin() : found.end(), &kAvx512Bf16);
  }
  // No processor has AVX2 and FMA without F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&kAvx2);
#elif defined(FORERUN_ARM) && defined(__APPLE__)
  found.push_back(&kNeon);
#elif defined(FORERUN_ARM) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&kNeon);
#endif
  found.push_back(&kPortable);
  return found;
}

static std::atomic<const Kernels*> current{supported_kernels().front()};

const Kernels& kernels() { return *current.load(); }

void use_kernels(const std::string& name) {
  for (const Kernels* table : supported_kernels())
    if (name == table->name) return current.store(table);
  throw std::invalid_argument("this processor cannot run the kernels named " + name);
}

}  // namespace forerun
