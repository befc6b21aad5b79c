// Applies the repetition penalty, and reduces each chunk of logits with one warp. With a filter, it
// stores them for `SelectToken`. Without one it adds the noise, so that only a maximum remains.
#pragma once

#include "step/sampling.cuh"

template <class Config>
struct SummarizeLogits {
  static constexpr int kVocabulary = Config::kVocabulary, kChunkSize = Config::kChunkSize;
  static constexpr int kChunks = ceil_div(kVocabulary, kChunkSize);
  static constexpr int kWarps = Config::kThreads / kWarpSize, kPerLane = kChunkSize / kWarpSize;
  static constexpr int kBlocksPerRow = ceil_div(kChunks, kWarps);

  SamplingBatch batch;
  const typename Config::Logit* input;

  void run() const {
    const int64 row = blockIdx.x / kBlocksPerRow;
    const int chunk = blockIdx.x % kBlocksPerRow * kWarps + get_warp_index();
    const int first_token = chunk * kChunkSize + get_lane_index();
    pdl_wait();
    pdl_launch_dependents();
    if (chunk >= kChunks) return;

    float values[kPerLane];
    uint8 flags[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int token = min(first_token + i * kWarpSize, kVocabulary - 1);
      values[i] = to_float(input[row * kVocabulary + token]);
      flags[i] = batch.flags[row * kVocabulary + token];
    }
    const SamplingSettings settings = *batch.settings;
    const GumbelNoise noise(settings, row, batch.positions[row] + 1);
    const float penalty = settings.repetition_penalty;
    const bool adds_noise = settings.temperature > 0 && !settings.has_filter();

    Candidate best = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int token = first_token + i * kWarpSize;
      float& value = values[i];
      if (token >= kVocabulary) continue;
      if (flags[i] & kSeenFlag) value = value < 0 ? value * penalty : value / penalty;
      if (settings.has_filter()) batch.logits[row * kVocabulary + token] = value;
      best =
          max(best, pack_candidate(adds_noise ? noise.perturb_logit(value, token) : value, token));
    }
    best = warp_reduce_max(best);

    float mass = 0;
    if (settings.has_filter()) {
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        // fminf maps the NaN of a chunk whose logits are all -infinity to 0.
        const float distance = fminf(values[i] - get_score(best), 0);
        if (first_token + i * kWarpSize < kVocabulary) {
          mass += __expf(distance * settings.get_inverse_temperature());
        }
      }
      mass = warp_reduce_sum(mass);
    }
    if (get_lane_index() == 0) batch.chunks[row * kChunks + chunk] = {best, mass};
  }
};
