#include "cpu/instruction_sets.h"

#include <algorithm>
#include <stdexcept>

namespace mink {

std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl")) names.push_back("avx512");
    names.push_back("avx2");
  }
#endif
#ifdef __aarch64__
  names.push_back("neon");
#endif
  names.push_back("portable");
  return names;
}

void require_instruction_set(const std::string& name) {
  static const std::vector<std::string> supported = supported_instruction_sets();
  if (std::find(supported.begin(), supported.end(), name) == supported.end()) {
    throw std::invalid_argument("this CPU has no instruction set '" + name + "'");
  }
}

bool multiplies_bfloat16(const std::string& name) {
  require_instruction_set(name);
#ifdef __x86_64__
  if (name == "avx512") return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw");
#endif
  return name == "portable";
}

bool multiplies_bytes(const std::string& name) {
  require_instruction_set(name);
#ifdef __x86_64__
  if (name == "avx512") return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw");
#endif
  return name == "portable";
}

}  // namespace mink
