// Stages a warp tile's weights in shared memory with cp.async, which keeps far more bytes in flight
// than registers could. `Config::kSplitK` warps take the K blocks round-robin: in each iteration,
// the warp with split-K index `k_rank` handles block `iteration * kSplitK + k_rank`.
#pragma once

#include "gemm/warp_tile.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/sync.cuh"

// `Bytes` from each of the 16 rows of an MMA tile, zero-filled past the end of a row.
template <int Bytes, int RowBytes, int MaxAccessBytes>
struct alignas(MaxAccessBytes) SharedTile {
  static constexpr int kAlignment = const_min(get_alignment(Bytes), get_alignment(RowBytes));
  static constexpr int kAccessBytes = const_max(4, const_min(kAlignment, MaxAccessBytes));
  // cp.async copies aligned words, so a row that starts inside a word keeps its misalignment.
  static constexpr bool kIsMisaligned = kAlignment < 4;
  static constexpr int kCopyBytes = Bytes + 4 * kIsMisaligned;
  // Narrow reads have no bank conflicts if the pitch is an odd number of words.
  static constexpr int kPitch = MaxAccessBytes == 4 ? Bytes + 4 : kCopyBytes;

  char rows[2][8][kPitch];

  // The byte offset of a lane's row `r` from its row 0.
  static constexpr int get_row_offset(int r) { return r * 8 * kPitch; }
  static int get_misalignment(const char* row) { return kIsMisaligned ? uint64(row) % 4 : 0; }

  uint32 get_lane_address() const { return to_shared_address(rows[0][get_quad_index()]); }

  // `Lanes` lanes copy one row. This lane's first access is at byte `tile_offset` of the tile's
  // row, and at byte `row_offset` of the source row.
  template <int Lanes, CacheHint Hint>
  static void copy_row(uint32 dst, const char* src, int tile_offset, int row_offset) {
#pragma unroll
    for (int byte = 0; byte < kCopyBytes; byte += Lanes * kAccessBytes) {
      if (byte + Lanes * kAccessBytes > kCopyBytes && byte + tile_offset >= kCopyBytes) return;
      const int remaining = RowBytes % Bytes ? RowBytes - row_offset - byte : kAccessBytes;
      const int src_bytes = remaining <= 0  ? 0
                            : kIsMisaligned ? min(remaining, kAccessBytes)
                                            : kAccessBytes;
      cp_async<kAccessBytes, Hint>(dst + byte, src + byte, src_bytes);
    }
  }
};

// Loads one warp's codes of one MMA tile, one K block per stage.
template <class Layout, class Config>
struct CodeLoader {
  static constexpr int kBlockBytes = kBlockK * Layout::Decoder::kBits / 8;
  static constexpr int kChunkWords = kBlockBytes / 16, kIncrement = Config::kSplitK * kBlockBytes;
  using Tile = SharedTile<kBlockBytes, WeightMatrix<Layout>::kRowBytes, 16>;
  using Storage = Tile[Config::kStages][Config::kSplitK];

  int tile_offset = get_quad_lane() * Tile::kAccessBytes, row_offset, misalignments[2];
  const char* src[2];  // Pre-incremented, as in `InputLoader`.
  uint32 dst, chunk_address;

  CodeLoader(const Storage& storage, const char* first_row, const char* second_row, uint32 k_rank)
      : row_offset(k_rank * kBlockBytes + tile_offset),
        misalignments{Tile::get_misalignment(first_row), Tile::get_misalignment(second_row)},
        src{first_row + (row_offset - misalignments[0]) - kIncrement,
            second_row + (row_offset - misalignments[1]) - kIncrement},
        dst(keep_in_register(storage[0][k_rank].get_lane_address() + tile_offset)),
        chunk_address(keep_in_register(storage[0][k_rank].get_lane_address() +
                                       get_quad_lane() * kBlockBytes / 4)) {}

  // Must be called for consecutive iterations.
  void copy_block(uint32 iteration, uint32 stage) {
    const uint32 stage_dst = dst + stage * sizeof(Tile[Config::kSplitK]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      src[r] = keep_in_register(src[r] + kIncrement);
      Tile::template copy_row<4, CacheHint::prefetch_line>(
          stage_dst + Tile::get_row_offset(r), src[r], tile_offset,
          iteration * kIncrement + row_offset - misalignments[r]);
    }
  }

  WordArray<kChunkWords> read_chunk(uint32 stage, int r) const {
    struct alignas(Tile::kIsMisaligned ? 4 : get_alignment(4 * kChunkWords)) AlignedChunk
        : WordArray<kChunkWords> {};
    const char* bytes = from_shared_address(chunk_address + stage * sizeof(Tile[Config::kSplitK])) +
                        Tile::get_row_offset(r);
    AlignedChunk result = *reinterpret_cast<const AlignedChunk*>(bytes);
#pragma unroll
    for (int i = 0; Tile::kIsMisaligned && i < kChunkWords; ++i) {
      const uint32 next_word = reinterpret_cast<const uint32*>(bytes)[i + 1];
      result.word[i] = __funnelshift_r(result.word[i], next_word, 8 * misalignments[r]);
    }
    return result;
  }
};

// Loads the scales, or the offsets, of one MMA tile. Those of one K block are much smaller than a
// memory transaction, so the split-K warps together copy a scale stage of
// `Config::kScaleStageBlocks` K blocks. Scale stages are double-buffered.
template <class T, int GroupSize, class Layout, class Config>
struct ScaleLoader {
  static constexpr int kBlockBytes = kBlockK / GroupSize * sizeof(T);
  static constexpr int kStageBlocks = Config::kScaleStageBlocks;
  static constexpr int kStageIterations = kStageBlocks / Config::kSplitK;
  static constexpr int kBuffers = Layout::kColumns > (kStageBlocks * kBlockK) ? 2 : 1;
  static_assert(kStageBlocks % Config::kSplitK == 0 &&
                (kBuffers == 1 || kStageIterations >= Config::kStages - 1));
  using Tile = SharedTile<kStageBlocks * kBlockBytes, Layout::kColumns / GroupSize * sizeof(T), 4>;
  using Storage = Tile[kBuffers];

