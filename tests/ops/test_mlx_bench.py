"""`mlx-moe bench` covers every op, and each baseline computes the same result as its op."""

import re

import mlx.core as mx
import pytest
from support import metal_emulator
from support.cases import FORMATS
from support.tiny_mlx_models import save_tiny_model

from mlx_moe import bench, cli
from mlx_moe.bench import small_ops, timing
from mlx_moe.bench.cases import OPS, ExpertCases, create_cold_batches
from mlx_moe.ops import layers as ops
from mlx_moe.ops import self_check
from mlx_moe.weights import to_numpy
from moe_core.accuracy import compute_row_error
from moe_core.shapes import SHAPES, Shape

TINY = Shape(128, 64, 8, 2)


@pytest.fixture(autouse=True)
def use_small_sizes(monkeypatch):
    monkeypatch.setitem(SHAPES, "tiny", TINY)
    monkeypatch.setattr(timing, "BANDWIDTH_BYTES", 1 << 20)
    monkeypatch.setattr(timing, "MIN_ROUND_COUNT", 1)
    monkeypatch.setattr(timing, "ROUND_SECONDS", 0.01)
    for name, size in {
        "WIDTH": 64,
        "SHARED_WIDTH": 64,
        "HEAD_SIZE": 32,
        "CACHED_TOKENS": 8,
    }.items():
        monkeypatch.setattr(small_ops, name, size)


@pytest.mark.parametrize("op", OPS)
def test_expert_op_matches_baselines(op):
    case = getattr(ExpertCases(TINY, FORMATS["affine4-g64"]), op)()
    batch = create_cold_batches(TINY, 3)[0]
    batch = {name: a if name == "ids" else a.astype(mx.float32) for name, a in batch.items()}
    for baseline in case.baselines:
        assert compute_row_error(to_numpy(baseline(batch)), to_numpy(case.function(batch))) < 2e-5


@pytest.mark.parametrize("op", small_ops.OPS)
def test_small_op_matches_baseline(op):
    x, *functions = small_ops.create_case(op, TINY, 7, mx.float32)
    for actual, expected in zip(*(timing.list_outputs(f(x)) for f in functions), strict=True):
        if op == "route":  # The baseline does not sort its top k.
            actual, expected = mx.sort(actual), mx.sort(expected)
        assert actual.shape == expected.shape
        assert compute_row_error(to_numpy(expected), to_numpy(actual)) < 2e-5


def test_the_report_has_each_op_and_the_model(capsys, tmp_path):
    save_tiny_model(tmp_path)
    options = ["--tokens", "1", "--formats", "nvfp4", "fp8-g64", "--model", str(tmp_path)]
    cli.main(["bench", "--shape", "tiny", *options])
    lines = capsys.readouterr().out.splitlines()
    names = [line.split(" | ")[0][2:] for line in lines if re.search(r"\dx \|", line)]
    assert names == [*OPS, *OPS, *small_ops.OPS, "Prefill of 1 tokens", "Decoding 32 more"]
    assert any("| fp8-g64 (mlx-lm: affine8-g64) |" in line for line in lines)
    assert f"{tmp_path}, nvfp4" in lines
    assert abs(float(lines[-1].rpartition(" ")[2])) < 1e-3


@pytest.mark.emulator
def test_a_kernel_that_falls_back_is_named_and_fails_the_run(monkeypatch, capsys):
    options = ["--shape", "tiny", "--tokens", "1", "--ops", "add_shared"]
    with metal_emulator.emulating(), self_check.use_result_cache({}):
        bench.main(options)
    assert re.search(r"\| add_shared \| \w+ \| [1-9] \| 0 \|", capsys.readouterr().out)
    with (
        metal_emulator.emulating(lambda source: "#error injected\n" + source),
        pytest.warns(UserWarning, match="self-check"),
        pytest.raises(ValueError, match="failed its self-check"),
    ):
        bench.main(options)
    assert re.search("(?s)FELL BACK: add_shared.*injected", capsys.readouterr().out)


def test_incorrect_result_fails_the_run(monkeypatch, capsys):
    factors = iter([2, *[1] * 1000])
    original = ops.linear
    monkeypatch.setattr(ops, "linear", lambda *args: original(*args) * next(factors))
    with pytest.raises(ValueError, match="outside the accuracy contract"):
        bench.main(["--shape", "tiny", "--tokens", "1", "--ops", "linear"])
    assert "WRONG" in capsys.readouterr().out
