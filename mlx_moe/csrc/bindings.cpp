// The private module mlx_moe._ext. The Python layer validates all arguments.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "backend.h"
#include "call_key.h"
#include "cpu/kernels.h"
#include "fallback/gguf.h"
#include "metal/encode.h"
#include "ops/attention.h"
#include "ops/delta.h"
#include "ops/hyper.h"
#include "ops/moe.h"
#include "slots.h"
#include "snapshot.h"

namespace nb = nanobind;
using namespace mlx_moe;

namespace {

// Binds a function whose arguments accept None: an absent array or experts, or the default stream.
template <class Result, class... Args>
void def_nullable(nb::module_& m, const char* name, Result (*function)(Args...)) {
  m.def(name, function, (void(sizeof(Args)), nb::arg().none())...);
}

template <class Enum>
void def_enum(nb::module_& m, const char* name, std::span<const char* const> value_names) {
  nb::enum_<Enum> binding(m, name);
  for (size_t i = 0; i < value_names.size(); ++i) binding.value(value_names[i], Enum(i));
}

}  // namespace

NB_MODULE(_ext, m) {
  cpu::get_kernels();  // Fails the import if this processor supports no compiled instruction set.

  def_enum<FormatMode>(m, "FormatMode", kFormatModeNames);
  def_enum<Activation::Kind>(m, "ActivationKind", kActivationNames);
  def_enum<Scoring>(m, "Scoring", kScoringNames);

  nb::class_<Format>(m, "Format").def(nb::init<FormatMode, int, int>());
  nb::class_<Activation>(m, "Activation").def(nb::init<Activation::Kind, float, float, float>());
  nb::class_<Projection>(m, "Projection")
      .def(nb::init<Format, array, OptionalArray, OptionalArray, OptionalArray, OptionalArray>(),
           nb::call_guard<nb::gil_scoped_release>());  // The constructor evaluates the arrays.

  nb::class_<Experts>(m, "Experts")
      .def(nb::init<std::optional<Projection>, Projection, Projection, Activation>());
  nb::class_<Snapshot>(m, "Snapshot").def(nb::init<nb::list>()).def("matches", &Snapshot::matches);

  def_nullable(m, "moe", &moe);
  def_nullable(m, "down_accumulate", &down_accumulate);
  def_nullable(m, "embed", &embed);
  def_nullable(m, "linear", &linear);
  def_nullable(m, "rms_norm", &rms_norm);
  def_nullable(m, "moe_block", &moe_block);
  def_nullable(m, "logsumexp", &mlx_moe::logsumexp);
  def_nullable(m, "rope", &rope);
  def_nullable(m, "attention", &attention);
  def_nullable(m, "cached_attention", &cached_attention);
  def_nullable(m, "attention_block", &attention_block);
  def_nullable(
      m, "dequantize_gguf",
      +[](Format format, const array& weight, const array& scales, const OptionalArray& biases,
          mx::StreamOrDevice s) {
        return ExpandedWeights(format, weight, scales, biases, mx::to_stream(s)).dequantize();
      });
  def_nullable(m, "reduce_pairs", &reduce_pairs);
  def_nullable(m, "add_shared", &add_shared);
  def_nullable(
      m, "route",
      +[](const array& logits, int top_k, Scoring scoring, const OptionalArray& bias,
          std::optional<int> groups, std::optional<int> top_groups, const std::string& group_score,
          bool normalizes, float scale, mx::StreamOrDevice s) {
        return route(
            logits, bias,
            make_route_settings(top_k, scoring, groups, top_groups, group_score, normalizes, scale),
            s);
      });
  def_nullable(m, "conv_chain", &conv_chain);
  def_nullable(m, "state_chain", &state_chain);
  def_nullable(m, "rollback", &rollback);
  def_nullable(m, "expand", &expand);
  def_nullable(m, "enter", &enter);
  def_nullable(
      m, "head_weights",
      +[](const array& mix, const array& scale, const array& base, float eps,
          mx::StreamOrDevice s) {
        return *enter({}, {}, {}, {}, {}, mix, nullptr, scale, base, {}, {}, 1, eps, 0, s)[3];
      });

  nb::enum_<Backend>(m, "Backend")
      .value("cpu", Backend::Cpu)
      .value("metal", Backend::Metal)
      .value("fallback", Backend::Fallback)
      .value("none", Backend::None);
  def_nullable(
      m, "get_backend", +[](mx::StreamOrDevice s) { return get_backend(mx::to_stream(s).device); });
  m.def("set_metal_emulator",
        [](uintptr_t driver) { metal_emulator = reinterpret_cast<metal::Driver*>(driver); });
  nb::enum_<metal::Path>(m, "MetalPath")
      .value("gemv", metal::Path::Gemv)
      .value("grouped", metal::Path::Grouped)
      .value("sorted", metal::Path::Sorted);
  m.def("select_metal_path", &metal::select_path);
  m.def("get_row_strides", &metal::get_row_strides);
  m.def("allocate_slots", &allocate_slots);
  m.def("make_slot_view", &make_slot_view);
  m.def("get_call_key", &get_call_key);
  m.def("is_traced", [](const array& a) { return a.is_tracer(); });
  m.def("force_fallback", [](bool force) { return std::exchange(is_fallback_forced, force); });
  m.def("get_cpu_instruction_sets", &cpu::get_instruction_sets);
  m.def("select_cpu_kernels", &cpu::select_kernels);
}