  uint32 group_address;
  int misalignments[2];

  ScaleLoader(const Storage& storage, const char* first_row, const char* second_row, uint32 k_rank)
      : group_address(
            keep_in_register<uint32>(storage[0].get_lane_address() + k_rank * kBlockBytes +
                                     get_quad_lane() * kChunkSize / GroupSize * sizeof(T))),
        misalignments{Tile::get_misalignment(first_row), Tile::get_misalignment(second_row)} {}

  void copy_stage(Storage& storage, uint32 scale_stage, int r, const char* row,
                  uint32 k_rank) const {
    const int tile_offset = (k_rank * 4 + get_quad_lane()) * Tile::kAccessBytes;
    const int row_offset =
        scale_stage * kStageBlocks * kBlockBytes + tile_offset - misalignments[r];
    const uint32 dst =
        storage[scale_stage % kBuffers].get_lane_address() + Tile::get_row_offset(r) + tile_offset;
    Tile::template copy_row<4 * Config::kSplitK, CacheHint::none>(dst, row + row_offset,
                                                                  tile_offset, row_offset);
  }

  RawScalar<T> read_scalar(uint32 iteration, int r, int index) const {
    using Bits =
        conditional_t<sizeof(T) == 4, uint32, conditional_t<sizeof(T) == 2, uint16, uint8>>;
    const uint32 scale_stage = kBuffers > 1 ? iteration / kStageIterations : 0;
    const uint32 offset =
        scale_stage % 2 * sizeof(Tile) +
        (iteration - scale_stage * kStageIterations) * Config::kSplitK * kBlockBytes;
    const char* bytes =
        from_shared_address(group_address + misalignments[r] + offset) + Tile::get_row_offset(r);
    return {reinterpret_cast<const Bits*>(bytes)[index]};
  }
};

template <int GroupSize, class Layout, class Config>
struct ScaleLoader<None, GroupSize, Layout, Config> {
  using Storage = None;

  ScaleLoader(const Storage&, const char*, const char*, uint32) {}
  void copy_stage(Storage&, uint32, int, const char*, uint32) const {}
  RawScalar<None> read_scalar(uint32, int, int) const { return {}; }
};

template <class Layout, class Config>
struct MmaTileLoader {
  using Decoder = typename Layout::Decoder;
  using Codes = CodeLoader<Layout, Config>;
  using Scales = ScaleLoader<typename Decoder::Scale, Decoder::kGroupSize, Layout, Config>;
  using Offsets = ScaleLoader<typename Decoder::Offset, Decoder::kOffsetGroupSize, Layout, Config>;

  struct Storage {
    typename Codes::Storage codes;
    typename Scales::Storage scales;
    typename Offsets::Storage offsets;
  };

  Storage& storage;
  const WeightIterator<Layout>& base;  // Stays at column 0.
  int row_offsets[2];                  // Of the lane's two rows, from `base`.
  uint32 k_rank;
  Codes codes{storage.codes, base.get_codes(row_offsets[0]), base.get_codes(row_offsets[1]),
              k_rank};
  Scales scales{storage.scales, base.get_scales(row_offsets[0]), base.get_scales(row_offsets[1]),
                k_rank};
  Offsets offsets{storage.offsets, base.get_offsets(row_offsets[0]),
                  base.get_offsets(row_offsets[1]), k_rank};

  void copy_scales(uint32 scale_stage) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      scales.copy_stage(storage.scales, scale_stage, r, base.get_scales(row_offsets[r]), k_rank);
      offsets.copy_stage(storage.offsets, scale_stage, r, base.get_offsets(row_offsets[r]), k_rank);
    }
  }

  ScaledChunk<Layout> read_chunk(uint32 iteration, uint32 stage, int r) const {
    ScaledChunk<Layout> chunk = {codes.read_chunk(stage, r)};
#pragma unroll
    for (int i = 0; i < chunk.kScaleCount; ++i) {
      chunk.scales[i] = scales.read_scalar(iteration, r, i);
    }
    chunk.offset = offsets.read_scalar(iteration, r, 0);
    return chunk;
  }
};

// Loads both MMA tiles of a `WarpTile`.
template <class Tile, class Config>
struct WeightLoader {
  using First = MmaTileLoader<typename Config::Experts::Gate, Config>;
  using Second = MmaTileLoader<typename Config::Experts::Up, Config>;

  struct Storage {
    typename First::Storage first;
    typename Second::Storage second;
  };

  First first;
  Second second;

  WeightLoader(Storage& storage, const Tile& tile, uint32 k_rank)
      : first{storage.first, tile.first, {tile.get_row_offset(0), tile.get_row_offset(1)}, k_rank},
        second{
            storage.second, tile.second, {tile.get_row_offset(2), tile.get_row_offset(3)}, k_rank} {
  }

  void copy_codes(uint32 iteration, uint32 stage) {
    first.codes.copy_block(iteration, stage), second.codes.copy_block(iteration, stage);
  }

  void copy_scales(uint32 scale_stage) {
    first.copy_scales(scale_stage), second.copy_scales(scale_stage);
  }

  typename Tile::Block read_block(uint32 iteration, uint32 stage) const {
    return {{first.read_chunk(iteration, stage, 0), first.read_chunk(iteration, stage, 1)},
            {second.read_chunk(iteration, stage, 0), second.read_chunk(iteration, stage, 1)}};
  }
};
