"""The call path of every op: launch cache, validation, output allocation and backend selection."""

import pkgutil
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from operator import is_not
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cuda_moe.backends import cpu
from cuda_moe.backends.cuda import heuristics
from cuda_moe.descriptors import Descriptor, ensure_contiguous
from cuda_moe.offload.layer import OffloadedLayer
from cuda_moe.ops import schema
from cuda_moe.weights import Experts, Projection, validator
from moe_core import Activation
from moe_core.lazy_imports import LazyModule
from moe_core.parallel import get_resident_weights

if TYPE_CHECKING:
    from cuda_moe.backends.cuda import runtime
else:
    runtime = LazyModule("cuda_moe.backends.cuda.runtime")  # macOS has no CUDA bindings.

OutputSpec = tuple[Sequence[int], torch.dtype] | None
"""An output's shape and dtype, or None for an optional output that is absent."""

_CONSTANT_TYPES = frozenset((bool, int, float, str, torch.dtype, Activation))
_WEIGHT_TYPES = Experts, Projection, OffloadedLayer
_NUMBER_TYPES: dict[Any, type] = {int: int, int | None: int, float: float}
_MAX_CACHED_LAUNCHES = 4096

_library = torch.library.Library("cuda_moe", "DEF")
"""`custom_op` would add milliseconds per op to the import, for autograd wrappers."""

launch_cache: dict[Hashable, Callable[[list[int], Sequence[Any]], list[Any]]] = {}
"""For a few tokens, validation and planning take longer than the kernels. Their outcome depends
only on the key, so later calls skip both and launch the same kernels on their own addresses."""


class Operator:
    """Registers the `torch.library` operator of a public function, and runs its calls.

    Args:
        name: Such as "hyper.split". It names the validation, reference and CUDA functions.
        function: The public function, whose annotations give the schema.
        infer_outputs: Takes the arguments by name, and returns an `OutputSpec` per output.
        mutated: The names of the tensors that the op writes in place.
        check: Takes the arguments by name and validates them, instead of the validator.
        takes_views: Whether the CUDA function handles strided and misaligned tensors itself.
        select_composition: Takes the arguments by name. It may return a function of their values,
            built on other ops, that is faster for these shapes than the backend.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        infer_outputs: Callable[..., list[OutputSpec]],
        mutated: tuple[str, ...] = (),
        check: Callable[..., None] | None = None,
        takes_views: bool = False,
        select_composition: Callable[..., Callable[..., Tensor] | None] = lambda **_: None,
    ) -> None:
        annotations, self._short_name = dict(function.__annotations__), name.rpartition(".")[2]
        result = annotations.pop("return")
        self.name, self._module, self._infer_outputs = name, function.__module__, infer_outputs
        self._select_composition = select_composition
        self._check = check or getattr(validator, self._short_name)
        self.parameters = {key: schema.PARAMETER_TYPES[cls] for key, cls in annotations.items()}
        self._numbers = {
            key: _NUMBER_TYPES[c] for key, c in annotations.items() if c in _NUMBER_TYPES
        }
        self._mutated = {key: [*annotations].index(key) for key in mutated}
        self.takes_views, self._returns_tuple = takes_views, result is not Tensor
        op_name = name.replace(".", "_")
        signature = schema.format_schema(self.parameters, result, mutated)
        _library.define(op_name + signature, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(
            op_name, lambda *values: self.execute(values, is_flat=True), "CompositeExplicitAutograd"
        )
        self._torch_operator = getattr(torch.ops.cuda_moe, op_name).default
        torch.library.register_fake(self._torch_operator, self._execute_fake, lib=_library)

    def call(self, *values: Any) -> Any:
        """`values` follow the public function's parameters."""
        if torch.compiler.is_compiling():
            arguments, types = self._prepare_arguments(values), self.parameters.items()
            return self._torch_operator(*[v for key, t in types for v in t.flatten(arguments[key])])
        result = self.execute(values)  # torch's dispatcher would cost more than a cached launch.
        if self._mutated:
            torch.autograd.graph.increment_version([values[i] for i in self._mutated.values()])
        return result

    def execute(self, values: Sequence[Any], is_flat: bool = False) -> Any:
        """With `is_flat`, `values` follow the schema."""
        key, addresses = _compute_key(self, values)
        if cached_launch := launch_cache.get(key):
            outputs = cached_launch(addresses, values)
        else:
            # Copying here, not in the backend, leaves a call that can be cached.
            copies = values if self.takes_views else [*map(_copy_if_strided, values)]
            if any(map(is_not, copies, values)):
                return self.execute(copies, is_flat)
            if is_flat:
                values = [*schema.unflatten_arguments(self.parameters, values).values()]
            arguments = self._prepare_arguments(values)
            if compose := self._select_composition(**arguments):
                if key and not is_flat:
                    _cache_launch(key, lambda _, values: [compose(*values)])
                return compose(*values)
            outputs = self._execute_uncached(values, arguments, key, addresses)
        return tuple(outputs) if self._returns_tuple else outputs[0]

    def check_arguments(self, values: Sequence[Any]) -> dict[str, Any]:
        """Validates types and shapes, and returns the arguments by name."""
        arguments = dict(zip(self.parameters, values, strict=True))
        if "experts" in arguments and "router" not in arguments:
            self._check(**arguments | {"experts": get_resident_weights(arguments["experts"])})
        else:
            self._check(**arguments)
        return arguments

    def _prepare_arguments(self, values: Sequence[Any]) -> dict[str, Any]:
        """Returns the validated arguments, with descriptors for weights and built-in numbers."""
        arguments = self.check_arguments(values)
        for name, value in arguments.items():
            if isinstance(value, _WEIGHT_TYPES):
                arguments[name] = value.descriptor
            elif name in self._numbers and not isinstance(value, (self._numbers[name], type(None))):
                arguments[name] = self._numbers[name](value)
        for name in self._mutated:
            _check_writable(self.name, name, arguments[name])
        _check_devices_and_gradients(self.name, arguments)
        return arguments

    def _execute_uncached(
        self, values: Any, arguments: dict[str, Any], key: Hashable, addresses: list[int]
    ) -> list[Any]:
        # The recorder tells inputs apart by identity, and `residual` is often `x` itself.
        tensors = {name: a for name, a in arguments.items() if isinstance(a, Tensor)}
        if len(set(map(id, tensors.values()))) < len(tensors):
            arguments |= {name: tensor.detach() for name, tensor in tensors.items()}
        inputs = _list_tensors(arguments.values())
        outputs = _allocate_outputs(inputs[0], self._infer_outputs(**arguments))
        if not outputs[0].numel():
            return outputs
        # The outputs now carry the requested dtypes.
        arguments = {name: a for name, a in arguments.items() if not name.endswith("_dtype")}
        # Unflattening may have copied a misaligned weight, or looked up a layer's slots.
        is_cacheable = key and addresses == [tensor.data_ptr() for tensor in inputs]
        run = partial(self._run_backend, outputs, inputs if is_cacheable else None, **arguments)
        if layer := next((value for value in values if isinstance(value, OffloadedLayer)), None):
            launch = layer.run_backend(self.name, arguments["ids"], run)
        else:
            launch = run()
        if launch:
            _cache_launch(key, launch)
        return outputs

    def _run_backend(self, outputs: list[Any], inputs: Any, /, **arguments: Any) -> Any:
        """Returns the function that repeats the call's launches, if there is one."""
        if not outputs[0].is_cuda:
            return cpu.run_op(self.name, outputs, inputs, **arguments)
        launcher = runtime.Launcher(outputs, inputs)
        with launcher.device:
            self._cuda_function(launcher, outputs, **arguments)
        cached_launch = launcher.recorder.finish()
        return cached_launch and cached_launch.run

    @cached_property
    def _cuda_function(self) -> Callable[..., None]:
        module = self._module.rpartition(".")[2]
        return pkgutil.resolve_name(f"cuda_moe.backends.cuda.{module}:{self._short_name}")

    def _execute_fake(self, *values: Any) -> Any:
        specs = self._infer_outputs(**schema.unflatten_arguments(self.parameters, values, True))
        outputs = _allocate_outputs(_list_tensors(values)[0], specs)
        return tuple(outputs) if self._returns_tuple else outputs[0]


