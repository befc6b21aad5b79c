// The C interface, which moe_core/cpu.py loads with ctypes. It needs no framework's headers, and no
// particular Python version.
#include <cmath>
#include <limits>
#include <stdexcept>

#include "cpu/eval.h"
#include "cpu/huge_pages.h"
#include "cpu/thread_pool.h"

namespace moe_core::cpu {

struct TensorLayout {
  const char* dtype;  // Null for an absent output.
  int ndim;
  const int* dims;
  const int64_t* strides;
};

// A named argument of a public op: a string, a number, a tensor (`input` is its index among the
// inputs) or a list of fields. A list ends at a null name, and omits the arguments that are None.
struct Argument {
  const char* name;
  const char* text;
  double number;
  int input;
  const Argument* fields;
};

namespace {

template <class Enum>
Enum parse_enum(std::span<const char* const> names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  throw std::invalid_argument("The CPU kernels do not support " + std::string(name) + ".");
}

struct Arguments {
  const Argument* first;

  const Argument* find(std::string_view name) const {
    for (const Argument* argument = first; argument->name; ++argument) {
      if (argument->name == name) return argument;
    }
    return nullptr;
  }

  float get_float(const char* name, float absent = 0) const {
    const Argument* argument = find(name);
    return argument ? argument->number : absent;
  }

  int get_int(const char* name, int absent = 0) const {
    const Argument* argument = find(name);
    return argument ? std::min<double>(argument->number, std::numeric_limits<int>::max()) : absent;
  }

  std::string_view get_text(const char* name) const { return find(name)->text; }

  Input operator[](const char* name) const {
    const Argument* argument = find(name);
    return {argument ? argument->input : -1};
  }

  std::optional<ProjectionInputs> get_projection(const char* name) const {
    if (!find(name)) return std::nullopt;
    const Arguments in{find(name)->fields};
    const Format format{parse_enum<FormatMode>(kFormatModeNames, in.get_text("mode")),
                        in.get_int("bits"), in.get_int("group_size")};
    return {{format, in["weight"], in["scales"], in["biases"], in["global_scale"], in["bias"]}};
  }

  Activation get_activation() const {
    const Arguments in{find("activation")->fields};
    return {parse_enum<Activation::Kind>(kActivationNames, in.get_text("kind")),
            in.get_float("limit", std::numeric_limits<float>::infinity()), in.get_float("alpha"),
            in.get_float("up_offset")};
  }

  std::optional<ExpertsInputs> get_experts(const char* name) const {
    if (!find(name)) return std::nullopt;
    const Arguments in{find(name)->fields};
    return {{in.get_projection("gate"), *in.get_projection("up"), *in.get_projection("down"),
             in.get_activation()}};
  }

