"""Reads that bypass the page cache, which Linux requires to be block-aligned."""

import errno
import fcntl
import itertools
import os
import sys

import numpy as np
import pytest
from support.backends import CUDA, MLX_KERNELS, TORCH_CPU, on_backends
from support.cases import assert_bitwise_equal, make_inputs
from support.expert_files import (
    build_tensors,
    get_expert_bytes,
    make_layers,
    write_checkpoint,
    write_raw,
    write_safetensors,
)
from support.optional_mlx import mlx_moe
from support.stores import open_store

from moe_core.checkpoint.index import File
from moe_core.io import aio, reader
from moe_core.io.alignment import BLOCK_BYTES, allocate_bounce_buffers, create_padded_request
from moe_core.io.reader import Reader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs O_DIRECT")

SIZES = {"hidden": 512, "intermediate": 512}


@pytest.fixture
def copy_sizes(monkeypatch):
    """The size of each copy out of a bounce buffer."""
    sizes, copy = [], reader._copy_bytes
    monkeypatch.setattr(reader, "_copy_bytes", lambda a, b: (sizes.append(len(a)), copy(a, b)))
    return sizes


def create_padded_requests(reads):
    return np.array([create_padded_request(*read) for read in reads], np.int64).reshape(-1, 4)


@pytest.mark.parametrize("fault", ["none", "short-reads", "no-aio", "queue-is-full"])
@pytest.mark.parametrize("bounce_blocks", [0, 2, 3, 64])
def test_reads_write_only_their_targets(rng, tmp_path, monkeypatch, bounce_blocks, fault):
    data = rng.integers(1, 256, 90 * BLOCK_BYTES + 17, np.uint8)
    (path := tmp_path / "data").write_bytes(data.tobytes())
    [bounce] = allocate_bounce_buffers(1, bounce_blocks * BLOCK_BYTES)
    file, read, syscall = File.from_path(path), os.preadv, aio._syscall
    if fault == "queue-is-full":  # io_submit accepts only half of the requests.
        submit = aio.AioQueue()._io_submit
        monkeypatch.setattr(
            aio,
            "_syscall",
            lambda *a: syscall(*a[:2], a[2] // 2, a[3]) if a[0] == submit else syscall(*a),
        )
    elif fault != "none":
        monkeypatch.setattr(aio, "_syscall", lambda *_: -1)
    monkeypatch.setattr(aio, "QUEUE_DEPTH", 4)
    if fault == "short-reads":
        monkeypatch.setattr(
            os, "preadv", lambda *a: min(read(*a), BLOCK_BYTES * int(rng.integers(1, 9)))
        )
    monkeypatch.setattr(reader, "_MAX_BUFFERS", 6)
    monkeypatch.setattr(reader, "_MAX_READ_BYTES", 20 * BLOCK_BYTES)
    memory, expected = allocate_bounce_buffers(26, 92 * BLOCK_BYTES).reshape(2, 13, -1)
    for _ in range(40):
        alignment, shift = rng.choice([1, BLOCK_BYTES]), data.size % BLOCK_BYTES * rng.integers(2)
        cuts = rng.integers(data.size - shift, size=12) // alignment * alignment + shift
        edges = [*sorted(cuts.tolist()), data.size]
        memory[:] = expected[:] = 0
        reads, margins = {False: [], True: []}, []
        for row, (begin, end) in enumerate(itertools.pairwise(edges)):
            if rng.random() < 0.8:
                size = end - begin
                is_padded = size > 0 and size % BLOCK_BYTES == 0 and rng.random() < 0.7
                start = begin % BLOCK_BYTES if is_padded else rng.integers(BLOCK_BYTES)
                expected[row, start : start + size] = data[begin:end]
                reads[is_padded].append((begin, size, memory[row, start:].ctypes.data))
                if is_padded:  # The contents of the padding are unspecified.
                    margins += np.s_[row, :start], np.s_[row, start + size : size + BLOCK_BYTES]
        file_reader = Reader(bounce if bounce_blocks else None)
        file_reader.read(file, reads[False])
        file_reader.read_padded(file, create_padded_requests(reads[True]))
        for margin in margins:
            expected[margin] = memory[margin]
        assert np.array_equal(memory.view(np.uint64), expected.view(np.uint64))


def read_scattered(path):
    memory = allocate_bounce_buffers(5, 3 * BLOCK_BYTES)
    reads = [
        (4 * n * BLOCK_BYTES + 3, 2 * BLOCK_BYTES, memory[n, 3:].ctypes.data) for n in range(5)
    ]
    Reader(*allocate_bounce_buffers(1, 2 * BLOCK_BYTES)).read_padded(
        File.from_path(path), create_padded_requests(reads)
    )
    return memory


def test_scattered_reads_use_aio(rng, tmp_path, monkeypatch):
    if not aio.AioQueue()._context:
        pytest.skip("needs asynchronous reads")
    data = rng.integers(256, size=(5, 4 * BLOCK_BYTES), dtype=np.uint8)
    data.tofile(path := tmp_path / "data")
    monkeypatch.delattr(os, "preadv")
    np.testing.assert_array_equal(read_scattered(path), data[:, : 3 * BLOCK_BYTES])


def reject_direct_reads(monkeypatch, function):
    """Simulates a file system that lacks O_DIRECT, or requires a larger alignment."""
    original = getattr(os, function)

    def reject_direct(target, *arguments):
        flags = arguments[0] if function == "open" else fcntl.fcntl(target, fcntl.F_GETFL)
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return original(target, *arguments)

    monkeypatch.setattr(os, function, reject_direct)
    monkeypatch.setattr(aio, "_syscall", lambda *_: -1)


@pytest.mark.parametrize("function", ["open", "preadv"])
def test_rejected_direct_reads_fall_back_to_the_page_cache(rng, tmp_path, monkeypatch, function):
    data, memory = (
        rng.integers(256, size=(5, 4 * BLOCK_BYTES), dtype=np.uint8),
        np.zeros(9, np.uint8),
    )
    data.tofile(path := tmp_path / "data")
    reject_direct_reads(monkeypatch, function)
    np.testing.assert_array_equal(read_scattered(path), data[:, : 3 * BLOCK_BYTES])
    Reader(*allocate_bounce_buffers(1, 2 * BLOCK_BYTES)).read(
        File.from_path(path), [(3, 9, memory.ctypes.data)]
    )
    np.testing.assert_array_equal(memory, data[0, 3:12])


def test_unaligned_short_reads_into_padded_buffers_resume(rng, tmp_path, monkeypatch):
    data, read = rng.integers(256, size=(5, 4 * BLOCK_BYTES), dtype=np.uint8), os.preadv
    data.tofile(path := tmp_path / "data")
    reject_direct_reads(monkeypatch, "open")
    monkeypatch.setattr(os, "preadv", lambda *a: min(read(*a), 1000))
    values = np.s_[:, 3 : 3 + 2 * BLOCK_BYTES]
    np.testing.assert_array_equal(read_scattered(path)[values], data[values])


@pytest.mark.parametrize("blocks", [9, 17])
def test_eof_in_scattered_reads_names_the_file(tmp_path, blocks):
    (path := tmp_path / "data").write_bytes(bytes(blocks * BLOCK_BYTES))
    with pytest.raises(
        OSError, match=r"data could not be read: unexpected EOF, expected \d+ bytes"
    ):
        read_scattered(path)


def assert_few_copies(backend, rng, store, layers, copy_sizes, max_copied_fraction):
    for tokens in (1, 40, 3):
        for index, experts in enumerate(layers):
            inputs = make_inputs(rng, experts, tokens)
            actual = backend.fused_moe(*inputs, store.layer(index))
            assert_bitwise_equal(actual, backend.fused_moe(*inputs, experts))
    assert sum(copy_sizes) <= max_copied_fraction * store.stats.bytes_read
    buffers = [array.memory for array in store.layer(0).memory.values()]
    allocations = {np.asarray(buffer).ctypes.data: len(buffer) for buffer in buffers}
    assert sum(allocations.values()) < getattr(store, "host_memory", store.memory)


@on_backends(MLX_KERNELS, TORCH_CPU, CUDA)
@pytest.mark.parametrize(
    ("layout", "max_copied_fraction"),
    [
        ({}, 0.25),
        ({"fused": "halves", "shards": 3}, 0.25),
        ({"per_expert": True, "shards": 1}, 0.25),
        ({"per_expert": True, "shards": 4}, 1),
    ],
    ids=str,
)
def test_weights_are_read_directly_into_slots(
    backend, rng, tmp_path, copy_sizes, layout, max_copied_fraction
):
    layers = make_layers(rng, 3, 8, **SIZES)
    write_checkpoint(tmp_path, layers, **layout)
    size = get_expert_bytes(layers[0])
    budgets = {"memory": 5 * size}
    if backend.package is not mlx_moe:
        budgets = {"memory": 8 * size, "host_memory": 5 * size}
    store = open_store(backend, tmp_path, **budgets, page_cache=False)
    assert_few_copies(backend, rng, store, layers, copy_sizes, max_copied_fraction)


@on_backends(TORCH_CPU, CUDA)
@pytest.mark.parametrize("slots", [2, 3], ids=["multipass", "one-pass"])
def test_layers_may_have_different_alignments(backend, rng, tmp_path, slots):
    layers = make_layers(rng, 16, 3, 256, 256)
    write_checkpoint(tmp_path, layers, shards=1)
    for path in tmp_path.glob("model*"):
        path.unlink()
    for n in range(16):
        tensors = {name: a for name, a in build_tensors(layers).items() if f".{n}." in name}
        write_safetensors(tmp_path / f"model-{n + 1:05}-of-00016.safetensors", tensors, n)
    size = get_expert_bytes(layers[0])
    store = open_store(backend, tmp_path, slots * size, host_memory=5 * size, page_cache=False)
    for index, experts in enumerate(layers):
        inputs = make_inputs(rng, experts, 12)
        assert_bitwise_equal(
            *(backend.fused_moe(*inputs, e) for e in (store.layer(index), experts))
        )


@on_backends(MLX_KERNELS[:1])
def test_raw_weights_are_read_directly_into_slots(backend, rng, tmp_path, copy_sizes):
    layers = make_layers(rng, 2, 8, **SIZES)
    options = {"num_experts": 8, "group_size": 32, "top_k": 2, "page_cache": False}
    store = mlx_moe.ExpertStore.from_raw(
        write_raw(tmp_path, dict(enumerate(layers))), **SIZES, memory="3MB", **options
    )
    assert_few_copies(backend, rng, store, layers, copy_sizes, 0.21)
