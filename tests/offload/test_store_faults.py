"""Invalid checkpoints and I/O failures raise clear errors, and leave the store usable."""

import errno
import inspect
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from support.backends import METAL, MLX_KERNELS, TORCH_CPU, on_backends
from support.cases import assert_bitwise_equal, make_inputs
from support.expert_files import (
    build_tensors,
    get_expert_bytes,
    make_layers,
    write_checkpoint,
    write_raw,
    write_safetensors,
)
from support.optional_mlx import mlx_moe, mx, native
from support.stores import DISK_STORES, get_device_option, open_store

from cuda_moe.interop import from_numpy
from moe_core import Activation
from moe_core.byte_sizes import parse_bytes
from moe_core.checkpoint.index import index_safetensors

SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"
on_mlx_cpu = on_backends(MLX_KERNELS[:1])


@pytest.fixture
def layers(rng):
    return make_layers(rng, 2)


@pytest.fixture
def directory(tmp_path, layers):
    return write_checkpoint(tmp_path / "model", layers)


def replace_header(text):
    return lambda data: len(text).to_bytes(8, "little") + text


def make_entry(**changes):
    fields = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} | changes
    return replace_header(json.dumps({"t": fields}).encode())


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda data: data[:-1], "is truncated: it has"),
        (lambda data: data[:100], "is truncated within its header"),
        (lambda data: b"", "is truncated within its header"),
        (lambda data: b"\xff" * 8 + data[8:], "over the limit"),
        (lambda data: data[:20] + b"\xff" + data[21:], "has a corrupt header"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (replace_header(b"[]"), "not a JSON object"),
        (replace_header(b"[" * 100_000), "has a corrupt header"),
        (make_entry(shape=[2**62, 4]), "corrupt header entry for t"),
        (make_entry(shape=[-1, -1], data_offsets=[0, 1]), "corrupt header entry for t"),
        (make_entry(shape=[8], data_offsets=[-8, 0]), "corrupt header entry for t"),
        (make_entry(shape=[10**11] * 60_000), "entry for t: its shape exceeds"),
        (make_entry(shape=[0, 2**62, 4]), "entry for t: its shape exceeds"),
        (make_entry(shape=[10**4000]), "entry for t: its shape exceeds"),
        (replace_header(b'{"__metadata__": 1}'), "__metadata__ is not a JSON object"),
        (make_entry(dtype="Q9"), "unknown type Q9"),
    ],
)
def test_corrupt_shard_is_named(directory, corrupt, cause):
    (directory / SHARD).write_bytes(corrupt((directory / SHARD).read_bytes()))
    with pytest.raises(OSError, match=f"{SHARD} .*{cause}"):
        mlx_moe.ExpertStore(directory, "1MB")


@pytest.mark.parametrize("offsets", [[0, 8], [4, 12], [2, 6]])
def test_overlapping_tensors_are_rejected(tmp_path, offsets):
    def write_header(**extents):
        entries = {
            name: {"dtype": "U8", "shape": [end - begin], "data_offsets": [begin, end]}
            for name, (begin, end) in extents.items()
        }
        content = replace_header(json.dumps(entries).encode())(b"") + bytes(16)
        (tmp_path / "model.safetensors").write_bytes(content)

    write_header(b=[8, 16], empty=[4, 4], a=[0, 8])
    assert index_safetensors(tmp_path).keys() == {"a", "b", "empty"}
    write_header(b=offsets, empty=[4, 4], a=[0, 8])
    with pytest.raises(OSError, match=r"model\.safetensors .* a and b overlap"):
        index_safetensors(tmp_path)


@on_mlx_cpu
def test_random_header_corruption_is_rejected_or_harmless(backend, rng, directory, layers):
    data, inputs = (directory / SHARD).read_bytes(), make_covering_inputs(rng, layers, 8)
    header_end = 8 + int.from_bytes(data[:8], "little")
    rejected_count = accepted_count = 0
    for _ in range(300):
        corrupted = bytearray(data)
        corrupted[rng.integers(header_end)] = rng.choice(list(b'019-."[e \t'))
        (directory / SHARD).write_bytes(corrupted)
        try:
            store = mlx_moe.ExpertStore(directory, "1MB")
        except (OSError, ValueError):
            rejected_count += 1
        else:
            assert_recovered(backend, store, layers, inputs)
            accepted_count += corrupted != data
    assert rejected_count > 200
    assert accepted_count > 0


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard_is_named(directory, has_index):
    (directory / SHARD).unlink()
    if not has_index:
        (directory / INDEX).unlink()
    with pytest.raises(OSError, match=f"{SHARD} is missing"):
        mlx_moe.ExpertStore(directory, "1MB")


