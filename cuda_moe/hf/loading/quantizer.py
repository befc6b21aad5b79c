"""Quantizes experts while transformers loads them, and loads what `save_pretrained` wrote."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from cuda_moe.hf import adapters, compat, saving
from cuda_moe.hf.loading import dense
from cuda_moe.hf.loading.accounting import check_tensors_consumed, select_used_tensors
from cuda_moe.hf.loading.conversion import ModuleWeights, pop_saved_weights, replace_bias
from cuda_moe.hf.loading.memory_map import map_tensors
from cuda_moe.hf.modules import experts
from cuda_moe.hf.modules.packed import PackedLinear
from cuda_moe.hf.modules.patching import patch
from cuda_moe.weights import Projection, quantize
from moe_core.checkpoint.index import index_files
from moe_core.checkpoint.saved_format import FORMAT_VERSION, QUANT_METHOD, check_format_version
from moe_core.dialects.mlx import select_declared_settings
from moe_core.formats import Format, find_format

_SIZE_MARKER = "packed_size_marker"
"""A one-element buffer that reports a module's packed size when the device map is computed."""
_LAYER_INDEX = re.compile(r"\blayers\.(\d+)\.")

saving.install_atomic_saving()


@register_quantization_config(QUANT_METHOD)
class MoeConfig(QuantizationConfigMixin):
    """The `quantization_config` with which `from_pretrained` quantizes a model's routed experts.

    They are quantized one tensor at a time while they load.

    Args:
        bits: The bits per weight. The default depends on `mode`, as in `quantize`.
        group_size: The number of weights that share a scale. The default depends on `mode`.
        mode: The quantization mode, as in `quantize`.
        dense_bits: The bits per weight for attention, shared experts and the head. By default they
            keep their dtype.

    Raises:
        ValueError: The settings are not a supported format. `from_pretrained` also raises it if
            the checkpoint is already quantized with other settings, or `device_map` offloads.

    Example:
        config = cuda_moe.MoeConfig(bits=4)
        model = AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
    """

    dense_bits: int | None = None

    def __init__(
        self,
        bits: int | None = None,
        group_size: int | None = None,
        mode: str = "affine",
        dense_bits: int | None = None,
    ) -> None:
        format = find_format("MoeConfig", group_size, bits, mode)
        vars(self).update(format.keywords, quant_method=QUANT_METHOD, format_version=FORMAT_VERSION)
        dense.check_dense_bits("MoeConfig", dense_bits)
        if dense_bits is not None:  # Only then is it saved, since earlier releases reject the key.
            self.dense_bits = dense_bits

    @property
    def format(self) -> Format:
        settings = vars(self)
        return find_format("MoeConfig", settings["group_size"], settings["bits"], settings["mode"])

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        settings = dict(config_dict)
        settings.pop("quant_method", None)
        check_format_version(settings, FORMAT_VERSION)
        settings.pop("format_version", None)
        return super().from_dict(settings, return_unused_kwargs, **kwargs)


def _reject_requantization(settings: Mapping[str, Any], requested: MoeConfig) -> None:
    """transformers would load the saved format and ignore the requested one."""
    if settings.get("quant_method") != QUANT_METHOD:
        return  # transformers rejects a config of another class.
    if (saved := MoeConfig.from_dict(settings)).format != requested.format:
        raise ValueError(
            f"[MoeConfig] The checkpoint is already quantized as {saved.format}, and quantizing it "
            f"again as {requested.format} would lose accuracy. Omit quantization_config."
        )
    if requested.dense_bits not in (None, saved.dense_bits):
        raise ValueError(
            f"[MoeConfig] The checkpoint was saved with dense_bits={saved.dense_bits}. To quantize "
            "its remaining dense layers, pass dense_bits to cuda_moe.load."
        )


compat.add_config_merge_check(MoeConfig, _reject_requantization)


