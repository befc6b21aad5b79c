"""The metrics and the report of the `verify` commands. Each framework runs the two models."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from moe_core import reference
from moe_core.accuracy import TOLERANCES, compute_row_error
from moe_core.arrays import Array
from moe_core.checkpoint.text_files import read_text
from moe_core.weights import Experts

SAMPLE_PATH = Path(__file__).with_name("sample.txt")
"""English prose, in passages separated by lines of three dashes."""

MAX_PERPLEXITY_INCREASE = 0.01

# A window's logits are all held in memory, and the baseline takes about a minute for one on a CPU.
_WINDOW_TOKENS = 128
# The reference dequantizes every selected expert, which is far slower than the model.
_CHECKED_TOKEN_COUNT = 3
# Rounding alone changes a short text's perplexity by about `MAX_PERPLEXITY_INCREASE`.
_STANDARD_ERRORS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text", type=Path, default=SAMPLE_PATH, help="A UTF-8 file (default: a built-in text)."
    )
    parser.add_argument(
        "--tokens",
        type=int,
        help="The number of tokens to score (default: until the result is conclusive).",
    )


def read_passages(path: Path = SAMPLE_PATH) -> list[str]:
    return re.split(r"(?m)^---[ \t]*(?:\n|\Z)", read_text(path))


def split_into_windows(passages: Sequence[Sequence[int]], tokens: int | None) -> list[list[int]]:
    """Splits tokenized passages into windows that score `tokens` tokens in total.

    Each window runs with an empty cache. It starts with its passage's first token, since some
    models need their BOS token.
    """
    if tokens is not None and tokens < 1:
        raise ValueError(f"[verify] --tokens must be positive but is {tokens}.")
    available = sum(len(passage[1:]) for passage in passages)
    if available < (tokens or 1):
        raise ValueError(
            f"[verify] The text has {available} tokens to score, fewer than {tokens or 1}."
        )
    windows, remaining = [], tokens or available
    for passage in passages:
        for start in range(1, len(passage), _WINDOW_TOKENS):
            if scored := passage[start : start + min(remaining, _WINDOW_TOKENS)]:
                windows.append([passage[0], *scored])
                remaining -= len(scored)
    return windows


@dataclass
class Verification:
    """Accumulates layer errors and token losses. `to_numpy` must preserve an array's dtype."""

    to_numpy: Callable[[Array], np.ndarray]
    layer_errors: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Each layer's error and its tolerance."""
    losses: list[tuple[float, float]] = field(default_factory=list)
    """Each token's loss under the baseline and the patched model."""
    top1_match_count: int = 0
    step_count: int = 0
    """How many of the tokens the patched model scored in decode steps, not as a prompt."""

    def add_layer(
        self,
        name: str,
        run: Callable[..., Array],
        experts: Experts[Any],
        x: Array,
        ids: Array,
        scores: Array | None = None,
        *,
        shared: Experts[Any] | None = None,
        shared_gate: Array | None = None,
    ) -> None:
        """Compares a patched layer with the reference, on the baseline's `[T, H]` input and ids.

        `run(x, ids, scores)` is the layer. Without scores, `run(x, ids)` gives `[T, k, H]`.
        """
        inputs = (x, ids) if scores is None else (x, ids, scores)
        rows = np.unique(np.linspace(0, x.shape[0] - 1, _CHECKED_TOKEN_COUNT, dtype=int)).tolist()
        # Prefill and decode use different kernels.
        batched = self.to_numpy(run(*inputs))[rows]
        per_token = [self.to_numpy(run(*(a[row : row + 1] for a in inputs))) for row in rows]

        x, ids, *weights = (self.to_numpy(array)[rows] for array in inputs)
        expected = self._compute_reference(x, ids, experts)
        scale = np.abs(expected)
        if weights:
            scale = reference.reduce_pairs(scale, np.abs(weights[0]))
            expected = reference.reduce_pairs(expected, weights[0])
        if shared is not None:
            output = self._compute_reference(x, np.zeros((len(rows), 1), int), shared)[:, 0]
            gate = None if shared_gate is None else self.to_numpy(shared_gate)
            term = reference.add_shared(np.zeros(()), output, x=x, gate_weight=gate)
            expected, scale = expected + term, scale + np.abs(term)
        error = max(
            compute_row_error(y, expected, scale) for y in (batched, np.concatenate(per_token))
        )
        self.layer_errors[name] = (error, TOLERANCES[batched.dtype.name])

    def _compute_reference(
        self, x: np.ndarray, ids: np.ndarray, experts: Experts[Any]
    ) -> np.ndarray:
        """Returns the reference's expert outputs, copying one expert at a time to the host."""
        outputs = np.zeros((*ids.shape, experts.hidden))
        for expert_id in set(ids.ravel().tolist()) & set(range(experts.num_experts)):
            expert = self._copy_expert(experts, expert_id)
            outputs += reference.expert_outputs(x, np.where(ids == expert_id, 0, -1), expert)
        return outputs

    def _copy_expert(self, experts: Experts[Any], expert_id: int) -> reference.Experts:
        index = ... if experts.num_experts == 1 else slice(expert_id, expert_id + 1)
        return reference.Experts.from_weights(experts, lambda array: self.to_numpy(array[index]))

    def add_logits(self, window: Sequence[int], baseline: Array, patched: Array) -> None:
        """`baseline` and `patched` are the `[T, vocabulary]` logits for `window[:-1]`."""
        logits = (self.to_numpy(baseline), self.to_numpy(patched))
        for target, *pair in zip(window[1:], *logits, strict=True):
            rows = [row.astype(np.float64) for row in pair]
            baseline_loss, patched_loss = (_compute_cross_entropy(row, target) for row in rows)
            self.losses.append((baseline_loss, patched_loss))
            self.top1_match_count += int(rows[0].argmax() == rows[1].argmax())

    @property
    def perplexities(self) -> tuple[float, float]:
        """The perplexities of the baseline and of the patched model."""
        baseline, patched = np.exp(np.mean(self.losses, axis=0))
        return float(baseline), float(patched)

    @property
    def perplexity_increase(self) -> float:
        """The relative perplexity increase of the patched model over the baseline."""
        baseline, patched = self.perplexities
        return patched / baseline - 1

    @property
    def standard_error(self) -> float:
        """The standard error of `perplexity_increase`."""
        return float(np.std(np.diff(self.losses)) / math.sqrt(len(self.losses)))

    @property
    def is_conclusive(self) -> bool:
        """Whether more text is unlikely to change `failures`."""
        is_close = (
            abs(self.perplexity_increase - MAX_PERPLEXITY_INCREASE)
            < _STANDARD_ERRORS * self.standard_error
        )
        return bool(self._failed_layers) or (len(self.losses) >= _WINDOW_TOKENS and not is_close)

    @property
    def _failed_layers(self) -> list[str]:
        return [name for name, (error, tolerance) in self.layer_errors.items() if error > tolerance]

    @property
    def failures(self) -> list[str]:
        """Empty if the model passes."""
        reasons = [] if self.layer_errors else ["no expert layer was patched"]
        if failed := self._failed_layers:
            others = f" and {len(failed) - 1} more are" if len(failed) > 1 else " is"
            reasons.append(f"{failed[0]}{others} outside the tolerance of the reference")
        if not all(map(math.isfinite, self.perplexities)):
            reasons.append("a perplexity is not finite")
        elif self.perplexity_increase > MAX_PERPLEXITY_INCREASE:
            reasons.append(f"perplexity rises by more than {MAX_PERPLEXITY_INCREASE:.0%}")
        return reasons

    def __str__(self) -> str:
        lines = []
        if self.layer_errors:
            name, (error, tolerance) = max(
                self.layer_errors.items(), key=lambda i: i[1][0] / i[1][1]
            )
            lines.append(
                f"Worst error of {len(self.layer_errors)} layers: {error:.1e} in {name} "
                f"(tolerance {tolerance:.0e})"
            )
        baseline, patched = self.perplexities
        count = len(self.losses)
        steps = f" ({self.step_count} in decode steps)" if self.step_count else ""
        lines += [
            f"Top-1 agreement: {self.top1_match_count / count:.1%} of {count} tokens{steps}",
            f"Perplexity: {baseline:.3f} baseline, {patched:.3f} patched "
            f"({self.perplexity_increase:+.2%}, standard error {self.standard_error:.2%})",
            f"FAILED: {'; '.join(self.failures)}." if self.failures else "Passed.",
        ]
        return "\n".join(lines)


def _compute_cross_entropy(logits: np.ndarray, target: int) -> float:
    with np.errstate(invalid="ignore"):  # `failures` reports logits that are not finite.
        shifted = logits - logits.max()
    return float(np.log(np.exp(shifted).sum()) - shifted[target])
