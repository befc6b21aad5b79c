"""Every use of a private name in mlx-lm or MLX, and every replacement of one of their attributes.

Each raises `IncompatibleVersionError` if upstream has changed.
"""

import argparse
import importlib.util
import inspect
import resource
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn

import mlx.core as mx
import mlx.nn as nn

try:
    from mlx_lm import utils
    from mlx_lm.tuner import dora, lora
except ValueError as error:
    # On import, mlx-lm sets the hard limit on open files to 4096.
    if not 0 <= (_hard_limit := resource.getrlimit(resource.RLIMIT_NOFILE)[1]) < 4096:
        raise
    raise OSError(
        f"mlx-lm needs a hard limit of 4096 open files, but it is {_hard_limit} (ulimit -Hn)."
    ) from error

Arrays = dict[str, mx.array]
Config = dict[str, Any]
ModelClasses = tuple[Any, Any]
"""An architecture's `Model` and `ModelArgs`."""

_ROPE_CLASSES = (
    "mlx.nn.layers.positional_encoding.RoPE",
    "mlx_lm.models.rope_utils.Llama3RoPE",
    "mlx_lm.models.rope_utils.YarnRoPE",
)
HYPER_CONNECTION_CONSTANTS = ("_eps", "_scale_ids")
"""Arrays that DeepSeek-V4.1 derives from its settings. `patch` reports any unknown array."""


class IncompatibleVersionError(RuntimeError):
    def __init__(self, requirement: str) -> None:
        super().__init__(
            f"mlx_moe needs {requirement}, which mlx-lm {version('mlx-lm')} does not provide. "
            "Install the version of mlx-lm that mlx-moe-kernels[mlx] requires."
        )


def get_attribute(target: object, name: str) -> Any:
    """Returns the attribute `name` of `target`, which is a module, class or object of mlx-lm."""
    if not hasattr(target, name):
        target_name = getattr(target, "__name__", type(target).__name__)
        raise IncompatibleVersionError(f"{target_name}.{name}")
    return getattr(target, name)


@contextmanager
def replace_attributes(target: object, **replacements: Any) -> Iterator[None]:
    """Sets attributes of `target` inside the context. All of them must already exist."""
    for name in replacements:
        get_attribute(target, name)
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            # vars() preserves descriptors, and omits inherited attributes.
            if name in vars(target):
                stack.callback(setattr, target, name, vars(target)[name])
            else:
                stack.callback(delattr, target, name)
            setattr(target, name, replacement)
        yield


def intercept_calls(target: object, name: str, handler: Callable[..., Any]) -> None:
    """From now on, the function `target.name` runs `handler(original, **arguments)`.

    The function's code is replaced, not the attribute, because a script usually runs
    `from mlx_lm.utils import save` before it imports this package.
    """
    function = get_attribute(target, name)
    signature = inspect.signature(function)
    required = list(inspect.signature(handler).parameters)[1:-1]
    if function.__closure__ or not signature.parameters.keys() >= set(required):
        raise IncompatibleVersionError(f"{name}({', '.join(required)})")
    original = FunctionType(function.__code__, function.__globals__, name)

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return handler(original, **bound.arguments)

    forward = _forward_items if inspect.isgeneratorfunction(function) else _forward
    function.__code__, function.__kwdefaults__ = forward.__code__, {"_dispatch": dispatch}
    function.__defaults__, function.__signature__ = None, signature


def _forward(*args: Any, _dispatch: Callable[..., Any], **kwargs: Any) -> Any:
    return _dispatch(*args, **kwargs)


def _forward_items(*args: Any, _dispatch: Callable[..., Any], **kwargs: Any) -> Any:
    return (yield from _dispatch(*args, **kwargs))


def intercept_saving(
    save: Callable[..., None], save_model: Callable[..., None], save_weights: Callable[..., None]
) -> None:
    intercept_calls(utils, "save", save)
    intercept_calls(utils, "save_model", save_model)
    intercept_calls(nn.Module, "save_weights", save_weights)


def intercept_dequantization(handler: Callable[..., Any]) -> None:
    """Intercepts every function of mlx-lm that dequantizes a layer."""
    intercept_calls(utils, "dequantize_model", handler)
    intercept_calls(lora.LoRALinear, "fuse", handler)
    intercept_calls(lora.LoRASwitchLinear, "fuse", handler)
    intercept_calls(dora.DoRALinear, "set_linear", handler)


def get_swiglu_oai_settings(activation: nn.Module) -> dict[str, Any]:
    return {name: get_attribute(activation, f"_{name}") for name in ("limit", "alpha")}


def get_rope_settings(rope: nn.Module, class_name: str) -> tuple[Any, ...] | None:
    """Returns `mx.fast.rope`'s dims, base, scale, freqs and traditional, and the output's factor.

    Returns None for a class whose frequencies are unknown, or depend on the position.
    """
    if class_name not in _ROPE_CLASSES:
        return None
    settings, freqs = vars(rope), get_attribute(rope, "_freqs")
    scales = settings.get("base"), settings.get("scale", 1.0)
    return rope.dims, *scales, freqs, rope.traditional, settings.get("mscale", 1.0)