def _cache_launch(key: Hashable, launch: Callable[..., list[Any]]) -> None:
    if len(launch_cache) >= _MAX_CACHED_LAUNCHES:
        launch_cache.clear()  # LRU bookkeeping would slow every call.
    launch_cache[key] = launch


def _compute_key(operator: Operator, values: Sequence[Any]) -> tuple[Hashable, list[int]]:
    """Returns all that validation and planning read, and the addresses of `_list_tensors`.

    The key is None if the call cannot be cached.
    """
    key: list[Any] = [
        operator,
        heuristics.overrides,
        heuristics.has_constant_weights.get(),
        torch.is_grad_enabled(),
    ]
    addresses = []
    for value in values:
        if value is None:
            key.append(None)
        elif isinstance(value, Tensor):
            addresses.append(address := value.data_ptr())
            layout = value.stride() if operator.takes_views else value.is_contiguous()
            key += value.shape, layout, value.dtype, value.device, address % 16, value.requires_grad
        elif (cls := type(value)) in _CONSTANT_TYPES:
            key += cls, value
        elif isinstance(value, _WEIGHT_TYPES):
            key.append((descriptor := value.descriptor).signature)
            addresses += descriptor.addresses
        elif cls is list and (nested := _compute_key(operator, value))[0]:
            key.append(nested[0])
            addresses += nested[1]
        else:
            return None, addresses
    return tuple(key) if forward_ad._current_level < 0 else None, addresses


def _copy_if_strided(value: Any) -> Any:
    return ensure_contiguous(value) if isinstance(value, Tensor) and value.ndim else value


def _list_tensors(values: Iterable[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, Descriptor):
            tensors += value.tensors
        elif isinstance(value, list):
            tensors += _list_tensors(value)
    return tensors


def _allocate_outputs(like: Tensor, specs: list[OutputSpec]) -> list[Any]:
    return [spec and like.new_empty(size=spec[0], dtype=spec[1]) for spec in specs]


def _check_writable(op: str, name: str, tensor: Tensor) -> None:
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if stride == 0 and size > 1 and tensor.numel():
            raise ValueError(f"[{op}] {name} is broadcast, so it cannot be changed in place.")


def _check_devices_and_gradients(op: str, arguments: dict[str, Any]) -> None:
    first_name, first = "", None
    for name, value in arguments.items():
        if not isinstance(value, (Tensor, Descriptor)):
            continue
        tensor = value if isinstance(value, Tensor) else value.tensors[0]
        is_dual = forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor)[1] is not None
        if is_dual or (value.requires_grad and torch.is_grad_enabled()):
            raise ValueError(
                f"[{op}] {name} requires a gradient, and cuda_moe computes none. "
                "Detach it, or call this under torch.no_grad() or torch.inference_mode()."
            )
        if first is None:
            first_name, first, device = name, tensor, tensor.device
        elif tensor.device != device:
            raise ValueError(
                f"[{op}] {first_name} is on {device} but {name} is on {tensor.device}."
            )
    if first is not None and not (first.is_cuda or first.is_cpu):
        raise ValueError(
            f"[{op}] {first_name} is on {device}, but must be on a CUDA device or the CPU."
        )
