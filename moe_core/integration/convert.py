"""Writes a checkpoint in the kernels' weight layout, one layer at a time, for `convert`.

Tensors keep their names, so each loader renames them as it would the source's. Only the routed
experts are regrouped, into one stack per projection.
"""

import copy
import json
import logging
import math
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from moe_core.byte_sizes import format_bytes
from moe_core.checkpoint.expert_tensors import match_expert_tensors, parse_layer_index
from moe_core.checkpoint.index import DTYPES, Tensor
from moe_core.checkpoint.saved_format import CONVERTED_VERSION, QUANT_METHOD
from moe_core.checkpoint.saving import replace_directory_atomically
from moe_core.dialects import Dialect
from moe_core.formats import Format
from moe_core.integration.placement import ExpertModule, Placement, PlacementError
from moe_core.integration.source import Checkpoint
from moe_core.io.alignment import BLOCK_BYTES
from moe_core.offload.load_plan import Quantize
from moe_core.reference import Projection

_Tensors = dict[str, Tensor]
_Modules = Mapping[str, ExpertModule]

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_COPIED_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "*.py", "LICENSE*"]
_COPIED_FILES += ["additional_chat_templates/*", "adapter_model.*"]
_OBSOLETE_FILES = ("config.json", "*.index.json", "*quant*config.json")


@dataclass(frozen=True)
class Conversion:
    """What a package's model decides about a checkpoint, and its means of quantizing."""

    logger: logging.Logger
    checkpoint: Checkpoint
    """Without the tensors that the model does not use."""
    describe_experts: Callable[[], _Modules]
    """Returns the model's expert modules, or raises `PlacementError`."""
    formats: Mapping[str, Format]
    """The stored layers to quantize. In mlx-lm's layout, these include the experts."""
    quantize: Quantize
    to_numpy: Callable[[Any], np.ndarray]
    store_type: Any
    store_options: Mapping[str, Any] = field(default_factory=dict)
    input_dims: Mapping[str, int] = field(default_factory=dict)
    """Of each stored layer, from which the formats of `save_pretrained`'s output follow."""

    def write(self, output_directory: Path, save_whole_model: Callable[[Path], None]) -> None:
        """`save_whole_model` loads the checkpoint, and saves it in the given empty directory."""
        source_directory = self.checkpoint.directory
        output_directory = output_directory.expanduser()
        if output_directory.resolve() == source_directory.resolve():
            raise ValueError(f"[convert] The output, {output_directory}, would replace the source.")
        try:
            with replace_directory_atomically(output_directory) as staging:
                _copy_text_files(source_directory, staging)
                self._write_layers(staging)
        except PlacementError as error:
            self.logger.warning("Converting the whole model at once, since %s.", error)
            with replace_directory_atomically(output_directory) as staging:
                _copy_text_files(source_directory, staging)
                save_whole_model(staging)
        size = sum(path.stat().st_size for path in output_directory.glob("model*.safetensors"))
        self.logger.info("Wrote %s to %s.", format_bytes(size), output_directory)

    def _write_layers(self, directory: Path) -> None:
        checkpoint, modules = self.checkpoint, self.describe_experts()
        is_unquantized = checkpoint.quantization_method == Dialect.name
        quantizes = self.formats or any(module.formats for module in modules.values())
        if checkpoint.is_mlx or (is_unquantized and not quantizes):
            modules = {}  # Either loader reads these experts under their present names.
        groups: dict[int | None, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in checkpoint.tensors.items():
            if checkpoint.is_mlx or not checkpoint.dialect.is_unused(name):
                groups[parse_layer_index(name)][name] = tensor

        weight_map: dict[str, str] = {}
        formats: dict[str, Format] = {}
        progress = tqdm(groups.items(), "Converting", unit="layer", disable=None, leave=False)
        for number, (index, tensors) in enumerate(progress, 1):
            local = {path: m for path, m in modules.items() if parse_layer_index(path) == index}
            path = directory / f"model-{number:05}-of-{len(groups):05}.safetensors"
            weight_map |= dict.fromkeys(self._write_layer(path, tensors, local, formats), path.name)
        index_text = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2)
        (directory / "model.safetensors.index.json").write_text(index_text)
        config = _declare_formats(checkpoint, formats)
        (directory / "config.json").write_text(json.dumps(config, indent=2))

    def _write_layer(
        self, path: Path, tensors: _Tensors, modules: _Modules, formats: dict[str, Format]
    ) -> list[str]:
        """Returns the names in the file, and adds each converted layer's format to `formats`."""
        arrays: dict[str, np.ndarray] = {}
        for name, value in self._convert_tensors(tensors, modules):
            if isinstance(value, Projection):
                arrays |= {f"{name}.{suffix}": array for suffix, array in value.arrays.items()}
                formats[name] = value.format
            else:
                arrays[name] = value
        _write_safetensors(path, arrays, "mlx" if self.checkpoint.is_mlx else "pt")
        return list(arrays)

    def _convert_tensors(self, tensors: _Tensors, modules: _Modules) -> Iterator[tuple[str, Any]]:
        """Yields a `Projection` for each converted layer, and each other tensor as it is."""
        checkpoint, remaining = self.checkpoint, dict(tensors)
        if modules:
            source = checkpoint.directory, checkpoint.config, tensors
            _, by_path = Placement(self.logger).open_experts(
                self.store_type, modules, *source, **self.store_options
            )
            for name, match in match_expert_tensors(tensors).items():
                del remaining[name]
                block = match["block"].removesuffix(".experts")
            [experts] = by_path.values()
            for role, projection in experts.projections.items():
                arrays: Any = {name: self.to_numpy(a) for name, a in projection.arrays.items()}
                if projection.format.is_quantized:
                    arrays["weight"] = arrays["weight"].view(np.uint32)  # torch has int32.
                stack = Projection(**arrays, **projection.format.keywords)
                yield f"{block}.experts.{role}_proj", stack
        layers = {} if checkpoint.is_mlx else checkpoint.dialect.group_quantized_layers(remaining)
        yield from checkpoint.convert_layers(layers, self.input_dims)
        consumed = {name for names in layers.values() for name in names.values()}
        for name in sorted(remaining.keys() - consumed):
            layer, array = name.removesuffix(".weight"), checkpoint.read_array(name)
            format = self.formats.get(layer)
            yield (name, array) if format is None else (layer, self.quantize(array, format))


