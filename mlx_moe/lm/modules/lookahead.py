"""During decoding, prefetches the offloaded experts that the next layer is likely to select."""

import math
from collections.abc import Callable
from typing import Self

import mlx.core as mx
import numpy as np

from moe_core.offload.layer import StoreLayer

MIN_MISS_RATE = 0.2
"""Below this cache miss rate, prediction costs more than it saves."""
_PREFETCH_FRACTION = 3 / 4
"""Of the predicted top k. The lowest ranks are wrong too often to be worth reading."""

Routing = tuple[mx.array, mx.array]


class Lookahead:
    """A layer changes its input little, so the next layer's router can predict from that input."""

    def __init__(
        self, route_next_layer: Callable[[mx.array], Routing], next_layer: StoreLayer
    ) -> None:
        self._route_next_layer, self._next_layer = route_next_layer, next_layer
        self._counts = 0, 0

    def run_layer(
        self, run_experts: Callable[[mx.array, mx.array], mx.array], x: mx.array, routing: Routing
    ) -> mx.array:
        """Calls this layer's `run_experts(ids, scores)`, whose reads precede the prefetch."""
        ids, scores = routing
        if not self._has_high_miss_rate() or x.size != x.shape[-1]:
            return run_experts(ids, scores)
        predicted_ids, _ = self._route_next_layer(x)
        # `run_experts` evaluates `ids` anyway. The dependency avoids a second synchronization.
        output = run_experts(mx.depends([ids], [predicted_ids])[0], scores)
        prefetch_count = math.ceil(_PREFETCH_FRACTION * predicted_ids.size)
        self._next_layer.prefetch(np.sort(np.asarray(predicted_ids).ravel()[:prefetch_count]))
        return output

    def _has_high_miss_rate(self) -> bool:
        """Measures all layers, since this one last ran."""
        stats, (previous_hits, previous_misses) = self._next_layer.loader.stats, self._counts
        self._counts = stats.hits, stats.misses
        hits, misses = stats.hits - previous_hits, stats.misses - previous_misses
        return misses > MIN_MISS_RATE * (hits + misses)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Copies share the store. Predictions cannot change their results.
