// Thread indices and warp reductions.
#pragma once

constexpr int kWarpSize = 32;

inline int get_warp_index() { return threadIdx.x / kWarpSize; }
inline int get_lane_index() { return threadIdx.x % kWarpSize; }

// A quad is four consecutive lanes, which share a row of an MMA fragment. The PTX manual calls
// these two indices groupID and threadID_in_group.
inline int get_quad_index() { return threadIdx.x % kWarpSize / 4; }
inline int get_quad_lane() { return threadIdx.x % 4; }

// Butterfly sum over `Lanes` lanes that are `Stride` apart. It is bitwise identical in all of them.
template <int Lanes = kWarpSize, int Stride = 1>
inline float warp_reduce_sum(float value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = __fadd_rn(value, __shfl_xor_sync(~0u, value, distance * Stride));
  }
  return value;
}

// A kernel may call this once per `Threads`, since no barrier protects the previous call's sums.
template <int Threads>
inline float block_reduce_sum(float value) {
  __shared__ float warp_sums[Threads / kWarpSize];
  value = warp_reduce_sum(value);
  if (get_lane_index() == 0) warp_sums[get_warp_index()] = value;
  __syncthreads();
  value = 0;
#pragma unroll
  for (float partial : warp_sums) value += partial;
  return value;
}

template <class T>
inline T warp_reduce_max(T value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}
