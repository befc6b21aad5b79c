// Runs the baseline row kernels without a framework. Reads kRows rows of kWidth floats from stdin.
// Writes three rows of scores, a convolution, a gated output, a state, two linear combinations,
// a logsumexp, and the causal self-attention of the rows from each attention kernel.
#include <cstdio>

#include "cpu/attention_tile.h"

using namespace moe_core;
using namespace moe_core::cpu;

int main() {
  constexpr int kRows = 7, kWidth = 37;
  float in[kRows][kWidth], rows[kRows][64] = {}, row[64] = {}, outputs[kRows][kWidth];
  if (std::fread(in, sizeof(in), 1, stdin) != 1) return 1;
  const auto get_input_row = [&](int r) { return FloatPointer{reinterpret_cast<char*>(in[r])}; };
  const auto write_floats = [](const float* data, int count) {
    std::fwrite(data, 4, count, stdout);
  };
  const KernelTable& kernels = baseline_kernels;
  for (int r = 0; r < kRows; ++r) kernels.load_row(get_input_row(r), kWidth, rows[r]);

  for (Scoring scoring : {Scoring::Softmax, Scoring::Sigmoid, Scoring::SqrtSoftplus}) {
    kernels.compute_scores(scoring, get_input_row(0), kWidth, row);
    write_floats(row, kWidth);
  }
  const float *inputs[] = {rows[0], rows[1]}, *weights[] = {rows[2], rows[3]};
  kernels.convolve_row(inputs, weights, 2, kWidth, row);
  write_floats(row, kWidth);

  char* destination = reinterpret_cast<char*>(outputs);
  kernels.update_state(
      {rows[0], rows[1], rows[2], 0.75f, 0.5f, kWidth, kRows, get_input_row(0), destination}, row);
  kernels.scale_row(row, kRows, 2, get_input_row(3), get_input_row(4));
  write_floats(row, kRows);
  std::fwrite(outputs, sizeof(outputs), 1, stdout);

  kernels.combine_rows({2, 2, {get_input_row(0), get_input_row(1)}, {{1, 2}, {3, 4}}}, kWidth,
                       ScalarType::Float32, destination);
  std::fwrite(outputs, sizeof(outputs[0]), 2, stdout);

  row[0] = kernels.compute_logsumexp(get_input_row(0), kWidth);
  write_floats(row, 1);
  Query queries[kRows];
  for (int r = 0; r < kRows; ++r) queries[r] = {get_input_row(r), {0, r + 1}};
  alignas(64) static float scratch[1 << 15], results[kRows][get_padded_head_size(kWidth)];
  const HeadRows keys{get_input_row(0), kWidth, kWidth};
  for (auto attend : {kernels.attend_prompt, kernels.attend_decode}) {
    attend({queries, keys, keys, {0, kRows}, 0.03125f, scratch, results[0]});
    for (float* result : results) {
      kernels.scale_row(result, kWidth, 1 / get_softmax_state(result, kWidth).sum, {}, {});
      write_floats(result, kWidth);
    }
  }
}