@register_quantizer(QUANT_METHOD)
class MoeQuantizer(compat.Quantizer):
    """Holds the packed weights while transformers loads the other tensors, then installs them.

    They bypass transformers' casting and reshaping, whose hooks differ between releases.
    """

    quantization_config: Any

    def __init__(self, quantization_config: MoeConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.weights: ModuleWeights = defaultdict(dict)
        self.needs_host_sync = False
        self._names_to_quantize: set[str] = set()

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        devices = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in devices or ("cpu" in devices and len(devices) > 1):
            raise ValueError(
                "[MoeConfig] The device_map offloads weights, which is unsupported. If the model "
                "does not fit, cuda_moe.load streams its experts."
            )

    def prepare_model(self, model: Any, checkpoint_files: Sequence[str]) -> None:
        tensors = _map_files(checkpoint_files)
        if self.pre_quantized:
            self._extract_packed_weights(model, tensors)
        if tensors:  # `load` passes no files, and checks its tensors itself.
            _check_tensors(model, tensors)
        if self.pre_quantized:  # After the check, which would honor these patterns too.
            # By their last component, since transformers may rename them first.
            patterns = {rf"\b{path.rpartition('.')[2]}\." for path in self.weights}
            compat.add_ignored_tensor_patterns(model, patterns)
            return
        format = self.quantization_config.format
        for path, module in require_experts(model).items():
            if reason := experts.get_unsupported_reason(module):
                raise ValueError(f"[MoeConfig] Cannot quantize {path}: {reason}.")
            for name in experts.get_weight_names(module):
                if (input_dims := experts.get_weight_shape(module, name)[2]) % format.group_size:
                    raise ValueError(
                        f"[MoeConfig] {path}.{name} has rows of {input_dims} weights, which do not "
                        f"divide into groups of {format.group_size}."
                    )
                self._names_to_quantize.add(f"{path}.{name}")

    def _extract_packed_weights(self, model: Any, tensors: dict[str, Tensor]) -> None:
        """Moves the packed layers from `tensors` to `self.weights`."""
        self.weights = pop_saved_weights(model, tensors)
        for path in self.weights:
            module = model.get_submodule(path)
            for name in get_replaced_parameter_names(module):
                # As a plain attribute it is not loaded, yet the model's initializer still finds it.
                placeholder = getattr(module, name).data
                delattr(module, name)
                setattr(module, name, placeholder)
            module.register_buffer(_SIZE_MARKER, marker := torch.empty(1), persistent=False)
            vars(marker)["byte_count"] = sum(p.nbytes for p in self.weights[path].values())

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._names_to_quantize

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if param_name.endswith(_SIZE_MARKER):
            return float(vars(param).get("byte_count", 0))
        if param_name not in self._names_to_quantize:
            return param.element_size()
        return self.quantization_config.format.compute_bytes_per_weight(param.element_size())

    def get_quantize_ops(self) -> ConversionOps:
        return _QuantizeOp(self)

    def finalize_model(self, model: Any) -> None:
        for name in sorted(self._names_to_quantize):
            path, _, weight_name = name.rpartition(".")
            if (projection := self.weights[path].get(weight_name)) is None:
                raise ValueError(f"[MoeConfig] The checkpoint has no weights for {name}.")
            bias = getattr(model.get_submodule(path), f"{weight_name}_bias", None)
            self.weights[path][weight_name] = replace_bias(projection, bias)
        for path, projections in self.weights.items():
            device = _find_nearest_device(model, path)
            self.weights[path] = {name: p.to(device) for name, p in projections.items()}
            if self.pre_quantized:
                delattr(model.get_submodule(path), _SIZE_MARKER)
        if not self.pre_quantized and (bits := self.quantization_config.dense_bits):
            self.weights |= dense.quantize_dense_layers(model, bits)
        _install_weights(model, self.weights)
        patch(model)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return not self.needs_host_sync


class _QuantizeOp(ConversionOps):
    """Quantizes one parameter at a time, and gives the model an empty tensor instead."""

    def __init__(self, quantizer: MoeQuantizer) -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: Any, *args: Any, model: Any = None, **options: Any) -> Any:
        result = {}
        for name, value in input_dict.items():
            path, _, weight_name = name.rpartition(".")
            module = model.get_submodule(path)
            weight = value[0] if isinstance(value, list) else value
            if weight.shape != (shape := getattr(module, weight_name).shape):
                raise ValueError(f"[MoeConfig] {name} has shape {weight.shape}, not {shape}.")
            settings = self._quantizer.quantization_config.format.keywords
            projection = quantize(experts.orient_weight(module, weight), **settings)
            self._quantizer.weights[path][weight_name] = projection
            result[name] = weight.new_empty(0, 0, 0)
        return result


