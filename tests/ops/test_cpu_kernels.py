"""What is specific to the CPU kernels: input packing, the thread pool and the C interface."""

import argparse
import multiprocessing

import numpy as np
import pytest
import torch
from support.backends import MLX_KERNELS, TORCH_CPU, Torch, on_backends
from support.cases import (
    F32,
    assert_bitwise_equal,
    assert_close,
    make_experts,
    make_inputs,
    make_normal,
    make_projection,
)

import cuda_moe
from cuda_moe.backends import cpu as cpu_backend
from cuda_moe.ops import dispatch
from moe_core import cpu, reference
from moe_core.commands import add_threads_flag

CPU = Torch("cpu")
needs_kernels = pytest.mark.skipif(not cpu.load_library(), reason="needs the CPU kernels")


@pytest.fixture
def restore_thread_count():
    count = cpu.get_thread_count()
    yield
    cpu.set_thread_count(count)


@on_backends(MLX_KERNELS)
@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_offsets_at_segment_boundaries(backend, rng, group_size):
    """A row's offsets are loaded by whole vectors, which reach into the next row's."""
    for width in (size + group_size for size in (0, 512 - group_size, 1024, 4096)):
        projection = make_projection(rng, (9, width), f"affine4-g{group_size}")
        x = make_normal(rng, 5, width, dtype=F32)
        expected = reference.linear(x, projection)
        projection.biases[4] = np.nan
        batched = backend.linear(x, projection)
        assert np.isnan(batched[:, 4]).all()
        assert_close(np.delete(batched, 4, 1), np.delete(expected, 4, 1), F32)
        for count in (1, 2):
            actual = backend.linear(x[:count], projection)
            assert_bitwise_equal(np.delete(actual, 4, 1), np.delete(batched[:count], 4, 1))


@on_backends(MLX_KERNELS)
def test_offsets_cancel_accurately_for_positive_inputs(backend, rng):
    projection = make_projection(rng, (16, 16384), "affine4-g64", scale_dtype=F32)
    projection.scales[:] = abs(projection.scales)
    projection.biases[:] = -7.5 * projection.scales
    x = 1 + rng.random((1, 16384), F32)
    assert_close(backend.linear(x, projection), reference.linear(x, projection), F32)


@needs_kernels
@on_backends(MLX_KERNELS[:1])
def test_both_frameworks_give_bitwise_identical_results(backend, rng):
    experts = make_experts(rng)
    inputs = make_inputs(rng, experts, 7)
    assert_bitwise_equal(CPU.fused_moe(*inputs, experts), backend.fused_moe(*inputs, experts))


@on_backends(TORCH_CPU)
def test_a_cached_call_reads_its_own_tensors(backend, rng):
    """The first call passes one tensor twice, which later calls need not do."""
    first, second = (make_projection(rng, (64, 64), "affine4-g64") for _ in range(2))
    x, residual = torch.randn(2, 3, 64)
    cuda_moe.linear(x, backend.convert(first), residual=x)
    actual = cuda_moe.linear(x, backend.convert(second), residual=residual)
    expected = reference.linear(x.numpy(), second, residual=residual.numpy())
    assert_close(actual.numpy(), expected, F32)


def test_without_the_library_the_reference_runs_and_warns_once(monkeypatch, caplog):
    monkeypatch.setattr(cpu_backend, "load_library", lambda: None)
    monkeypatch.setattr(dispatch, "launch_cache", {})
    cpu_backend._warn_of_reference.cache_clear()
    with cpu_backend.expect_reference():
        cuda_moe.route(torch.zeros(3), 2)
    assert not caplog.text
    for _ in range(2):
        assert cuda_moe.route(torch.tensor([0.0, 2.0, 1.0]), 2)[0].tolist() == [1, 2]
    assert caplog.text.count("NumPy reference") == 1


@needs_kernels
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_thread_count_may_change_and_survives_a_fork(rng, restore_thread_count):
    source = make_experts(rng, 256, 256)
    arguments = [*map(CPU.convert, (*make_inputs(rng, source, 40), source))]
    cpu.set_thread_count(1)
    expected = CPU.fused_moe(*arguments)

    def check_thread_counts():
        for count in (5, 2, 1, 7):
            cpu.set_thread_count(count)
            assert_bitwise_equal(CPU.fused_moe(*arguments), expected)

    check_thread_counts()
    child = multiprocessing.get_context("fork").Process(target=check_thread_counts, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@needs_kernels
def test_threads_flag(restore_thread_count, capsys):
    add_threads_flag(parser := argparse.ArgumentParser())
    assert parser.parse_args(["--threads", "3"]).threads == cpu.get_thread_count() == 3
    with pytest.raises(SystemExit):
        parser.parse_args(["--threads", "0"])
    assert "--threads must be from 1 to 1024 but is '0'" in capsys.readouterr().err
