"""A checkpoint's config, dialect and tensor index: what both loaders build a model from."""

import itertools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from moe_core.checkpoint.download import download_headers
from moe_core.checkpoint.expert_tensors import (
    ExpertMatrix,
    describe_matrices,
    find_layers,
    match_expert_tensors,
)
from moe_core.checkpoint.index import Tensor, index_safetensors
from moe_core.dialects import Dialect, dialect_of, get_quantization_method, read_config
from moe_core.dialects.base import broadcast_zero
from moe_core.dialects.mlx import Mlx
from moe_core.formats import Format
from moe_core.io.reader import Reader
from moe_core.reference import Projection
from moe_core.resources import count_usable_cores


@dataclass(frozen=True)
class Checkpoint:
    directory: Path
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    stored_names: Mapping[str, str] = field(default_factory=dict)
    """The name in its file of each tensor that has been renamed."""
    has_values: bool = True
    """If not, only the headers are known, and every tensor reads as zeros."""

    @classmethod
    def from_remote_headers(
        cls,
        path_or_repo: str | Path,
        revision: str | None,
        trust_remote_code: bool,
        overrides: Mapping[str, Any] | None = None,
    ) -> Self | None:
        """Returns a repository's checkpoint without values, if its weights are not downloaded."""
        if (found := download_headers(path_or_repo, revision, trust_remote_code)) is None:
            return None
        directory, tensors = found
        config = {**read_config(directory), **(overrides or {})}
        return cls(directory, config, tensors, has_values=False)

    @classmethod
    def from_directory(cls, directory: Path, overrides: Mapping[str, Any] | None = None) -> Self:
        tensors = index_safetensors(directory)
        return cls(directory, {**read_config(directory), **(overrides or {})}, tensors)

    @property
    def quantization_method(self) -> str:
        return get_quantization_method(self.config)[0]

    @cached_property
    def dialect(self) -> Dialect:
        return dialect_of(self.config)

    @property
    def is_mlx(self) -> bool:
        """Whether mlx-lm wrote it, quantized or not."""
        if self.quantization_method != Dialect.name:
            return self.quantization_method == Mlx.name
        return any(t.file.metadata.get("format") == "mlx" for t in self.tensors.values())

    def check_unquantized(self, requested: Format | None) -> None:
        if (method := self.dialect.name) != Dialect.name and requested is not None:
            raise ValueError(
                f"[load] The checkpoint is already quantized ({method}), and quantizing it again "
                "would lose accuracy. Omit bits, group_size and mode."
            )

    def replace_tensors(self, tensors: Mapping[str, Tensor], **changes: Any) -> Self:
        result = replace(self, tensors=dict(tensors), **changes)
        if "dialect" in vars(self):  # It caches its descriptions.
            vars(result)["dialect"] = self.dialect
        return result

    def read_array(self, name: str) -> np.ndarray:
        if not self.has_values:
            return broadcast_zero(self.tensors[name])
        return Reader().read_arrays({name: self.tensors[name]})[name]

    def describe_experts(self) -> dict[int, list[tuple[ExpertMatrix, Projection]]]:
        """Validates the routed experts' headers. Returns one expert of each matrix, as zeros."""
        layers = find_layers(self.directory, self.tensors, str(self.config.get("model_type")))
        return {
            index: describe_matrices(matrices, self.dialect) for index, matrices in layers.items()
        }

    def describe_dense_layers(self) -> dict[str, tuple[list[str], Projection]]:
        """Validates the other quantized layers. Returns their tensors but the bias, and zeros."""
        routed, result = match_expert_tensors(self.tensors), {}
        layers = self.dialect.group_quantized_layers(n for n in self.tensors if n not in routed)
        for layer, names in layers.items():
            names.pop("bias", None)
            tensors = {suffix: self.tensors[name] for suffix, name in names.items()}
            result[layer] = list(names.values()), self.dialect.describe(tensors, None, layer)
        return result

    def drop_zero_expert_biases(self) -> Self:
        """For a model whose experts have no bias: some quantizers give them one of zeros."""
        biases = {n for n, m in match_expert_tensors(self.tensors).items() if m["suffix"] == "bias"}
        if any(self.read_array(name).any() for name in biases):
            return self
        return self.replace_tensors({n: t for n, t in self.tensors.items() if n not in biases})

    def convert_layers(
        self, layers: Mapping[str, Mapping[str, str]], input_dims: Mapping[str, int]
    ) -> Iterator[tuple[str, Projection]]:
        """Reads and converts one layer per core at a time. Each maps suffixes to tensor names."""

        def convert_layer(layer: str) -> tuple[str, Projection]:
            arrays = {suffix: self.read_array(name) for suffix, name in layers[layer].items()}
            return layer, self.dialect.convert(arrays, input_dims.get(layer), layer=layer)

        progress = tqdm(layers, "Converting", delay=2, disable=None, leave=False)
        with ThreadPoolExecutor(core_count := count_usable_cores()) as executor:
            for batch in itertools.batched(progress, core_count):  # Python 3.12
                yield from executor.map(convert_layer, batch)
