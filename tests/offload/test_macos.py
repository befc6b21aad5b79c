"""Offloading under a Mac's rules, simulated: Metal's memory limits and `F_NOCACHE` reads."""

import fcntl
import os
import threading
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support.backends import METAL_EMULATED, on_backends
from support.cases import assert_bitwise_equal, make_inputs
from support.expert_files import (
    build_tensors,
    get_expert_bytes,
    make_layers,
    write_checkpoint,
    write_safetensors,
)
from support.tiny_mlx_models import save_tiny_model

import mlx_moe
from mlx_moe.extension import native
from moe_core.checkpoint.expert_tensors import find_layers
from moe_core.checkpoint.index import index_safetensors
from moe_core.dialects import dialect_of, read_config
from moe_core.io import aio, reader
from moe_core.io.alignment import BLOCK_BYTES
from moe_core.offload.load_plan import LayerSource

pytestmark = on_backends(METAL_EMULATED)


@pytest.fixture
def limits(backend, monkeypatch):
    """A busy Mac, with almost no free pages, whose allocator enforces the buffer limit."""
    info = {"max_recommended_working_set_size": 1 << 40, "max_buffer_length": 1 << 40}
    allocate = native.allocate_slots

    def allocate_within_limit(count, size, alignment):
        assert count * size + alignment - 1 <= info["max_buffer_length"]
        return allocate(count, size, alignment)

    monkeypatch.setattr(native, "allocate_slots", allocate_within_limit)
    monkeypatch.setattr(mx, "metal", SimpleNamespace(is_available=lambda: True))
    monkeypatch.setattr(mx, "device_info", lambda _: info)
    monkeypatch.setattr(mx, "get_active_memory", lambda: 1000)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1, total=1e12))
    return info


@pytest.mark.filterwarnings("error:.*are free")
def test_a_model_is_resident_if_it_fits_the_working_set(limits, tmp_path, monkeypatch):
    monkeypatch.setattr("moe_core.offload.footprint._MIN_SPARE_BYTES", 0)
    model, _ = mlx_moe.load(save_tiny_model(tmp_path))
    size = 1000 + sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    for missing_bytes in (0, 1):
        limits["max_recommended_working_set_size"] = size - missing_bytes
        store = mlx_moe.load(tmp_path)[0].expert_store
        assert (store is not None) == missing_bytes
    assert 0.5 * store.nbytes < store.memory < store.nbytes


def test_a_pool_stays_within_the_buffer_limit(backend, limits, rng, tmp_path):
    layers = make_layers(rng, 2)
    directory, array_bytes = write_checkpoint(tmp_path, layers), layers[0].up.weight[0].nbytes
    limits["max_buffer_length"] = 5 * array_bytes + BLOCK_BYTES
    with pytest.warns(UserWarning, match="largest buffer holds 5 experts.* slots, not 32"):
        store = mlx_moe.ExpertStore(directory, "1MB")
    for tokens in (1, 7, 70):
        inputs = make_inputs(rng, layers[1], tokens)
        assert_bitwise_equal(*(backend.fused_moe(*inputs, e) for e in (store.layer(1), layers[1])))
    assert store.stats.resident_bytes == 5 * get_expert_bytes(layers[0])

    with pytest.raises(ValueError, match=r"holds 5 experts.* needs 6"):
        mlx_moe.ExpertStore(directory, "1MB", top_k=6)
    matrices = find_layers(directory, index_safetensors(directory), "")[0]
    source = LayerSource(matrices, layers[0].activation, {})
    with pytest.raises(ValueError, match=r"holds 5 experts.* needs 16"):
        mlx_moe.ExpertStore.load_resident(source, dialect_of(read_config(directory)))


@pytest.mark.parametrize("is_file_aligned", [False, True])
def test_uncached_reads_are_aligned(backend, rng, tmp_path, monkeypatch, is_file_aligned):
    [experts] = make_layers(rng, 1, 8, 256, 256)
    write_checkpoint(tmp_path, [experts], shards=1)
    [path] = tmp_path.glob("*.safetensors")
    write_safetensors(path, build_tensors([experts]), 3 * (not is_file_aligned), BLOCK_BYTES)
    commands, reads, copies, preadv, copy = [], [], [], os.preadv, reader._copy_bytes

    def record_read(descriptor, buffers, offset):
        [buffer] = buffers
        reads.append((offset, len(buffer), np.asarray(buffer).ctypes.data))
        assert threading.current_thread() is not threading.main_thread()
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(aio, "IS_SUPPORTED", False)
    monkeypatch.setattr(reader, "_O_DIRECT", 0)
    monkeypatch.setattr(reader, "_F_NOCACHE", 48)
    store = mlx_moe.ExpertStore(tmp_path, 5 * get_expert_bytes(experts), page_cache=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, *arguments: commands.append(arguments))
    monkeypatch.setattr(os, "preadv", record_read)
    monkeypatch.setattr(reader, "_copy_bytes", lambda a, b: (copies.append(len(a)), copy(a, b)))
    x, _, scores = make_inputs(rng, experts, 1)
    results = [
        backend.fused_moe(x, np.array([[2, 3]]), scores, e) for e in (store.layer(0), experts)
    ]
    assert_bitwise_equal(*results)
    assert set(commands) == {(48, 1)}
    assert reads and not (np.array(reads) % BLOCK_BYTES).any()
    assert store.stats.bytes_read == 2 * get_expert_bytes(experts)
    assert sum(copies) == (0 if is_file_aligned else store.stats.bytes_read)