@pytest.mark.parametrize(
    "name", ["../outside", "a/../../outside", "..\\outside", "{parent}/outside"]
)
def test_index_cannot_reference_files_outside_its_directory(directory, name):
    (directory / SHARD).rename(directory.parent / "outside")
    (directory / INDEX).write_text(
        json.dumps({"weight_map": {"t": name.format(parent=directory.parent)}})
    )
    with pytest.raises(OSError, match=f"{INDEX} names .* outside its directory"):
        mlx_moe.ExpertStore(directory, "1MB")


def test_symlinks_and_stale_indexes_are_accepted(directory):
    for path in list(directory.iterdir()):  # As in the hub's cache.
        path.rename(blob := directory.parent / f"blob-{path.name}")
        path.symlink_to(f"../{blob.name}")
        blob.chmod(0o444)
    assert mlx_moe.ExpertStore(directory, "1MB").layers == [0, 1]
    index = json.loads((directory / INDEX).read_text())
    index["weight_map"]["mtp.weight"] = "mtp.safetensors"
    (directory / INDEX).unlink()
    (directory / INDEX).write_text(json.dumps(index))
    assert mlx_moe.ExpertStore(directory, "1MB").layers == [0, 1]
    stale = {"weight_map": {"t": "model-00001-of-00009.safetensors"}}
    (directory / INDEX).write_text(json.dumps(stale, indent=1), "utf-8-sig", newline="\r\n")
    assert mlx_moe.ExpertStore(directory, "1MB").layers == [0, 1]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda name: None if ".experts.3." in name else name, "lacks expert 3 of"),
        (lambda name: None if ".3.up_proj.biases" in name else name, "0 and 3 of .* differently"),
        (
            lambda name: None if "down_proj" in name else name,
            "exactly one set of experts in layer 0",
        ),
        (lambda name: name.replace("biases", "scale_inv"), "has a tensor scale_inv"),
        (lambda name: name.replace("experts", "others"), "holds no routed experts"),
    ],
)
def test_incomplete_experts_are_rejected(directory, layers, edit, cause):
    for path in directory.glob("model*"):
        path.unlink()
    tensors = {
        edit(name): a for name, a in build_tensors(layers, per_expert=True).items() if edit(name)
    }
    write_safetensors(directory / "model.safetensors", tensors)
    with pytest.raises((OSError, ValueError), match=cause):
        mlx_moe.ExpertStore(directory, "1MB")


def test_a_path_may_begin_with_a_tilde(directory, layers, monkeypatch):
    monkeypatch.setenv("HOME", str(directory.parent))
    assert mlx_moe.ExpertStore("~/model", "1MB").layers == [0, 1]
    write_raw(directory, {3: layers[0]})
    sizes = {"hidden": 64, "intermediate": 64, "num_experts": 16, "group_size": 32}
    assert mlx_moe.ExpertStore.from_raw("~/model", **sizes, memory="1MB").layers == [3]


def test_raw_files_must_match_the_arguments(tmp_path, layers):
    sizes = {"hidden": 64, "intermediate": 64, "num_experts": 16, "group_size": 32, "memory": "1MB"}
    with pytest.raises(OSError, match="holds no files such as"):
        mlx_moe.ExpertStore.from_raw(tmp_path, **sizes)
    write_raw(tmp_path, dict(enumerate(layers)))
    with pytest.raises(OSError, match=r"weight\.bin has 32768 bytes, but 16 experts .* take 65536"):
        mlx_moe.ExpertStore.from_raw(tmp_path, **sizes, bits=8)
    (tmp_path / "layer01.up_proj.biases.bin").unlink()
    with pytest.raises(OSError, match=r"layer01\.up_proj\.biases\.bin is missing"):
        mlx_moe.ExpertStore.from_raw(tmp_path, **sizes)


