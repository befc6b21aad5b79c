"""`ExpertStore` with its slots in MLX arrays, which both the CPU and an Apple GPU can access."""

import math
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_moe.extension import native
from mlx_moe.weights import Experts, from_numpy, quantize_arrays, to_numpy
from moe_core import Format, reference
from moe_core.io.alignment import BLOCK_BYTES
from moe_core.offload import store
from moe_core.offload.load_plan import Quantize
from moe_core.offload.slot_pool import PaddedAllocator

_QUANTIZE_CHUNK_COUNT = 8
"""`mx.quantize` allocates temporaries of several times its input's size."""


class ExpertStore(store.ExpertStore):
    """Offloaded experts, which are read from disk into a cache when a call routes tokens to them.

    `store.layer(i)` replaces an `Experts` in `fused_moe` and `expert_outputs`, with bitwise
    identical results. Such calls evaluate `ids`, so they cannot be compiled or differentiated.

    Args:
        path: The directory of a safetensors checkpoint.
        memory: The budget for cached experts and read buffers, in bytes or as text such as "8GB".
        activation: The default is the model's. It is required for an unknown model type.
        bits: With `group_size` and `mode`, the format to quantize unquantized experts to.
        group_size: The number of weights per scale.
        mode: The quantization mode, as for `quantize`.
        top_k: The experts per token, which sets the minimum budget. The default is the model's.
        page_cache: Whether reads use the page cache. By default they do if the experts take less
            than half of the memory that the budget leaves free.
        timeout: A call raises `TimeoutError` after this many seconds without a finished read.

    Attributes:
        memory: The budget in bytes.
        nbytes: The size of all experts in memory.
        converts: Whether each miss is converted, which is slower than a read into its slot.

    Raises:
        ValueError: `memory` is below one token's experts or above the machine's memory, an option
            is invalid, or the experts are unsupported.
        OSError: A file of the checkpoint is missing or corrupt.

    Example:
        >>> store = ExpertStore("Qwen3-30B-A3B-4bit", "8GB")
        >>> y = fused_moe(x, ids, scores, store.layer(0))
    """

    experts_type = Experts

    def _allocate_array(
        self, shape: tuple[int, ...], dtype: np.dtype
    ) -> tuple[mx.array, np.ndarray]:
        if mx.default_device() == mx.gpu and not mx.metal.is_available():
            raise ValueError("[ExpertStore] The default device must be the CPU or an Apple GPU.")
        size = math.prod(shape[1:]) * dtype.itemsize
        memory, rows = _allocate_rows(shape[0], size, BLOCK_BYTES if self._is_direct else 1)
        array = memory.view(getattr(mx, dtype.name)).reshape(shape)
        mx.eval(array)
        return array, rows

    def _get_padded_allocator(self) -> PaddedAllocator | None:
        is_cpu = native.get_backend(None) is native.Backend.cpu and not mx.is_available(mx.gpu)
        return PaddedAllocator(_allocate_rows, _view_at_offset) if is_cpu else None

    def _get_free_memory(self) -> int:
        return super()._get_free_memory() if (free := get_free_working_set()) is None else free

    def _get_max_array_bytes(self) -> int:
        if not mx.metal.is_available():  # Otherwise, even the CPU's arrays are Metal buffers.
            return super()._get_max_array_bytes()
        return int(mx.device_info(mx.gpu)["max_buffer_length"]) - BLOCK_BYTES  # For the alignment.

    def _get_quantizer(self) -> Quantize:
        # Devices round differently, so use the one that would quantize a resident model.
        return partial(quantize_on_device, mx.default_device())


def get_free_working_set() -> int | None:
    """Returns the bytes that an Apple GPU can still keep resident, or None on any other device.

    macOS reports only free and inactive pages as available, but compresses or swaps others too.
    """
    if native.get_backend(None) is not native.Backend.metal or not mx.metal.is_available():
        return None
    limit = int(mx.device_info(mx.gpu)["max_recommended_working_set_size"])
    return max(0, limit - mx.get_active_memory())


def _allocate_rows(
    count: int, size: int, alignment: int = BLOCK_BYTES
) -> tuple[mx.array, np.ndarray]:
    memory = native.allocate_slots(count, size, alignment)
    return memory, np.asarray(memory)


def _view_at_offset(
    rows: mx.array, offset: int, shape: tuple[int, ...], dtype: np.dtype
) -> mx.array:
    return native.make_slot_view(rows, offset, list(shape), getattr(mx, dtype.name))


def quantize_on_device(
    device: mx.Device, weight: np.ndarray, format: Format
) -> reference.Projection:
    chunks = [
        [to_numpy(a) for a in quantize_arrays(from_numpy(rows), format, device)]
        for rows in np.array_split(weight, min(_QUANTIZE_CHUNK_COUNT, len(weight)))
    ]
    return reference.Projection(*map(np.concatenate, zip(*chunks, strict=True)), **format.keywords)
