"""Runs every op on CPU tensors through the NumPy reference, if the CPU kernels are not built."""

from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuda_moe.descriptors import ExpertFetch, ExpertsDescriptor, WeightDescriptor
from cuda_moe.interop import to_numpy
from moe_core import reference
from moe_core.reference.moe import combine, map_ids_to_slots
from moe_core.weights import ARRAY_NAMES


@np.errstate(invalid="ignore")
def run_op(op: str, outputs: list[Any], fetch: ExpertFetch | None = None, **arguments: Any) -> None:
    """Rounds intermediates where the ops' guarantees of bitwise identical results require it."""
    function = attrgetter(op.removesuffix("_in_place"))(reference)
    if fetch:
        _evaluate(outputs, partial(_run_passes, fetch), **arguments)
    elif function is reference.hyper.expand_enter:
        inputs = {name: arguments.pop(name) for name in ("out", "streams", "post", "comb", "add")}
        _evaluate(outputs[:1], reference.hyper.expand, **inputs)
        _evaluate(outputs[1:], reference.hyper.enter, streams=outputs[0], **arguments)
    elif function in (reference.delta.conv_chain, reference.delta.state_chain):
        _run_chain(function, *outputs, **arguments)
    elif function is reference.cached_attention:
        caches = arguments["key_cache"], arguments["value_cache"]
        _evaluate([*outputs, *caches], function, **arguments)
    else:
        _evaluate(outputs, function, **arguments)


def _run_passes(
    fetch: ExpertFetch, x: Any, ids: Any, experts: Any, scores: Any = None, **shared: Any
) -> Any:
    """`experts` is a view of the slots, so each pass sees its own."""
    slot_maps = map(to_numpy, fetch.run_passes(None, torch.from_numpy(ids)))
    pairs: Any = sum(
        reference.expert_outputs(x, map_ids_to_slots(ids, m), experts) for m in slot_maps
    )
    return pairs if scores is None else combine(x, ids, scores, pairs, fetch.expert_count, **shared)


def _run_chain(
    function: Any,
    out: Tensor,
    snapshots: Tensor | None = None,
    pool: Tensor | None = None,
    slots: Tensor | None = None,
    targets: Tensor | None = None,
    **arguments: Any,
) -> None:
    """Processes one token of one sequence at a time, so no result depends on the batch."""
    batch_size, token_count = out.shape[:2]
    name = "window" if "x" in arguments else "state"
    states = arguments.pop(name, pool)
    for b, slot in enumerate(range(batch_size) if slots is None else slots.tolist()):
        if not 0 <= slot < len(states):
            out[b] = 0
            continue
        state = states[slot, None].clone(memory_format=torch.contiguous_format)
        target_slots = [-1] * (token_count - 1) + [slot] if targets is None else targets[b].tolist()
        for t, target in enumerate(target_slots):
            step = {
                key: value[b, t, None, None] if getattr(value, "ndim", 0) > 2 else value
                for key, value in arguments.items()
            }
            _evaluate([out[b, t], state], function, **step, **{name: state})
            if snapshots is not None:
                snapshots[b, t] = state[0]
            elif 0 <= target < len(states):
                states[target] = state[0]


def _evaluate(outputs: list[Any], function: Any, /, **arguments: Any) -> None:
    results = function(**{name: _convert_argument(value) for name, value in arguments.items()})
    for out, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
        if out is not None:
            values = torch.from_numpy(np.ascontiguousarray(result)).reshape(out.shape)
            # As in the kernels, a 16-bit output is the float32 one rounded again. Converting
            # directly from float32, torch would change the bits of a NaN.
            out.copy_(values.float().double() if values.is_floating_point() else values)


def _convert_argument(value: Any) -> Any:
    match value:
        case Tensor():
            return np.asarray(to_numpy(value), order="C")
        case WeightDescriptor():
            arrays = dict(zip(ARRAY_NAMES, map(_convert_argument, value.arrays), strict=True))
            if value.layout.format.is_quantized:
                arrays["weight"] = arrays["weight"].view(np.uint32)
            return reference.Projection(**arrays, **value.layout.format.keywords)
        case ExpertsDescriptor():
            gate, up, down = map(_convert_argument, (value.gate, value.up, value.down))
            return reference.Experts(gate, up, down, value.activation)
    return value