def _map_files(files: Sequence[str]) -> dict[str, Tensor]:
    tensors = map_tensors(index_files(Path(f) for f in files if f.endswith(".safetensors")))
    for file in files:
        if not file.endswith(".safetensors"):
            tensors |= torch.load(file, "cpu", weights_only=True, mmap=True)
    return tensors


def _check_tensors(model: Any, tensors: Mapping[str, Tensor]) -> None:
    """transformers only logs a tensor that it ignores, or a parameter that it leaves random."""
    # The caller may pass a smaller `num_hidden_layers`, and the remaining layers never run.
    layer_count = getattr(model.config.get_text_config(), "num_hidden_layers", math.inf)
    used = {
        name: tensor
        for name, tensor in tensors.items()
        if not (match := _LAYER_INDEX.search(name)) or int(match[1]) < layer_count
    }
    check_tensors_consumed(model, select_used_tensors(model, used))
    compat.add_missing_keys_check(model, _check_missing_keys)


def _check_missing_keys(names: Iterable[str]) -> None:
    # A parameter outside the layers may belong to a new head that the caller will initialize.
    if missing := list(filter(_LAYER_INDEX.search, names)):
        raise ValueError(f"[MoeConfig] The checkpoint has no weights for {min(missing)}.")


def attach_quantizer(model: Any, weights: ModuleWeights) -> None:
    """Moves `weights` into a model that was loaded without `MoeQuantizer`, and makes it savable."""
    formats = Counter(p.format for by_name in weights.values() for p in by_name.values())
    config = MoeConfig(**select_declared_settings([format for format, _ in formats.most_common()]))
    model.config.quantization_config, model.hf_quantizer = config, MoeQuantizer(config)
    model.is_quantized, model.quantization_method = True, QUANT_METHOD
    _install_weights(model, weights)


def add_packed_weights(model: Any, weights: ModuleWeights) -> None:
    """Like `attach_quantizer`, for a model that may already have a quantizer."""
    if getattr(model, "hf_quantizer", None) is None:
        attach_quantizer(model, weights)
    while weights:
        _install_module_weights(model, *weights.popitem())


def _install_weights(model: Any, weights: ModuleWeights) -> None:
    while weights:
        _install_module_weights(model, *weights.popitem())
    adapters.install_load_checks(model)
    model.requires_grad_(False)
    # In a saved config, this makes loading without cuda_moe fail instead of using random experts.
    model.config.experts_implementation = QUANT_METHOD


def require_experts(model: nn.Module) -> dict[str, Any]:
    if modules := experts.find_expert_modules(model):
        return modules
    raise ValueError(
        f"[load] {type(model).__name__} has no layer that uses transformers' experts interface. "
        "Is it a dense model?"
    )


def get_replaced_parameter_names(module: nn.Module) -> list[str]:
    if isinstance(module, nn.Linear):
        return [name for name, _ in module.named_parameters()]
    return experts.get_parameter_names(module)


def _install_module_weights(
    model: nn.Module, path: str, projections: Mapping[str, Projection]
) -> None:
    module = model.get_submodule(path)
    if isinstance(module, nn.Linear):
        model.set_submodule(path, packed := PackedLinear(projections["weight"]))
        compat.copy_device_hook(module, packed)
    else:
        experts.set_packed_weights(module, projections)


def _find_nearest_device(model: nn.Module, path: str) -> torch.device:
    """Returns the device of the first tensor in the module, or else in its nearest ancestor."""
    module = model.get_submodule(path)
    tensor = next(chain(module.parameters(), module.buffers()), None)
    return _find_nearest_device(model, path.rpartition(".")[0]) if tensor is None else tensor.device