  Route::Settings get_routing() const {
    return {get_int("k"),
            parse_enum<Scoring>(kScoringNames, get_text("scoring")),
            get_int("groups", 1),
            get_int("top_groups", 1),
            get_text("group_score") == "top2",
            get_int("normalize") != 0,
            get_float("scale")};
  }
};

Expand make_expand(Arguments in, Input block) {
  return {block, in["add"], in["streams"], in["post"], in["comb"], {}, {0}, {}};
}

Softmax make_softmax(Arguments in, const Context& ctx) {
  return {in["sinks"], in.get_float("scale", 1 / std::sqrt(ctx[in["q"]].shape(-1))),
          in.get_int("window")};
}

Rotation make_rotation(Arguments in, const char* scale_name) {
  return {in["frequencies"], in.get_int("interleaved") != 0, in.get_float(scale_name)};
}

Enter make_enter(std::string_view name, Arguments in, const Context& ctx) {
  const int stream_count = in["streams"] ? ctx[in["streams"]].shape(-2) : ctx.outputs[0].shape(-1);
  Enter op{.expand = in["out"] ? std::optional(make_expand(in, in["out"])) : std::nullopt,
           .streams = in["streams"],
           .mix = in["mix"],
           .weights = in["weights"],
           .scale = in["scale"],
           .base = in["base"],
           .norm_weight = in["norm_weight"],
           .projection = in.get_projection("projection"),
           .settings = {stream_count, in.get_int("iters"), in.get_float("eps"),
                        in.get_float("norm_eps")},
           .y = {},
           .normed = {},
           .pre = {},
           .post = {},
           .comb = {}};
  if (name == "collapse") {
    (op.norm_weight ? op.normed : op.y) = {0};
  } else if (name == "head_weights") {
    op.pre = {0};
  } else {
    const int pre = ctx.outputs.size() - 3;
    op.pre = {pre}, op.post = {pre + 1}, op.comb = {pre + 2};
    if (op.streams) op.y = {pre - 2};
    if (op.norm_weight) op.normed = {pre - 1};
  }
  return op;
}

void eval_by_name(std::string_view name, Arguments in, const Context& ctx) {
  if (name == "linear") {
    return eval(Linear{in["x"], *in.get_projection("projection"), in["residual"], in["norm_weight"],
                       in.get_float("eps"), in.get_float("scale")},
                ctx);
  }
  if (name == "moe_block") {
    return eval(MoeBlock{in["x"], in["residual"], in["norm_weight"], in["bias"], in["shared_gate"],
                         *in.get_projection("router"), in.get_routing(), *in.get_experts("experts"),
                         in.get_experts("shared"), in.get_float("eps")},
                ctx);
  }
  if (name == "fused_moe" || name == "fused_moe_slots" || name == "expert_outputs") {
    return eval(
        Moe{in["x"], in["ids"], in["scores"], in["slot_map"], in["shared_gate"],
            *in.get_experts(in.find("pool") ? "pool" : "experts"), in.get_experts("shared")},
        ctx);
  }
  if (name == "down_accumulate") {
    return eval(DownAccumulate{in["gate_out"], in["up_out"], in["ids"], in["scores"],
                               *in.get_projection("down"), in.get_activation()},
                ctx);
  }
  if (name == "reduce_pairs" || name == "add_shared") {
    return eval(Combine{in["pairs"] ? in["pairs"] : in["routed"], in["scores"], in["ids"],
                        in["bias"], in["shared_out"], in["x"], in["gate_weight"]},
                ctx);
  }
  if (name == "cached_attention") {
    const TensorView outputs[] = {ctx.outputs[0], ctx[in["key_cache"]], ctx[in["value_cache"]]};
    return eval(CachedAttention{in["q"],
                                in["k"],
                                in["v"],
                                in["gate"],
                                {in["positions"]},
                                make_rotation(in, "rope_scale"),
                                in["q_norm"],
                                in["k_norm"],
                                in.get_float("eps"),
                                make_softmax(in, ctx),
                                {0},
                                {1},
                                {2}},
                {ctx.inputs, outputs, ctx.allocator});
  }
  if (name == "scaled_dot_product_attention") {
    return eval(Attention{in["q"], in["k"], in["v"], in["mask"], make_softmax(in, ctx),
                          in.get_int("causal") != 0},
                ctx);
  }
  if (name == "rope") {
    const Positions positions{in["offset"], static_cast<int64_t>(in.find("offset")->number)};
    return eval(Rope{in["x"], positions, make_rotation(in, "scale")}, ctx);
  }
  if (name == "rms_norm") return eval(RmsNorm{in["x"], in["weight"], in.get_float("eps")}, ctx);
  if (name == "dequantize") return eval(Dequantize{*in.get_projection("projection")}, ctx);
  if (name == "route")
    return eval(Route{in["logits"], in["bias"], in.get_routing(), {0}, {1}}, ctx);
  if (name == "conv_chain") {
    return eval(ConvChain{in["x"],
                          in["window"],
                          in["weight"],
                          in.get_int("key_heads"),
                          in.get_int("key_dim"),
                          {0},
                          {1}},
                ctx);
  }
  if (name == "state_chain") {
    return eval(StateChain{in["q"],
                           in["k"],
                           in["v"],
                           in["decay"],
                           in["beta"],
                           in["state"],
                           in["z"],
                           in["norm_weight"],
                           in.get_float("eps"),
                           {0},
                           {1}},
                ctx);
  }
  if (name == "rollback") return eval(Rollback{in["initial"], in["snapshots"], in["keep"]}, ctx);
  if (name == "expand") return eval(make_expand(in, in["out"]), ctx);
  if (name == "matmul_expand") {
    Expand op = make_expand(in, in["x"]);
    op.projection = in.get_projection("projection");
    op.matmul_output = {1};
    return eval(op, ctx);
  }
  for (const char* stage :
       {"split", "head_weights", "collapse", "split_collapse", "enter", "expand_enter"}) {
    if (name == stage) return eval(make_enter(name, in, ctx), ctx);
  }
  throw std::invalid_argument("There is no CPU kernel for this op.");
}

struct HeapAllocator : Allocator {
  std::shared_ptr<void> allocate(size_t byte_count) override {
    const std::shared_ptr<char[]> memory(new char[byte_count]);
    advise_huge_pages(memory.get(), byte_count);
    return memory;
  }
};

}  // namespace

// `layouts` and `addresses` list the inputs and then the outputs. Returns null, or an error message
// that is valid until this thread's next call.
extern "C" const char* moe_run(const char* op, const Argument* arguments,
                               const TensorLayout* layouts, int input_count, int output_count,
                               const char* addresses) {
  try {
    std::vector<TensorView> tensors(input_count + output_count);
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto& [dtype, ndim, dims, strides] = layouts[i];
      if (!dtype) continue;
      tensors[i] = {nullptr,
                    parse_enum<ScalarType>(kScalarTypeNames, dtype),
                    {dims, dims + ndim},
                    {strides, strides + ndim}};
      std::memcpy(&tensors[i].data, addresses + i * sizeof(char*), sizeof(char*));
    }
    HeapAllocator allocator;
    const std::span views(tensors);
    eval_by_name(op, {arguments}, {views.first(input_count), views.last(output_count), allocator});
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string message;
    return (message = error.what()).c_str();
  }
}

extern "C" void moe_set_thread_count(int thread_count) { set_thread_count(thread_count); }

extern "C" int moe_get_thread_count() { return get_thread_count(); }

}  // namespace moe_core::cpu
