#include "metal/kernel.h"

#include <numeric>

#include "mlx/allocator.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"

namespace mlx_moe::metal {
namespace {

std::string get_type_name(const OptionalArray& a) {
  if (!a) return "kNone";
  constexpr std::pair<mx::Dtype, const char*> kNames[] = {
      {mx::bfloat16, "kBFloat16"}, {mx::float16, "kFloat16"}, {mx::float32, "kFloat32"},
      {mx::int8, "kInt8"},         {mx::int16, "kInt16"},     {mx::int32, "kInt32"},
      {mx::uint8, "kUint8"},       {mx::uint16, "kUint16"},   {mx::uint32, "kUint32"}};
  for (const auto& [dtype, name] : kNames) {
    if (dtype == a->dtype()) return name;
  }
  return "kInt64";  // A uint64 above 2^63 is out of range in both types.
}

// The type in metal/formats/ that decodes the projection.
std::string get_decoder_type(Inputs in, const ProjectionInputs& p, int column_count) {
  const auto get_name = [&](Input input) { return get_type_name(in.find(input)); };
  const std::string bits = std::to_string(p.format.bits);
  switch (p.format.mode) {
    case FormatMode::Dense:
      return "DenseDecoder<" + get_name(p.weight) + ", " +
             std::to_string(std::gcd(column_count, 8)) + ">";
    case FormatMode::Affine:
      return "AffineDecoder<" + bits + ", " + get_name(p.scales) + ", " + get_name(p.biases) + ">";
    case FormatMode::Fp8:
      return "Fp8Decoder<" + get_name(p.scales) + ">";
    case FormatMode::Mxfp4:
    case FormatMode::Mxfp8:
      return "MicroscalingDecoder<" + bits + ">";
    case FormatMode::Nvfp4:
      return "Nvfp4Decoder<" + get_name(p.global_scale) + ">";
    case FormatMode::KQuant:
    case FormatMode::Iq4Xs:
    case FormatMode::Iq4Nl:
    case FormatMode::Q4_0:
      return "GgufDecoder<" + bits + ", " + std::to_string(uses_iq4_table(p.format)) + ", " +
             get_name(p.scales) + ", " + get_name(p.biases) + ">";
  }
  __builtin_unreachable();
}

std::string get_common_source() {
  using namespace shaders;
  std::string source = "#include <metal_stdlib>\nusing namespace metal;\n";
  for (const char* part :
       {common_parameters, common_types, common_math, formats_decoder, formats_dense,
        formats_affine, formats_block_scaled, formats_gguf, common_gemv, moe_layer}) {
    source += part;
  }
  return source;
}

int64_t get_byte_stride(Inputs in, Input input, int axis) {
  return input ? in[input].strides(axis) * int64_t(in[input].itemsize()) : 0;
}

// One dispatch of a lazy Context. It needs no transformations: they apply to the whole graph.
class DispatchPrimitive : public mx::Primitive {
 public:
  using Encode = std::function<void(const Arrays&, const Arrays&)>;

  DispatchPrimitive(mx::Stream stream, const char* name, Encode encode)
      : Primitive(stream), name_(name), encode_(std::move(encode)) {}

  const char* name() const override { return name_; }
  void eval_cpu(const Arrays& inputs, Arrays& outputs) override { eval_gpu(inputs, outputs); }
  void eval_gpu(const Arrays& inputs, Arrays& outputs) override {
    for (array& out : outputs) out.set_data(mx::allocator::malloc(out.nbytes()));
    encode_(inputs, outputs);
  }

