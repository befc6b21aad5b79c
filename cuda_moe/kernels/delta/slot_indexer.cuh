// Selects the slot from which a sequence reads its window or state, and the slot to which each
// token writes it.
#pragma once

#include "common/types.cuh"

// A slot is a row of an array. A negative slot means none. Unless `Config::kInPlace`, every token
// writes its own row of a new array.
template <class Config>
struct SlotIndexer {
  using Slot = typename Config::Slot;
  using Target = typename Config::Target;

  const Slot* slots;
  const Target* targets;
  int64 pool_size, token_count;

  int64 check_slot(int64 slot) const { return slot >= 0 && slot < pool_size ? slot : -1; }

  int64 get_source(int64 sequence) const {
    if constexpr (is_present_v<Slot>) return check_slot(slots[sequence]);
    return sequence;
  }

  // For prefetches before `pdl_wait`. The result may be stale, but the volatile load leaves no
  // stale line in L1.
  int64 predict_source(int64 sequence) const {
    if constexpr (is_present_v<Slot>) {
      return check_slot(static_cast<const volatile Slot*>(slots)[sequence]);
    }
    return sequence;
  }

  int64 get_target(int64 sequence, int64 token, int64 source) const {
    if constexpr (is_present_v<Target>) return check_slot(targets[sequence * token_count + token]);
    if constexpr (Config::kInPlace) return token == token_count - 1 ? source : -1;
    return sequence * token_count + token;
  }
};
