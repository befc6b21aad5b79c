"""Makes mlx-lm's save functions atomic for patched models, and rejects what would not load again.

They overwrite files in place, which a lazy model may still have to read, and never compare the
weights with the config. Calls on models that mlx_moe neither loaded nor patched are unchanged.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm import utils

from mlx_moe.lm import compat
from mlx_moe.lm.loading.builder import build_model
from mlx_moe.lm.modules.external import ExternalLinear, raise_external_error
from moe_core.checkpoint.saving import replace_directory_atomically
from moe_core.dialects import read_config

_ROUNDING_TOLERANCE = 2**-7
"""One bfloat16 ulp. `sanitize` may normalize a tensor that is already normalized."""


@cache
def install_save_hooks() -> None:
    compat.intercept_saving(_save, _save_model, _save_weights)
    compat.intercept_dequantization(_reject_global_scales)


def _save(
    original: Callable[..., None],
    dst_path: str | Path,
    model: nn.Module,
    config: compat.Config,
    **arguments: Any,
) -> None:
    if not _is_loaded_or_patched(model):
        return original(dst_path=dst_path, model=model, config=config, **arguments)
    _check_reloadable(model, Path(dst_path), config)
    with _restore_parameters_on_error(model), replace_directory_atomically(dst_path) as staging:
        return original(dst_path=staging, model=model, config=config, **arguments)


def _save_model(
    original: Callable[..., None], save_path: str | Path, model: nn.Module, **arguments: Any
) -> None:
    if not _is_loaded_or_patched(model):
        return original(save_path=save_path, model=model, **arguments)
    directory = Path(save_path)
    config = read_config(directory) if (directory / "config.json").exists() else None
    _check_reloadable(model, directory, config)
    with _restore_parameters_on_error(model), replace_directory_atomically(directory) as staging:
        return original(save_path=staging, model=model, **arguments)


def _save_weights(original: Callable[..., None], self: nn.Module, file: str, **_: Any) -> None:
    if not _is_loaded_or_patched(self):
        return original(self, file)
    _check_experts_present(self)
    path = Path(file)
    if path.match("model*.safetensors") and path.with_name("config.json").exists():
        if path.name != "model.safetensors":
            raise ValueError(
                f"[save] Loaders would mix {path} into the checkpoint in that directory. "
                "Choose a name that does not start with 'model'."
            )
        return utils.save_model(path.parent, self)
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        original(self, staged_path := os.path.join(staging, path.name))
        with open(staged_path, "rb") as staged_file:
            os.fsync(staged_file.fileno())
        return os.replace(staged_path, path)


def _reject_global_scales(original: Callable[..., Any], **arguments: Any) -> Any:
    for argument in arguments.values():
        modules = argument.modules() if isinstance(argument, nn.Module) else ()
        if any(module.get("global_scale") is not None for module in modules):
            raise ValueError(
                "mlx-lm ignores nvfp4's global_scale when it dequantizes a layer, so this model "
                "cannot be dequantized, fused with a LoRA adapter, or given a DoRA adapter."
            )
    return original(**arguments)


def _is_loaded_or_patched(model: nn.Module) -> bool:
    return "_moe_is_lazy" in vars(model) or any(
        type(module).__module__.startswith("mlx_moe.") for module in model.modules()
    )


def _check_experts_present(model: nn.Module) -> None:
    if any(isinstance(module, ExternalLinear) for module in model.modules()):
        raise_external_error()


def _is_sharded(module: nn.Module) -> bool:
    """Detects mlx-lm's `pipeline`, and its `shard`, whose linear layers have a `group`."""
    attributes = vars(module)
    return attributes.get("pipeline_size", 1) > 1 or any(
        isinstance(value, mx.distributed.Group) and value.size() > 1
        for value in attributes.values()
    )


def _check_reloadable(model: nn.Module, directory: Path, config: compat.Config | None) -> None:
    """Passes the parameters through the loader, without reading them or writing any file."""
    _check_experts_present(model)
    if any(map(_is_sharded, model.modules())):
        raise ValueError("[save] The model is sharded, so this process has only part of it.")
    parameters = dict(tree_flatten(model.parameters()))
    if name := next((name for name in parameters if name.endswith(".lora_a")), None):
        raise ValueError(
            f"[save] No loader reads an adapter's parameters, such as {name}, from a checkpoint. "
            "Fuse the adapter first, or save it separately."
        )
    if config is None:
        reloaded = getattr(model, "sanitize", dict)(dict(parameters))
    else:
        reloaded = _reload_parameters(model, directory, config, dict(parameters))
    for name, expected in parameters.items():
        if (actual := reloaded.get(name)) is not expected and not _is_close(actual, expected):
            raise ValueError(f"[save] Loading the saved model would change or drop {name}.")


def _reload_parameters(
    model: nn.Module, directory: Path, config: compat.Config, parameters: compat.Arrays
) -> compat.Arrays:
    def get_classes() -> compat.ModelClasses:
        if config.get("model_file") is None:
            return compat.import_model_classes(config, directory, trust_remote_code=False)
        return type(model), type(model.args)  # The destination may lack the model_file so far.

    try:
        reloaded_model, _ = build_model(directory, config, parameters, get_classes)
    except ValueError as error:
        raise ValueError(
            f"[save] The model does not match the config for {directory}, and would not load "
            "again. Use mlx_lm.utils.save with the config from load(..., return_config=True). "
            f"Loading would fail with: {error}"
        ) from error
    return dict(tree_flatten(reloaded_model.parameters()))


def _is_close(actual: mx.array | None, expected: mx.array) -> bool:
    if actual is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not mx.issubdtype(expected.dtype, mx.floating):
        return bool(mx.array_equal(actual, expected))
    return bool(mx.allclose(actual, expected, rtol=_ROUNDING_TOLERANCE))


@contextmanager
def _restore_parameters_on_error(model: nn.Module) -> Iterator[None]:
    """Undoes `donate_model`, except for a lazy model, which may not fit in memory at once."""
    parameters = {} if vars(model).get("_moe_is_lazy") else model.parameters()
    try:
        yield
    except BaseException:
        model.update(parameters)
        raise