@on_mlx_cpu
def test_invalid_arguments_are_rejected(backend, rng, directory, layers):
    minimum = 2 * get_expert_bytes(layers[0])
    with pytest.raises(ValueError, match=rf"the minimum, .* \({minimum} bytes\)"):
        mlx_moe.ExpertStore(directory, minimum - 1)
    store = mlx_moe.ExpertStore(directory, minimum)
    with pytest.raises(ValueError, match="A token needs 3 experts, but the store has 2 slots"):
        backend.fused_moe(*make_inputs(rng, layers[0], k=3), store.layer(0))
    with pytest.raises(ValueError, match="takes rows of 64"):
        backend.expert_outputs(np.ones((1, 8), "f"), np.ones((1, 2), "i"), store.layer(0))
    with pytest.raises(ValueError, match=r"Layer 2 has no experts; \[0, 1\] do"):
        store.layer(2)
    for option in ({"top_k": 0}, {"timeout": 0}, {"bits": 8}):
        with pytest.raises(ValueError, match=next(iter(option))):
            mlx_moe.ExpertStore(directory, "1MB", **option)


@on_backends([*MLX_KERNELS[:1], *TORCH_CPU])
def test_budget_is_checked_against_system_memory(backend, directory, layers, monkeypatch):
    name = "host_memory" if get_device_option(backend) else "memory"
    size = 2 * 16 * get_expert_bytes(layers[0])

    def open_with_budget(budget):
        return open_store(backend, directory, **{"memory": "1MB", name: budget})

    monkeypatch.setattr("moe_core.offload.store.get_free_memory", lambda: size // 2)
    monkeypatch.setattr("moe_core.offload.store.get_total_memory", lambda: size - 1)
    with pytest.raises(ValueError, match=rf"\] {name} lets the experts take .* this machine has"):
        open_with_budget("1TB")
    with pytest.warns(UserWarning, match=rf"\] {name} lets the experts take .* are free"):
        open_with_budget(size - 1)
    with warnings.catch_warnings(action="error"):
        open_with_budget(size // 2)
        monkeypatch.undo()
        assert open_with_budget("1000TB").nbytes == size


def test_failed_allocation_reports_its_size_and_is_not_counted():
    x = mx.broadcast_to(mx.ones(1), (1 << 18, 1 << 20, 1 << 20))
    slots, result = (
        partial(native.allocate_slots, 1 << 30, 1 << 30, 1),
        partial(mlx_moe.add_shared, x, x),
    )
    for make in slots, result:
        with pytest.raises(ValueError, match=f"Cannot allocate {1 << 60} bytes of memory"):
            mx.eval(make())
        assert mx.get_active_memory() < 1 << 59


def test_unknown_activation_is_rejected(tmp_path, layers):
    write_checkpoint(tmp_path, layers, config={"model_type": "novel", "hidden_act": "silu"})
    with pytest.raises(ValueError, match=r"model type 'novel' .* Pass activation="):
        mlx_moe.ExpertStore(tmp_path, "1MB")
    relu = Activation("relu")
    assert mlx_moe.ExpertStore(tmp_path, "1MB", activation=relu).layer(0).slots.activation == relu


def test_unknown_activation_clamp_is_rejected(tmp_path, layers):
    config = {"model_type": "bailing_hybrid", "expert_swiglu_limit_list": [0, 0]}
    write_checkpoint(tmp_path, layers, config=config)
    assert mlx_moe.ExpertStore(tmp_path, "1MB").layer(1).slots.activation == Activation()
    write_checkpoint(tmp_path, layers, config=config | {"expert_swiglu_limit_list": [0, 4]})
    with pytest.raises(ValueError, match="with expert_swiglu_limit_list is not known"):
        mlx_moe.ExpertStore(tmp_path, "1MB")


def test_parse_bytes():
    sizes = {"8GB": 8e9, "8 gib": 8 << 30, "8G": 8e9, "0.5GB": 5e8, " .5\xa0Mi ": 1 << 19, 12: 12}
    assert {text: parse_bytes("op", text) for text in sizes} == sizes
    for text in ("8", "", "GB", "-1GB", "1,5GB", "8 bits", "1e9", "nanGB"):
        with pytest.raises(ValueError, match="must be a number and a unit"):
            parse_bytes("op", text)
    with pytest.raises(TypeError, match="must be text"):
        parse_bytes("op", 8.0)


def make_covering_inputs(rng, layers, tokens):
    x, _, scores = make_inputs(rng, layers[0], tokens)
    return x, np.arange(2 * tokens).reshape(tokens, 2) % 16, scores


def assert_recovered(backend, store, layers, inputs):
    for index, experts in enumerate(layers):
        results = (backend.fused_moe(*inputs, e) for e in (store.layer(index), experts))
        assert_bitwise_equal(*results)


@on_backends(DISK_STORES)
@pytest.mark.parametrize("page_cache", [True, False], ids=["cached", "direct"])
@pytest.mark.parametrize("change", ["rewrite", "truncate", "replace", "delete"])
def test_modified_file_is_detected(backend, rng, directory, layers, change, page_cache):
    path = directory / SHARD
    os.utime(path, (0, 0))
    store, data = open_store(backend, directory, "1MB", page_cache=page_cache), path.read_bytes()
    if change in ("replace", "delete"):
        path.rename(directory / "old")
    if change != "delete":
        path.write_bytes(data[:4000] if change == "truncate" else data[::-1])
    with pytest.raises(OSError, match=f"{SHARD} (has changed|could not be read: No such file)"):
        backend.fused_moe(*make_inputs(rng, layers[0], 1), store.layer(0))
    assert store.stats.resident_bytes == 0


@on_mlx_cpu
def test_replacement_with_the_same_size_and_mtime_is_detected(backend, rng, directory, layers):
    os.utime(path := directory / SHARD, (0, 0))
    store = open_store(backend, directory, "1MB")
    time.sleep(0.02)  # File times may advance only with the kernel's timer tick.
    path.write_bytes(path.rename(directory / "old").read_bytes()[::-1])
    os.utime(path, (0, 0))
    with pytest.raises(OSError, match=f"{SHARD} has changed"):
        backend.fused_moe(*make_inputs(rng, layers[0], 1), store.layer(0))


@on_mlx_cpu
@pytest.mark.parametrize("field", ["st_ino", "st_ctime_ns"])
def test_change_of_only_inode_or_ctime_is_accepted(
    backend, rng, directory, layers, monkeypatch, field
):
    store, fstat = open_store(backend, directory, "1MB"), os.fstat

    def fstat_with_changed_field(descriptor):
        status = fstat(descriptor)
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return SimpleNamespace(**fields | {field: fields[field] + 1})

    monkeypatch.setattr(os, "fstat", fstat_with_changed_field)
    assert_recovered(backend, store, layers, make_covering_inputs(rng, layers, 8))


@on_backends(DISK_STORES)
@pytest.mark.parametrize("tokens", [2, 24])
def test_failed_read_leaves_no_corrupt_slot(backend, rng, directory, layers, monkeypatch, tokens):
    store = open_store(backend, directory, 4 * get_expert_bytes(layers[0]))
    inputs, read, calls = make_covering_inputs(rng, layers, tokens), os.preadv, iter(range(10**6))
    backend.fused_moe(*inputs, store.layer(1))

    def fail_once(descriptor, buffers, offset):
        if next(calls) == 20:
            buffers[0][:] = bytes(len(buffers[0]))
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(descriptor, [buffers[0][:1000]], offset)  # Short reads are allowed too.

    monkeypatch.setattr(os, "preadv", fail_once)
    with pytest.raises(OSError, match=r"safetensors could not be read: Input/output error"):
        backend.fused_moe(*inputs, store.layer(0))
    assert_recovered(backend, store, layers, inputs)


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@on_backends(DISK_STORES, METAL)
@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("error_type", [TimeoutError, KeyboardInterrupt])
def test_abandoned_read_cannot_corrupt_a_slot(
    backend, rng, directory, layers, monkeypatch, error_type
):
    timeout = 0.2 if error_type is TimeoutError else 60
    store = open_store(backend, directory, 2 * get_expert_bytes(layers[0]), timeout=timeout)
    inputs, read, calls = make_covering_inputs(rng, layers, 1), os.preadv, iter(range(10**6))
    resume = threading.Event()

    def stall_once(*arguments):
        if next(calls) == 0:
            if error_type is KeyboardInterrupt:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            resume.wait()
        return read(*arguments)

    monkeypatch.setattr(os, "preadv", stall_once)
    with pytest.raises(
        error_type, match="safetensors stalled" if error_type is TimeoutError else None
    ):
        backend.fused_moe(*inputs, store.layer(1))
    assert store.stats.resident_bytes == 0
    store.layer(0).loader._timeout = 60
    # Unless this call waited for that read, it would overwrite a slot of layer 0.
    (timer := threading.Timer(0.2, resume.set)).start()
    backend.fused_moe(*inputs, store.layer(0))
    assert resume.is_set()
    timer.join()
    assert_recovered(backend, store, layers, inputs)


def is_interrupted(call, event_index):
    """Python handles a signal as a function begins or a built-in returns, except inside `with`."""
    event_indices = itertools.count()

    def raise_interrupt(frame, event, function):
        is_interruptible = event == "call" or (
            event == "c_return" and function.__name__ != "__enter__"
        )
        if (
            is_interruptible
            and not frame.f_code.co_flags & inspect.CO_GENERATOR
            and next(event_indices) == event_index
        ):
            raise KeyboardInterrupt

    try:
        sys.setprofile(raise_interrupt)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.parametrize("tokens", [1, 9])
def test_store_survives_an_interrupt_at_any_point(rng, directory, layers, tokens):
    store = mlx_moe.ExpertStore(directory, 3 * get_expert_bytes(layers[0]))
    x, ids, _ = make_inputs(rng, layers[0], tokens)
    x, ids = mx.array(x), mx.array(np.arange(ids.size).reshape(ids.shape) % 4)
    calls = [partial(mlx_moe.expert_outputs, x, ids, store.layer(n)) for n in store.layers]
    expected = [call() for call in calls]
    for event_index in itertools.count():
        store.layer(0).pool.cache.claim_slots(0, 3, [])  # So that every call misses.
        if not is_interrupted(calls[0], event_index):
            break
        assert all(mx.array_equal(call(), y) for call, y in zip(calls, expected, strict=True))
    assert event_index > 100


@on_backends([*MLX_KERNELS[:1], *TORCH_CPU])
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_store_raises_in_a_forked_child(backend, rng, directory, layers):
    store, inputs = open_store(backend, directory, "1MB"), make_covering_inputs(rng, layers, 1)
    arrays = [(from_numpy if get_device_option(backend) else mx.array)(array) for array in inputs]

    def call_in_child():
        with pytest.raises(RuntimeError, match=r"cannot be used after fork\(\)"):
            backend.package.fused_moe(*arrays, store.layer(0))

    child = multiprocessing.get_context("fork").Process(target=call_in_child)
    store.layer(0).run_locked(lambda _: child.start())  # As if another thread were in a call.
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert_recovered(backend, store, layers, inputs)


def test_python_exits_during_a_stalled_read(directory):
    code = f"""
import os, threading, mlx.core as mx, mlx_moe.offload.store
store = mlx_moe.offload.store.ExpertStore({str(directory)!r}, "1MB", timeout=0.1)
os.preadv = lambda *_: threading.Event().wait()
mlx_moe.expert_outputs(mx.ones((1, 64)), mx.array([[0]]), store.layer(0))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120)
    assert result.returncode == 1
    assert b"stalled" in result.stderr


def test_suspension_does_not_count_towards_the_timeout(directory):
    code = f"""
import os, signal, time, mlx.core as mx, mlx_moe.offload.store
store = mlx_moe.offload.store.ExpertStore({str(directory)!r}, "1MB", timeout=2)
read = os.preadv
def suspend_once(*arguments):
    os.preadv = read
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGSTOP)
    for _ in range(3):  # The first may pass while the process is stopped.
        time.sleep(0.1)
    return read(*arguments)
os.preadv = suspend_once
mlx_moe.expert_outputs(mx.ones((1, 64)), mx.array([[0]]), store.layer(0))
"""
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        time.sleep(2)
        while process.poll() is None:  # Two threads may each have stopped it.
            process.send_signal(signal.SIGCONT)
            time.sleep(0.1)
    assert process.returncode == 0


@pytest.mark.parametrize("text", ["", "[]", '{"model_type": "qwen3_moe",}'])
def test_invalid_config_is_named(directory, text):
    (directory / "config.json").write_text(text)
    with pytest.raises(OSError, match=r"config\.json is not valid JSON"):
        mlx_moe.ExpertStore(directory, "1MB")
