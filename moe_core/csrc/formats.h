// The C++ counterparts of moe_core's formats and activations.
#pragma once

namespace moe_core {

enum class ScalarType {
  BFloat16,
  Float16,
  Float32,
  E4M3,
  E8M0,
  Int8,
  Int16,
  Int32,
  Int64,
  Uint8,
  Uint16,
  Uint32,
  Uint64,
};

// Each array of names follows its enum's order, and has the names that Python uses.
inline constexpr const char* kScalarTypeNames[] = {
    "bfloat16", "float16", "float32", "e4m3",   "e8m0",   "int8",  "int16",
    "int32",    "int64",   "uint8",   "uint16", "uint32", "uint64"};

constexpr int get_byte_size(ScalarType type) {
  using enum ScalarType;
  switch (type) {
    case E4M3:
    case E8M0:
    case Int8:
    case Uint8:
      return 1;
    case BFloat16:
    case Float16:
    case Int16:
    case Uint16:
      return 2;
    case Float32:
    case Int32:
    case Uint32:
      return 4;
    case Int64:
    case Uint64:
      return 8;
  }
  __builtin_unreachable();
}

// Each mode has one decoder per device language. Every switch on it is exhaustive and has no
// default, so a mode that lacks a decoder is a compile error.
enum class FormatMode { Dense, Affine, Fp8, Mxfp4, Mxfp8, Nvfp4, KQuant, Iq4Xs, Iq4Nl, Q4_0 };
inline constexpr const char* kFormatModeNames[] = {"dense", "affine", "fp8",    "mxfp4",  "mxfp8",
                                                   "nvfp4", "kquant", "iq4_xs", "iq4_nl", "q4_0"};

struct Format {
  FormatMode mode;
  int bits;
  int group_size;

  bool operator==(const Format&) const = default;
};

// An nvfp4 global scale is the tensor's largest magnitude: the largest e2m1 times the largest e4m3.
inline constexpr float kNvfp4GlobalScaleDivisor = 6 * 448;

// moe_core/formats/gguf.py defines the GGUF formats.
inline constexpr int kFactorColumns = 128;
inline constexpr signed char kIq4Values[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                               1,    13,   25,  38,  53,  69,  89,  113};

constexpr bool has_minimums(Format format) {
  return format.mode == FormatMode::KQuant && format.bits % 3 != 0;
}
constexpr bool uses_iq4_table(Format format) {
  return format.mode == FormatMode::Iq4Xs || format.mode == FormatMode::Iq4Nl;
}

struct Activation {
  enum class Kind { Silu, Gelu, GeluTanh, Relu, Relu2 };

  Kind kind;
  float limit;  // Infinity disables clamping.
  float alpha;
  float up_offset;
};
inline constexpr const char* kActivationNames[] = {"silu", "gelu", "gelu_tanh", "relu", "relu2"};

}  // namespace moe_core
