// Runs one expert's projection and activation with the baseline kernels, without a framework. Reads
// the header below, then weight, scales, biases and x from stdin. Writes the activations to stdout.
#include <cstdio>
#include <limits>
#include <vector>

#include "cpu/kernels.h"

using namespace moe_core;
using namespace moe_core::cpu;

int main() {
  struct {
    int mode, bits, group_size, weight_type, scale_type, x_type, row_count, column_count,
        token_count;
  } header;
  if (std::fread(&header, sizeof(header), 1, stdin) != 1) return 1;
  const auto read_rows = [](int row_count, int row_bytes, int type) {
    char* data = new char[row_count * row_bytes];
    const size_t size = std::fread(data, 1, row_count * row_bytes, stdin);
    return RowView{data, ScalarType(type), row_bytes, data + size};
  };
  const int row_count = header.row_count, column_count = header.column_count;

  WeightTile tile{};
  tile.format = {FormatMode(header.mode), header.bits, header.group_size};
  tile.row_count = row_count;
  tile.column_count = column_count;
  const int scale_bytes =
      column_count / header.group_size * get_byte_size(ScalarType(header.scale_type));
  tile.weight = read_rows(row_count, column_count * header.bits / 8, header.weight_type);
  if (tile.format.mode != FormatMode::Dense)
    tile.scales = read_rows(row_count, scale_bytes, header.scale_type);
  if (tile.format.mode == FormatMode::Affine)
    tile.biases = read_rows(row_count, scale_bytes, header.scale_type);
  if (tile.format.mode == FormatMode::KQuant || tile.format.mode == FormatMode::Iq4Xs) {
    const ScalarType type = has_minimums(tile.format) ? ScalarType::Int32 : ScalarType::Int16;
    tile.biases =
        read_rows(row_count, column_count / kFactorColumns * get_byte_size(type), int(type));
  }

  const KernelTable& kernels = baseline_kernels;
  const ScalarType type = ScalarType(header.x_type);
  std::vector<const float*> packed_rows;
  for (int t = 0; t < header.token_count; ++t) {
    float* packed = new float[get_packed_capacity(column_count)];
    const RowView x = read_rows(1, column_count * get_byte_size(type), header.x_type);
    kernels.pack_input({x.data, type}, 1, {}, {packed, tile.format, column_count});
    packed_rows.push_back(packed);
  }
  float outputs[kTileTokens][kTileRows], activated[kTileRows], stored[kTileRows];
  kernels.multiply_tile(tile, packed_rows.data(), header.token_count, outputs);
  for (int t = 0; t < header.token_count; ++t) {
    const FloatPointer row{reinterpret_cast<char*>(outputs[t])};
    const Activation silu{Activation::Kind::Silu, std::numeric_limits<float>::infinity(), 1, 0};
    kernels.activate_and_pack(silu, row, row, 0, row_count,
                              {activated, {FormatMode::Dense, 32, 1}, row_count});
    kernels.store_row(activated, row_count, type, reinterpret_cast<char*>(stored));
    std::fwrite(stored, get_byte_size(type), row_count, stdout);
  }
}
