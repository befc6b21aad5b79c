// Merges the splits of a decode step, which arrive from other blocks of the same kernel.
#pragma once

#include "attention/problem.cuh"
#include "common/warp.cuh"
#include "ptx/sync.cuh"

// Passes two floats between blocks, through uninitialized global memory.
//
// The payload and a tag travel in one atomic 16-byte access, so no fence is needed. The one
// receiver erases the tag before its kernel ends. Memory thus holds it only while a message is
// pending, and needs no initialization; unrelated data matches with a probability of 2^-64.
struct alignas(16) Mailbox {
  static constexpr uint64 kTag = 0x7fd3'7fa9'ffb5'7f8dull;  // NaN in every float dtype up to fp32.

  uint64 payload, tag;

  void send(float2 message) {
    store(__float_as_uint(message.x) | uint64(__float_as_uint(message.y)) << 32, kTag);
  }

  void clear() { store(0, 0); }

  Mailbox poll() const {
    Mailbox copy;
    asm volatile("{ .reg .b128 x; ld.relaxed.gpu.global.b128 x, [%2]; mov.b128 {%0, %1}, x; }"
                 : "=l"(copy.payload), "=l"(copy.tag)
                 : "l"(this)
                 : "memory");
    return copy;
  }

  bool has_message() const { return tag == kTag; }
  float2 get_message() const { return {__uint_as_float(payload), __uint_as_float(payload >> 32)}; }

  void store(uint64 low, uint64 high) {
    asm volatile(
        "{ .reg .b128 x; mov.b128 x, {%1, %2}; st.relaxed.gpu.global.b128 [%0], x; }" ::"l"(this),
        "l"(low), "l"(high)
        : "memory");
  }
};

// One split's result for 16 columns of one head.
struct alignas(32) PartialResult {
  static constexpr int kPairs = 8;

  Mailbox outputs[kPairs], statistics;  // The unnormalized output; the maximum and the sum.
};

static_assert(sizeof(PartialResult) == 160, "The host allocates this size.");

// A thread merges one pair of columns over every `1 << log2_lanes`-th split. All readers of a
// `PartialResult` are in one warp.
template <class Config>
struct SplitMerger {
  using Problem = AttentionProblem<Config>;
  static constexpr int kHeads = Config::kKeyHeads * Config::kGroupSize;
  static constexpr int kUnitsPerHead = ceil_div(Config::kValueSize, 2 * PartialResult::kPairs);
  static constexpr int kMaxSplitsPerLane = 8, kLongContext = 8192;

  PartialResult* results;  // [sequence][head][unit][split]
  int64 unit_count, split_count, log2_lanes;

  PartialResult* get_results(uint32 unit) const { return results + unit * uint32(split_count); }

  struct Total {
    float2 output;
    float maximum, sum;
  };

  // Waits for `count` results that are `lanes` apart, and merges them with those of adjacent lanes.
  template <int MaxCount>
  static Total receive(PartialResult* first, int count, int lanes, int pair) {
    Mailbox outputs[MaxCount], statistics[MaxCount];
#pragma unroll
    for (int i = 0; i < MaxCount; ++i) {
      outputs[i] = {0, Mailbox::kTag};
      statistics[i] = {__float_as_uint(kLowestFloat), Mailbox::kTag};
    }
    // Skipping the mailboxes that have arrived would make ptxas serialize the loads.
    for (bool is_complete = false; !is_complete;) {
#pragma unroll
      for (int i = 0; i < MaxCount; ++i) {
        if (i >= count) continue;
        outputs[i] = first[i * lanes].outputs[pair].poll();
        statistics[i] = first[i * lanes].statistics.poll();
      }
      is_complete = true;
#pragma unroll
      for (int i = 0; i < MaxCount; ++i) {
        is_complete &= outputs[i].has_message() & statistics[i].has_message();
      }
    }
    Total total = {{0, 0}, kLowestFloat, 0};
#pragma unroll
    for (const Mailbox& box : statistics) total.maximum = fmaxf(total.maximum, box.get_message().x);
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      total.maximum =
          fmaxf(total.maximum, __shfl_xor_sync(~0u, total.maximum, distance & (lanes - 1)));
    }
#pragma unroll
    for (int i = 0; i < MaxCount; ++i) {
      const float weight = Problem::exponentiate(statistics[i].get_message().x - total.maximum);
      total.output.x = fmaf(outputs[i].get_message().x, weight, total.output.x);
      total.output.y = fmaf(outputs[i].get_message().y, weight, total.output.y);
      total.sum = fmaf(statistics[i].get_message().y, weight, total.sum);
    }
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      if (distance >= lanes) break;
      total.output.x += __shfl_xor_sync(~0u, total.output.x, distance);
      total.output.y += __shfl_xor_sync(~0u, total.output.y, distance);
      total.sum += __shfl_xor_sync(~0u, total.sum, distance);
    }
    return total;
  }

  // `get_context(position)` tells how many splits are active.
  template <class GetContext>
  void run(const Problem& problem, uint32 block, uint32 block_count, GetContext get_context) const {
    const int lanes = 1 << log2_lanes, lane = threadIdx.x & (lanes - 1);
    const uint32 thread_count = unit_count * PartialResult::kPairs << log2_lanes;
    for (uint32 base = block * Config::kThreads; base < thread_count;
         base += block_count * Config::kThreads) {
      const uint32 item = min(base + threadIdx.x, thread_count - 1) >> log2_lanes;
      const uint32 unit = item / PartialResult::kPairs, pair = item % PartialResult::kPairs;
      const int sequence = unit / kUnitsPerHead / kHeads, head = unit / kUnitsPerHead % kHeads;
      const int column = item % (kUnitsPerHead * PartialResult::kPairs) * 2;
      PartialResult* first = compute_here(get_results(unit) + lane);
      auto* out = compute_here(&problem.out(sequence, head, 0) + column);
      prefetch_l2(problem.sinks + head);
      if (base == block * Config::kThreads) {  // A poll that misses L2 would wait for DRAM.
        const int predicted = get_context(problem.load_position(sequence)).active_splits;
        for (int i = 0; i + lane < predicted; i += lanes) {
          prefetch_l2(pair % 2 ? &first[i].statistics : first[i].outputs + pair);
        }
      }
      pdl_wait();

      const auto context = get_context(problem.load_position(sequence));
      const bool is_active = base + threadIdx.x < thread_count && context.active_splits > 1;
      const int count = is_active ? (context.active_splits - lane + lanes - 1) >> log2_lanes : 0;
      if (!__any_sync(~0u, is_active)) continue;
      const float sink = problem.load_sink(head);
      const auto gates = problem.load_gate(sequence, head, 0, min(column, Config::kValueSize - 2));
      // Polling every split throughout a long context would take L2 bandwidth from the workers.
      if (count > 0 && context.key_count > kLongContext) {
        while (!first->statistics.poll().has_message()) continue;
      }
      const Total total = __all_sync(~0u, count <= 2)
                              ? receive<2>(first, count, lanes, pair)
                              : receive<kMaxSplitsPerLane>(first, count, lanes, pair);
      const float factor = problem.get_normalizer(total.maximum, total.sum, sink, context.position);
      if (is_active && lane == 0 && column < Config::kValueSize) {
        Problem::store_output(out, total.output.x, total.output.y, factor, gates);
      }
      __syncwarp();  // Other lanes read the same statistics.
      for (int i = 0; i < count; ++i) {
        first[i * lanes].outputs[pair].clear();
        if (pair == 0) first[i * lanes].statistics.clear();
      }
    }
  }
};