def _declare_formats(checkpoint: Checkpoint, formats: Mapping[str, Format]) -> dict[str, Any]:
    """Returns the config, with the most common format and that of each layer that differs."""
    config = copy.deepcopy(checkpoint.config)
    if not formats:
        return config
    quantized = {name: format for name, format in formats.items() if format.is_quantized}
    default = next((f.keywords for f, _ in Counter(quantized.values()).most_common(1)), {})
    stored = config.get("quantization") or {}  # An MLX checkpoint's layers were only copied.
    settings = dict(stored or default)
    settings |= {n: f.keywords for n, f in quantized.items() if stored or f.keywords != default}
    for section in (config, config.get("text_config") or {}):
        section.pop("quantization_config", None)
    if checkpoint.is_mlx:
        return config | {"quantization": settings}
    header = {"quant_method": QUANT_METHOD, "format_version": CONVERTED_VERSION}
    # Without this key, transformers would ignore the unknown method and load random experts.
    config["experts_implementation"] = QUANT_METHOD
    return config | {"quantization_config": header | settings}


def _copy_text_files(source_directory: Path, target_directory: Path) -> None:
    """Copies the tokenizer, the generation settings, any code, the license and any adapter."""
    for path in {path for pattern in _COPIED_FILES for path in source_directory.glob(pattern)}:
        if path.is_file() and not any(map(path.match, _OBSOLETE_FILES)):
            target = target_directory / path.relative_to(source_directory)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


def _write_safetensors(path: Path, arrays: Mapping[str, np.ndarray], framework: str) -> None:
    """Unlike the safetensors library, this aligns arrays to blocks, so that reads need no copy.

    The format allows no gaps, so arrays are sorted by the power of two that divides their size.
    """
    items = sorted(arrays.items(), key=lambda item: -math.gcd(item[1].nbytes, BLOCK_BYTES))
    entries: dict[str, Any] = {"__metadata__": {"format": framework}}
    offset = 0
    for name, array in items:
        span = offset, (offset := offset + array.nbytes)
        entries[name] = {
            "dtype": _DTYPE_NAMES[array.dtype],
            "shape": array.shape,
            "data_offsets": span,
        }
    header = json.dumps(entries).encode()
    header += b" " * (-(8 + len(header)) % BLOCK_BYTES)
    with path.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        for _, array in items:
            stream.write(array.ravel().view(np.uint8).data)
