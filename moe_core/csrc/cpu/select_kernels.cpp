#include <atomic>
#include <stdexcept>

#include "cpu/kernels.h"

namespace moe_core::cpu {
namespace {

// The compiled tables that this processor supports, best first.
std::vector<const KernelTable*> get_supported_tables() {
  std::vector<const KernelTable*> tables;
#if defined(__x86_64__)
  __builtin_cpu_init();
#endif
#if defined(MOE_HAS_avx512)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    tables.push_back(&avx512_kernels);
  }
#endif
#if defined(MOE_HAS_avx2)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    tables.push_back(&avx2_kernels);
  }
#endif
#if defined(MOE_HAS_baseline)
  tables.push_back(&baseline_kernels);
#endif
  if (tables.empty()) {
    throw std::runtime_error(
        "The CPU kernels were built with MOE_HOST_ISA_ONLY=ON for an instruction set that this "
        "processor does not support. Delete the build directory and rebuild on this machine.");
  }
  return tables;
}

std::atomic<const KernelTable*>& get_selected_table() {
  static std::atomic<const KernelTable*> table{get_supported_tables().front()};
  return table;
}

}  // namespace

std::vector<std::string> get_instruction_sets() {
  std::vector<std::string> names;
  for (const KernelTable* table : get_supported_tables()) names.emplace_back(table->name);
  return names;
}

void select_kernels(const std::string& instruction_set) {
  for (const KernelTable* table : get_supported_tables()) {
    if (table->name == instruction_set) return get_selected_table().store(table);
  }
  throw std::invalid_argument("Instruction set " + instruction_set +
                              " is not compiled in, or this processor does not support it.");
}

const KernelTable& get_kernels() { return *get_selected_table(); }

}  // namespace moe_core::cpu
