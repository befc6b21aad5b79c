"""Benchmark cases for the expert ops. The baseline is the equivalent code of mlx-lm's models."""

import itertools
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.models.activations import swiglu
from mlx_lm.models.switch_layers import SwitchGLU, SwitchLinear, SwitchMLP

from mlx_moe.ops import layers
from mlx_moe.ops import moe as ops
from mlx_moe.weights import Experts, Projection
from moe_core import Format
from moe_core.formats import find_format
from moe_core.shapes import Shape

Batch = dict[str, mx.array]
Function = Callable[[Batch], mx.array]

OPS = (
    "fused_moe",
    "fused_moe_slots",
    "fused_moe_staged",
    "expert_outputs",
    "reduce_pairs",
    "down_accumulate",
    "add_shared",
    "linear",
)


class BenchmarkCase(NamedTuple):
    function: Function
    baselines: list[Function]
    """With separate gate and up, and then, where it applies, with the two concatenated."""
    expert_bytes: float = 0
    is_positional: bool = False
    """Whether a token's result depends on its index in the batch."""


def create_cold_batches(shape: Shape, token_count: int) -> list[Batch]:
    """Returns random inputs. Single tokens cycle through the experts, to keep the cache cold."""
    rng = np.random.default_rng(token_count)
    cycle = itertools.cycle(rng.permutation(shape.num_experts))

    def create_normal(*dims: int) -> mx.array:
        return mx.array(rng.standard_normal((token_count, *dims), np.float32)).astype(mx.bfloat16)

    def create_batch() -> Batch:
        ids = rng.random((token_count, shape.num_experts)).argsort()[:, : shape.top_k]
        if token_count == 1:
            ids[0] = list(itertools.islice(cycle, shape.top_k))
        return {
            "x": create_normal(shape.hidden),
            "ids": mx.array(ids, mx.uint32),
            "scores": mx.softmax(create_normal(shape.top_k).astype(mx.float32), -1),
            "intermediate": create_normal(shape.top_k, shape.intermediate),
            "pairs": create_normal(shape.top_k, shape.hidden),
        }

    batches = [create_batch() for _ in range(max(2, 64 // token_count))]
    mx.eval(batches)
    return batches


def get_baseline_format(format: Format) -> Format:
    """mlx-lm runs a format that MLX lacks as affine weights of as many bits."""
    return format if format.is_mlx_native else find_format("bench", bits=format.bits)


def _create_switch_linear(*projections: Projection) -> Any:
    """Omits any global scale, which MLX supports only on the GPU."""
    layer = SwitchLinear(128, 1, 1, bias=False).to_quantized(**projections[0].format.keywords)
    names = projections[0].arrays.keys() - {"global_scale"}
    layer.update({n: mx.concatenate([p.arrays[n] for p in projections], 1) for n in names})
    mx.eval(layer.parameters())
    return layer


def _sum_weighted(pairs: mx.array, scores: mx.array) -> mx.array:
    return (pairs * scores[..., None]).sum(-2).astype(pairs.dtype)


class ExpertCases:
    """Random experts of one shape and format. Each method named in OPS returns that op's case."""

    def __init__(self, shape: Shape, format: Format) -> None:
        self.experts = experts = Experts.synthetic(*shape[:3], **format.keywords)
        self._expert_bytes = experts.nbytes / experts.num_experts
        if not format.is_mlx_native:
            experts = Experts.synthetic(*shape[:3], **get_baseline_format(format).keywords)
        gate, up, down = experts.projections.values()
        self._baseline_up = Projection.from_weights(up, itemgetter(0))
        self._down = _create_switch_linear(down)
        separate = SwitchGLU(1, 1, 1)
        separate.gate_proj, separate.up_proj = map(_create_switch_linear, (gate, up))
        fused = SwitchMLP(1, 1, 1, lambda both: swiglu(*mx.split(both, 2, -1)))
        fused.fc1 = _create_switch_linear(gate, up)
        separate.down_proj = fused.fc2 = self._down
        self._switches = (separate, fused)

    def _create_baselines(self, get_ids: Function = itemgetter("ids")) -> list[Function]:
        def run_switch(switch: Any, b: Batch) -> mx.array:
            return _sum_weighted(switch(b["x"], get_ids(b)), b["scores"])

        return [partial(run_switch, switch) for switch in self._switches]

    def fused_moe(self) -> BenchmarkCase:
        return BenchmarkCase(
            lambda b: ops.fused_moe(b["x"], b["ids"], b["scores"], self.experts),
            self._create_baselines(),
            self._expert_bytes,
        )

    def fused_moe_slots(self) -> BenchmarkCase:
        slots = mx.arange(self.experts.num_experts - 1, -1, -1)
        return BenchmarkCase(
            lambda b: ops.fused_moe_slots(b["x"], b["ids"], b["scores"], self.experts, slots),
            self._create_baselines(lambda b: slots[b["ids"]]),
            self._expert_bytes,
        )

    def fused_moe_staged(self) -> BenchmarkCase:
        """Staged experts have just been written, so their weights are warm in the cache."""
        return BenchmarkCase(
            lambda b: ops.fused_moe_staged(b["x"], b["scores"], self.experts),
            self._create_baselines(lambda b: mx.arange(b["ids"].size).reshape(b["ids"].shape)),
            is_positional=True,
        )

    def expert_outputs(self) -> BenchmarkCase:
        return BenchmarkCase(
            lambda b: ops.expert_outputs(b["x"], b["ids"], self.experts),
            [partial(lambda s, b: s(b["x"], b["ids"]), switch) for switch in self._switches],
            self._expert_bytes,
        )

    def reduce_pairs(self) -> BenchmarkCase:
        return BenchmarkCase(
            lambda b: ops.reduce_pairs(b["pairs"], b["scores"]),
            [lambda b: _sum_weighted(b["pairs"], b["scores"])],
        )

    def down_accumulate(self) -> BenchmarkCase:
        def run_baseline(b: Batch) -> mx.array:
            hidden = swiglu(b["intermediate"], b["intermediate"])[..., None, :]
            return _sum_weighted(self._down(hidden, b["ids"]).squeeze(-2), b["scores"])

        down = self.experts.down
        return BenchmarkCase(
            lambda b: ops.down_accumulate(
                b["intermediate"], b["intermediate"], b["ids"], b["scores"], down
            ),
            [run_baseline],
            down.nbytes / down.num_experts,
        )

    def add_shared(self) -> BenchmarkCase:
        gate = mx.full(self.experts.hidden, 1 / 64, mx.bfloat16)
        return BenchmarkCase(
            lambda b: ops.add_shared(b["x"], b["x"], x=b["x"], gate_weight=gate),
            [lambda b: b["x"] + mx.sigmoid(b["x"] @ gate)[..., None] * b["x"]],
        )

    def linear(self) -> BenchmarkCase:
        """One expert's matrix, which stays in the cache."""
        up, baseline = Projection.from_weights(self.experts.up, itemgetter(0)), self._baseline_up
        arrays = baseline.weight, baseline.scales, baseline.biases
        return BenchmarkCase(
            lambda b: layers.linear(b["x"], up),
            [lambda b: mx.quantized_matmul(b["x"], *arrays, **baseline.format.keywords)],
        )