def get_gelu_approximation(activation: nn.Module) -> str:
    return get_attribute(activation, "_approx")


def run_command(
    command: str,
    parse_arguments: Callable[[argparse.ArgumentParser], argparse.Namespace],
    load: Callable[..., Any],
    **replacements: Any,
) -> None:
    """Runs `mlx_lm.<command>.main`. `parse_arguments` may redefine the flags of its parser."""

    class Parser(argparse.ArgumentParser):
        def __init__(self, **_: Any) -> None:
            super().__init__(conflict_handler="resolve")

        def parse_args(self, *_: Any, **__: Any) -> Any:
            return parse_arguments(self)

    module = importlib.import_module(f"mlx_lm.{command}")
    replacements["argparse"] = SimpleNamespace(**vars(argparse) | {"ArgumentParser": Parser})
    if command != "generate":
        replacements["sharded_load"] = _reject_sharded_load
    with replace_attributes(module, load=load, **replacements):
        module.main()


def _reject_sharded_load(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("This command runs in one process; use mlx-lm's to shard a model.")


def get_server_replacements(
    create_provider: Callable[..., Any], make_sampler: Callable[..., Any], run: Callable[..., None]
) -> dict[str, Any]:
    """Returns the replacements for `run_command`. `make_sampler` first takes mlx-lm's function."""
    original = get_attribute(importlib.import_module("mlx_lm.server"), "_make_sampler")
    sampler_factory = partial(make_sampler, original)
    return {"ModelProvider": create_provider, "_make_sampler": sampler_factory, "run": run}


class GenerationHooks:
    """A mixin for the server's `ResponseGenerator` that forwards its private methods to hooks.

    `run_loop`, `take_request` and `run_unbatched` first take the overridden method.
    """

    run_loop: Callable[..., None]
    take_request: Callable[..., Any]
    run_unbatched: Callable[..., None]
    get_tokenization: Callable[..., Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        get_method = partial(get_attribute, super())
        self._generate = partial(self.run_loop, get_method("_generate"))
        self._next_request = partial(self.take_request, get_method("_next_request"))
        self._serve_single = partial(self.run_unbatched, get_method("_serve_single"))
        self.tokenize_chat, self._tokenize = get_method("_tokenize"), self.get_tokenization
        super().__init__(*args, **kwargs)


def download_checkpoint(repository: str, revision: str | None) -> Path:
    return Path(get_attribute(utils, "_download")(repository, revision=revision))


def import_model_classes(config: Config, directory: Path, trust_remote_code: bool) -> ModelClasses:
    """Returns the classes of mlx-lm's architecture, or of the checkpoint's own `model_file`."""
    if (model_file := config.get("model_file")) is None:
        classes: ModelClasses = get_attribute(utils, "_get_classes")(config)
        return classes
    if not trust_remote_code:
        raise ValueError(
            f"[load] The checkpoint's model_file {model_file!r} is Python code. "
            "Pass trust_remote_code=True to run it."
        )
    spec = importlib.util.spec_from_file_location("custom_model", directory / model_file)
    if spec is None or spec.loader is None:
        raise ValueError(f"[load] model_file must be a Python file but is {model_file!r}.")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Model, module.ModelArgs


def create_model(
    config: Config, classes: ModelClasses, get_weights: Callable[[nn.Module], Arrays]
) -> tuple[nn.Module, Config, Arrays]:
    """Returns a model whose weights are not yet assigned, its final config, and the weights.

    `get_weights` takes the unquantized model and returns sanitized tensors. mlx-lm quantizes the
    layers to match them. It reads no checkpoint file, since its directory is an empty one.
    """
    model_class, arguments_class = classes
    weights: Arrays = {}
    calls = []

    def sanitize(_: Arrays) -> Arrays:
        calls.append("sanitize")
        return weights

    def construct(arguments: Any) -> nn.Module:
        model: nn.Module = model_class(arguments)
        weights.update(get_weights(model))
        vars(model).update(sanitize=sanitize, load_weights=lambda *_, **__: None)
        return model

    decoded_config = get_attribute(utils, "_decode_tagged_floats")(config)
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text("{}")
        model, final_config = utils.load_model(
            Path(directory),
            lazy=True,
            strict=False,
            model_config=decoded_config | {"model_file": None},
            get_model_classes=lambda config: (construct, arguments_class),
        )
    if calls != ["sanitize"]:
        raise IncompatibleVersionError("a load_model that calls sanitize once")
    del vars(model)["sanitize"], vars(model)["load_weights"], final_config["model_file"]
    if "model_file" in config:
        final_config["model_file"] = config["model_file"]
    return model, final_config, weights
