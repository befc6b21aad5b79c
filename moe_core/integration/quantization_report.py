"""The bits per weight that a loaded model really has, and which layers differ in format."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple


class LayerStorage(NamedTuple):
    format: str
    """`str` of a `Format`, such as affine4-g64, or the dtype name of an unquantized layer."""
    weight_count: int
    byte_count: int
    """Includes scales and offsets."""


def compute_bits_per_weight(layers: Mapping[str, LayerStorage]) -> float:
    weight_count = sum(layer.weight_count for layer in layers.values())
    return 8 * sum(layer.byte_count for layer in layers.values()) / weight_count


def describe_quantization(layers: Mapping[str, LayerStorage]) -> str:
    """One line for the log. Layer names that differ only in their indices are listed once."""
    weight_counts: Counter[str] = Counter()
    patterns: dict[str, Counter[str]] = {}
    for name, layer in sorted(layers.items()):
        weight_counts[layer.format] += layer.weight_count
        patterns.setdefault(layer.format, Counter())[re.sub(r"\b\d+\b", "*", name)] += 1
    main_format, *other_formats = (format for format, _ in weight_counts.most_common())
    text = f"{compute_bits_per_weight(layers):.2f} bits per weight: {main_format}"
    exceptions = [
        f"{format} in "
        + ", ".join(f"{pattern} ({count})" for pattern, count in patterns[format].items())
        for format in other_formats
    ]
    return f"{text}, except {'; '.join(exceptions)}." if exceptions else f"{text} in every layer."
