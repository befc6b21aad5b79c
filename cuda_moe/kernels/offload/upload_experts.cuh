// Executes a list of copies, for a device cache that the host manages.
#pragma once

#include "offload/expert_copier.cuh"

template <class Config>
struct UploadExperts {
  const int2* copies;  // {host slot, device slot}
  int64 copy_count;
  ExpertArray arrays[Config::kArrays];

  void run() const {
    ExpertCopier<Config> copier;
    for (int i = 0; i < copy_count; ++i) copier.copy_expert(arrays, copies[i].x, copies[i].y);
  }
};
