"""GGUF's quantized matrices: one tensor of blocks each, whose suffix is the name of its type."""

import numpy as np

from moe_core.dialects.base import Dialect, Settings, Tensors, get_setting, pop_tensor
from moe_core.gguf.blocks import BLOCK_TYPES
from moe_core.reference import Projection


class Gguf(Dialect):
    name = "gguf"
    quantized_suffixes = tuple(BLOCK_TYPES)
    suffixes = (*quantized_suffixes, "weight", "bias")

    def _convert_quantized(
        self, tensors: Tensors, input_dims: int | None, layer: str
    ) -> Projection:
        type_name = min(tensors.keys() & BLOCK_TYPES.keys())
        arguments = BLOCK_TYPES[type_name].repack(pop_tensor(tensors, type_name, ("uint8",)))
        # Unlike rows, columns can be reordered only after repacking, in whole groups.
        for name, array in arguments.items() if layer.endswith(".linear_attn.out_proj") else ():
            if isinstance(array, np.ndarray):
                order = get_value_head_order(self.settings, array.shape[-1])
                arguments[name] = array if order is None else array.take(order, -1)
        return Projection(**arguments, bias=tensors.pop("bias", None))


def get_value_head_order(settings: Settings, length: int) -> np.ndarray | None:
    """Returns the indices that regroup an axis of value heads by key head, if it is not so already.

    llama.cpp stores Qwen3.5's first value head of every key head first, then the second of each.
    """
    key_heads = get_setting(settings, "tiled_key_heads", 1)
    value_heads = get_setting(settings, "tiled_value_heads", 1)
    if key_heads == value_heads:
        return None
    if length % value_heads:
        raise ValueError(f"{length} rows or groups do not divide into {value_heads} value heads.")
    return np.arange(length).reshape(-1, key_heads, length // value_heads).swapaxes(0, 1).ravel()