 private:
  const char* name_;
  Encode encode_;
};

}  // namespace

MatrixShape get_matrix_shape(Inputs in, const ProjectionInputs& p) {
  const auto get_stride = [&](Input input) { return get_byte_stride(in, input, 0); };
  return {get_stride(p.weight),       get_stride(p.scales), get_stride(p.biases),
          get_stride(p.global_scale), get_stride(p.bias),   get_output_dim(in, p)};
}

array make_scratch(const Context& c, mx::Shape shape, mx::Dtype dtype) {
  array a(std::move(shape), dtype, nullptr, {});
  if (c.is_lazy) return a;
  a.set_data(mx::allocator::malloc(a.nbytes()));
  c.driver.retain_scratch(a, c.stream);
  return a;
}

Kernel& Kernel::set(std::string_view name, std::string_view value, std::string_view type) {
  config_.append("static constant constexpr const ").append(type).append(" ").append(name);
  config_.append(" = ").append(value).append(";\n");
  return *this;
}

Kernel& Kernel::set_type(std::string_view name, const OptionalArray& a) {
  return name.empty() ? *this : set(name, get_type_name(a));
}

Kernel& Kernel::begin_struct(std::string_view name) {
  config_.append("struct ").append(name).append(" {\n");
  return *this;
}

Kernel& Kernel::end_struct() {
  config_ += "};\n";
  return *this;
}

Kernel& Kernel::bind(const OptionalArray& a, std::string_view type_name) {
  const bool exists = a && a->size() > 0;
  bindings_.push_back({exists ? int(inputs_.size()) : -1, false});
  if (exists) inputs_.push_back(c_.is_lazy ? mx::contiguous(*a, false, c_.stream) : *a);
  return set_type(type_name, a);
}

Kernel& Kernel::bind_output(array& a, std::string_view type_name) {
  bindings_.push_back({a.size() > 0 ? int(outputs_.size()) : -1, true});
  outputs_.push_back(&a);
  return set_type(type_name, a);
}

Kernel& Kernel::bind_matrix(std::string_view name, const ProjectionInputs& p) {
  const Inputs in = c_.in;
  for (Input input : {p.weight, p.scales, p.biases, p.global_scale, p.bias}) {
    bindings_.push_back({input ? int(inputs_.size()) : -1, false});
    if (input) inputs_.push_back(in[input]);  // With its own strides, even in a lazy Context.
  }
  const int column_count = p.weight ? get_input_dim(in, p) : 0;
  begin_struct(name);
  config_.append("typedef ").append(get_decoder_type(in, p, column_count)).append(" Decoder;\n");
  set_type("kBias", in.find(p.bias)).set("kColumnCount", column_count);
  set("kHasPartialTile", p.weight && get_output_dim(in, p) % kRowsPerSimdgroup != 0);
  const auto set_layout = [&](const char* layout, Input input, int columns, int bytes) {
    begin_struct(layout).set("kRowStride", std::to_string(get_byte_stride(in, input, 1)), "long");
    set("kColumns", columns).set("kBytes", bytes).end_struct();
  };
  // Eight codes are a whole number of bytes.
  const int code_count = p.format.mode == FormatMode::Dense ? 1 : 8;
  set_layout("Weight", p.weight, code_count, code_count * p.format.bits / 8);
  for (const auto& [layout, input] : {std::pair{"Scales", p.scales}, {"Offsets", p.biases}}) {
    set_layout(layout, input, input ? column_count / in[input].shape(2) : 1,
               input ? in[input].itemsize() : 0);
  }
  return end_struct();
}

void Kernel::submit(std::vector<char> parameters, size_t threadgroup_count,
                    size_t simdgroup_count) {
  const size_t thread_count = simdgroup_count * kSimdWidth;
  // Reachable only from a shapeless function that was traced with few tokens.
  if (threadgroup_count * thread_count >> 32) {
    throw std::invalid_argument(
        "[mlx_moe] Too many tokens for a function compiled with shapeless=True: the grid "
        "exceeds 2^32 threads.");
  }
  auto encode = [driver = &c_.driver, stream = c_.stream, name = name_, source = source_,
                 helpers = helpers_, config = std::move(config_), bindings = std::move(bindings_),
                 parameters = std::move(parameters), threadgroup_count,
                 thread_count](const Arrays& inputs, const Arrays& outputs) {
    if (threadgroup_count == 0) return;
    const Pipeline pipeline = driver->get_pipeline(name + config, name, [&] {
      return get_common_source() + "struct Config {\n" + config + "};\n" + helpers + source;
    });
    // Metal requires every index to be bound, so another array replaces an absent one.
    const array& placeholder = inputs.empty() ? outputs[0] : inputs[0];
    std::vector<Buffer> buffers;
    for (const auto [index, is_output] : bindings) {
      buffers.push_back(index < 0 ? Buffer{placeholder, false}
                                  : Buffer{(is_output ? outputs : inputs)[index], is_output});
    }
    driver->encode({pipeline, uint32_t(threadgroup_count), uint32_t(thread_count),
                    std::move(buffers), parameters},
                   stream);
  };

  Arrays outputs;
  for (const array* a : outputs_) outputs.push_back(*a);
  if (!c_.is_lazy) return encode(inputs_, outputs);
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (const array& a : outputs) {
    shapes.push_back(a.shape());
    dtypes.push_back(a.dtype());
  }
  outputs = array::make_arrays(
      shapes, dtypes, std::make_shared<DispatchPrimitive>(c_.stream, name_, encode), inputs_);
  for (size_t i = 0; i < outputs.size(); ++i) *outputs_[i] = outputs[i];
}

}  // namespace mlx_moe::metal
