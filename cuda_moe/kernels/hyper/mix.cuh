// The split-K GEMM that projects the streams to the mix, optionally fused with their expansion. A
// block takes one K slice of every stream, and writes a partial mix that `HyperEnter` reduces.
//
// Tokens are the 16 MMA rows and the mix is the MMA columns, because its usual size, 24, is a
// multiple of 8. The order within a dot product is arbitrary, so a lane takes consecutive columns
// of both weights and streams.
#pragma once

#include "common/warp.cuh"
#include "hyper/expansion.cuh"
#include "ptx/mma.cuh"
#include "ptx/sync.cuh"

template <class Config>
struct Mixer {
  using Weight = typename Config::Weight;
  using Stream = typename Config::Stream;
  static constexpr int kStreams = Config::kStreams, kWidth = Config::kWidth;
  static constexpr int kSlices = Config::kSlices, kBlocksPerSlice = Config::kBlocksPerSlice;
  static constexpr int kColumnsPerLane = Config::kColumnsPerLane;
  static constexpr int kBlockColumns = 4 * kColumnsPerLane;  // Of one K block.
  static constexpr int kMixSize = kStreams * (kStreams + 2);
  static constexpr int kNTiles = ceil_div(kMixSize, kMmaColumns);
  static constexpr int kPaddedMixSize = kNTiles * kMmaColumns;
  static constexpr int kWeightTerms = Config::kWeightSplitTerms;
  static constexpr bool kExpands = Expansion<Config>::kIsEnabled;
  using StreamVector = RowVector<Stream, kColumnsPerLane, kWidth>;
  using WeightVector = RowVector<Weight, kColumnsPerLane, kWidth>;
  using Inputs = typename Expansion<Config>::template Inputs<kColumnsPerLane>;
  using Coefficients = typename Expansion<Config>::Coefficients;

  // One split-bf16 term of a lane's weights.
  struct alignas(2 * kColumnsPerLane) WeightFragment {
    bfloat162 registers[kColumnsPerLane / 2];
  };

  Expansion<Config> expansion;
  const Weight* weights;
  int64 weight_stride, token_count;
  float* partials;  // [token][slice][kPaddedMixSize]

  static int get_slice() { return blockIdx.x % kSlices; }
  static int get_column(int k_block) {
    const int column = (get_slice() * kBlocksPerSlice + k_block) * kBlockColumns +
                       get_quad_lane() * kColumnsPerLane;
    __builtin_assume(column >= 0 && column < kSlices * kBlocksPerSlice * kBlockColumns);
    return column;
  }

  // Out-of-bounds rows repeat the last row. Their results are never read.
  const Weight* get_weight_row(int n_tile, int stream) const {
    return weights + min(n_tile * kMmaColumns + get_quad_index(), kMixSize - 1) * weight_stride +
           int64(stream) * kWidth;
  }

  // Out-of-bounds tokens repeat the last token. Their results are not stored.
  int64 get_token(int64 first_token, int r) const {
    return min(first_token + get_quad_index() + 8 * r, token_count - 1);
  }
  bool has_token(int64 first_token, int r) const {
    return first_token + get_quad_index() + 8 * r < token_count;
  }

  float* get_partial(int64 token) const {
    return partials + (token * kSlices + get_slice()) * kPaddedMixSize;
  }

  static void split_weights(const WeightVector& loaded, WeightFragment (&terms)[kWeightTerms]) {
#pragma unroll
    for (int i = 0; i < kColumnsPerLane / 2; ++i) {
      const auto split =
          loaded.words.template split_elements<Weight, kWeightTerms>(2 * i, 2 * i + 1);
#pragma unroll
      for (int t = 0; t < kWeightTerms; ++t) terms[t].registers[i] = split.term[t];
    }
  }

  StreamVector expand_and_store(const Inputs& inputs, const Coefficients& coefficients,
                                int64 first_token, int r, int stream, int k_block) const {
    const StreamVector values = inputs.compute_stream(coefficients);
    if (has_token(first_token, r)) {
      values.store(expansion.expanded + expansion.get_row_offset(get_token(first_token, r), stream),
                   get_column(k_block));
    }
    return values;
  }

  // Tensor cores truncate when they accumulate, so each K block is added on CUDA cores.
  static void multiply_block(Accumulator& acc, const StreamVector (&values)[2],
                             const WeightFragment (&terms)[kWeightTerms]) {
    constexpr int kStreamTerms = kSplitTermsOf<Stream>;
    Accumulator partial = {};
#pragma unroll
    for (int first = 0; first < kColumnsPerLane; first += 4) {
      SplitBf16<kStreamTerms> a[2][2];
      SplitBf16<kWeightTerms> b[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int k = first + 2 * i;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          a[r][i] = values[r].words.template split_elements<Stream, kStreamTerms>(k, k + 1);
        }
#pragma unroll
        for (int t = 0; t < kWeightTerms; ++t) b[i].term[t] = terms[t].registers[k / 2];
      }
      mma(partial, a, b);
    }
    add_fragment(acc, to_float4(partial));
  }
};

