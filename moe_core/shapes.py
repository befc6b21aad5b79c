"""The MoE layers of well-known models, for benchmarks."""

from typing import NamedTuple


class Shape(NamedTuple):
    hidden: int
    intermediate: int
    num_experts: int
    top_k: int


SHAPES = {
    "qwen3-30b": Shape(2048, 768, 128, 8),
    "qwen3-next": Shape(2048, 512, 512, 10),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4),
    "deepseek-v4-flash": Shape(4096, 2048, 256, 6),
    "mixtral-8x7b": Shape(4096, 14336, 8, 2),
    "granite-1b": Shape(1024, 512, 32, 8),
}
