// The routing kernel. A block is one warp, and handles one token.
#pragma once

#include "moe/top_k.cuh"
#include "ptx/sync.cuh"

template <class Config>
struct Route {
  using Router = typename Config::Router;

  Router router;
  typename Config::Id* ids;
  typename Config::Score* scores;

  void run() const {
    router.prefetch_inputs(blockIdx.x);
    pdl_wait();
    pdl_launch_dependents();
    const auto& selection = router.template select<true>(blockIdx.x, Router::kTopK);
    for (int k = threadIdx.x; k < Router::kTopK; k += kWarpSize) {
      const int64 pair = int64(blockIdx.x) * Router::kTopK + k;
      ids[pair] = selection.ids[k];
      scores[pair] = from_float<typename Config::Score>(selection.scores[k]);
    }
  }
};