// A thread block takes one K block of 16 tokens. It has one warp per stream, so that all loads are
// issued at once.
template <class Config>
struct HyperMixSmallM {
  using Mix = Mixer<Config>;
  static constexpr int kNTiles = Mix::kNTiles, kPaddedMixSize = Mix::kPaddedMixSize;

  Mix mixer;

  void run() const {
    const int64 first_token = int64(blockIdx.x / Config::kSlices) * kMmaRows;
    const int stream = get_warp_index(), column = Mix::get_column(0);
    if (column < Config::kWidth) {
#pragma unroll
      for (int n = 0; n < kNTiles; ++n) prefetch_l2(mixer.get_weight_row(n, stream) + column);
      if (stream < 2) mixer.expansion.prefetch_inputs(mixer.get_token(first_token, stream), column);
    }
    pdl_wait();
    pdl_launch_dependents();

    typename Mix::WeightVector weights[kNTiles];
    typename Mix::Inputs inputs[2];
    typename Mix::Coefficients coefficients[2];
    typename Mix::StreamVector values[2];
#pragma unroll
    for (int n = 0; n < kNTiles; ++n) weights[n].load(mixer.get_weight_row(n, stream), column);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int64 token = mixer.get_token(first_token, r);
      if constexpr (Mix::kExpands) {
        inputs[r].load(mixer.expansion, token, column);
        coefficients[r] = mixer.expansion.load_coefficients(token, stream);
      } else {
        values[r].load(mixer.expansion.streams + mixer.expansion.get_row_offset(token, stream),
                       column);
      }
    }
    scheduling_barrier();
    if constexpr (Mix::kExpands) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        values[r] = mixer.expand_and_store(inputs[r], coefficients[r], first_token, r, stream, 0);
      }
    }

    __shared__ float stream_sums[Config::kStreams][kMmaRows][kPaddedMixSize];
#pragma unroll
    for (int n = 0; n < kNTiles; ++n) {
      typename Mix::WeightFragment terms[Mix::kWeightTerms];
      Mix::split_weights(weights[n], terms);
      Accumulator acc = {};
      Mix::multiply_block(acc, values, terms);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        stream_sums[stream][get_quad_index() + i / 2 * 8]
                   [n * kMmaColumns + 2 * get_quad_lane() + i % 2] = acc[i / 2][i % 2];
      }
    }
    __syncthreads();
    const int count = min(mixer.token_count - first_token, int64(kMmaRows)) * kPaddedMixSize;
    for (int i = threadIdx.x; i < count; i += Config::kThreads) {
      float sum = 0;
#pragma unroll
      for (const auto& sums : stream_sums) sum += sums[i / kPaddedMixSize][i % kPaddedMixSize];
      mixer.get_partial(first_token + i / kPaddedMixSize)[i % kPaddedMixSize] = sum;
    }
  }
};

// A thread block splits its slice of the weights into bf16 terms once, in shared memory. Each group
// of `kSplitK` warps then takes 16 tokens at a time. Its warps divide the K blocks, so that global
// accesses cover long contiguous ranges.
template <class Config>
struct HyperMixLargeM {
  using Mix = Mixer<Config>;
  using WeightFragment = typename Mix::WeightFragment;
  using Coefficients = typename Mix::Coefficients;
  using WeightTile = WeightFragment[Mix::kWeightTerms][kWarpSize];
  static constexpr int kWarps = Config::kThreads / kWarpSize, kStreams = Config::kStreams;
  static constexpr int kNTiles = Mix::kNTiles, kDepth = Config::kPrefetchDepth;
  static constexpr int kSplitK = Config::kSplitK, kGroups = kWarps / kSplitK;
  static constexpr int kBlocksPerWarp = Config::kBlocksPerSlice / kSplitK;

  Mix mixer;

  // `tiles` is [K block][stream][N tile].
  void stage_weights(WeightTile* tiles) const {
    constexpr int kTiles = Config::kBlocksPerSlice * kStreams * kNTiles;
    constexpr int kLoadsInFlight = const_min(6, ceil_div(kTiles, kWarps));
    for (int first = get_warp_index(); first < kTiles; first += kLoadsInFlight * kWarps) {
      typename Mix::WeightVector weights[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int tile = min(first + i * kWarps, kTiles - 1), row = tile / kNTiles;
        weights[i].load(mixer.get_weight_row(tile % kNTiles, row % kStreams),
                        Mix::get_column(row / kStreams));
      }
      scheduling_barrier();
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (first + i * kWarps >= kTiles) break;
        WeightFragment terms[Mix::kWeightTerms];
        Mix::split_weights(weights[i], terms);
#pragma unroll
        for (int t = 0; t < Mix::kWeightTerms; ++t) {
          tiles[first + i * kWarps][t][get_lane_index()] = terms[t];
        }
      }
    }
    __syncthreads();
  }

  static Coefficients broadcast_in_quad(Coefficients coefficients, int quad_lane) {
    coefficients.post = __shfl_sync(~0u, coefficients.post, quad_lane, 4);
#pragma unroll
    for (float& weight : coefficients.comb) weight = __shfl_sync(~0u, weight, quad_lane, 4);
    return coefficients;
  }

  // Reduces into the first warp of each group.
  static void reduce_split_k(Accumulator (&acc)[kNTiles], int warp) {
    __shared__ float4 warp_sums[kWarps][kNTiles][kWarpSize];
    const auto sync_group = [=] { named_barrier_sync<kSplitK * kWarpSize>(1 + warp / kSplitK); };
    sync_group();  // The first warp may still be reading the sums of the previous tile.
#pragma unroll
    for (int n = 0; n < kNTiles; ++n) warp_sums[warp][n][get_lane_index()] = to_float4(acc[n]);
    sync_group();
    if (warp % kSplitK) return;
#pragma unroll
    for (int i = kNTiles; i < kSplitK * kNTiles; ++i) {
      add_fragment(acc[i % kNTiles], warp_sums[warp + i / kNTiles][i % kNTiles][get_lane_index()]);
    }
  }

  void compute_tile(const WeightTile* tiles, int64 first_token, int warp) const {
    // To save registers, a token's coefficients are distributed over the lanes of its quad.
    Coefficients coefficients[2][ceil_div(kStreams, 4)];
#pragma unroll
    for (int i = 0; i < 2 * ceil_div(kStreams, 4); ++i) {
      const int stream = min(i / 2 * 4 + get_quad_lane(), kStreams - 1);
      coefficients[i % 2][i / 2] =
          mixer.expansion.load_coefficients(mixer.get_token(first_token, i % 2), stream);
    }
    Accumulator acc[kNTiles] = {};
#pragma unroll 1
    for (int offset = 0; offset < kBlocksPerWarp; offset += kDepth) {
      const int first_block = warp % kSplitK * kBlocksPerWarp + offset;
      typename Mix::Inputs inputs[kDepth][2];
#pragma unroll
      for (int i = 0; i < 2 * kDepth; ++i) {
        inputs[i / 2][i % 2].load(mixer.expansion, mixer.get_token(first_token, i % 2),
                                  Mix::get_column(first_block + i / 2));
      }
      scheduling_barrier();
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        typename Mix::StreamVector values[kStreams][2];
#pragma unroll
        for (int i = 0; i < 2 * kStreams; ++i) {
          const int r = i / kStreams, stream = i % kStreams;
          if constexpr (Mix::kExpands) {
            if (stream == 0) scheduling_barrier();
            const auto broadcast = broadcast_in_quad(coefficients[r][stream / 4], stream % 4);
            values[stream][r] = mixer.expand_and_store(inputs[d][r], broadcast, first_token, r,
                                                       stream, first_block + d);
          } else {
            values[stream][r] = inputs[d][r].streams[stream];
          }
        }
#pragma unroll
        for (int i = 0; i < kStreams * kNTiles; ++i) {
          // Without the barrier, ptxas hoists so many loads that registers spill.
          if (i % kNTiles == 0) scheduling_barrier();
          WeightFragment terms[Mix::kWeightTerms];
#pragma unroll
          for (int t = 0; t < Mix::kWeightTerms; ++t) {
            terms[t] = tiles[(first_block + d) * kStreams * kNTiles + i][t][get_lane_index()];
          }
          Mix::multiply_block(acc[i % kNTiles], values[i / kNTiles], terms);
        }
      }
    }
    if constexpr (kSplitK > 1) reduce_split_k(acc, warp);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (warp % kSplitK || !mixer.has_token(first_token, r)) continue;
      float2* dst = reinterpret_cast<float2*>(mixer.get_partial(mixer.get_token(first_token, r)));
#pragma unroll
      for (int n = 0; n < kNTiles; ++n) dst[4 * n + get_quad_lane()] = {acc[n][r][0], acc[n][r][1]};
    }
  }

  void run() const {
    extern __shared__ uint4 shared_memory[];
    WeightTile* tiles = reinterpret_cast<WeightTile*>(shared_memory);
    pdl_wait();
    pdl_launch_dependents();
    stage_weights(tiles);
    // Consecutive token tiles go to different thread blocks, which balances the last wave.
    const int block_count = gridDim.x / Config::kSlices, block = blockIdx.x / Config::kSlices;
    // The shuffle tells the compiler that the index is warp-uniform.
    const int warp = __shfl_sync(~0u, get_warp_index(), 0, kWarpSize);
    for (int64 first_token = (warp / kSplitK * block_count + block) * kMmaRows;
         first_token < mixer.token_count; first_token += kGroups * block_count * kMmaRows) {
      compute_tile(tiles, first_token, warp);
    }
  }
};
