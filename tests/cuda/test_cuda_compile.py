"""Kernel selection, compilation for every GPU family, and the disk cache. Needs no GPU."""

import dataclasses
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support.backends import Torch
from support.cases import BF16, F16, F32, make_experts, make_inputs, make_normal, make_projection
from support.fake_gpu import SHARED_KIB, FakeGpu, jit, runtime

import cuda_moe
from cuda_moe.backends.cuda import codegen, common, gemm, heuristics, offload
from cuda_moe.backends.cuda.gemm_problem import PersistentShape, create_problems
from cuda_moe.backends.cuda.heuristics import force_kernel

CPU = Torch("cpu")
FORMATS = {
    BF16: ("affine4-g64", "affine4-g64", "affine8-g128"),
    F16: ("nvfp4", "affine3-g32", "mxfp8"),
    F32: ("affine1-g32", "float16", "affine6-g64"),
}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_MOE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_every_expert_kernel_compiles(rng, monkeypatch, architecture, dtype):
    # With one SM, this small layer gets the largest tiles.
    gpu = FakeGpu(monkeypatch, architecture, sm_count=1)
    experts, shared = (make_experts(rng, 384, 128, n, FORMATS[dtype], bias=True) for n in (8, 1))
    x, ids, scores = make_inputs(rng, experts, 1024, k=4, dtype=dtype)
    gate, hidden = make_normal(rng, 384), make_normal(rng, 64, 4, 128, dtype=dtype)
    CPU.fused_moe(x[:1], ids[:1], scores[:1], experts, shared=shared, shared_gate=gate)
    CPU.fused_moe(x, ids, scores, experts)
    with force_kernel("small_m"):
        CPU.down_accumulate(hidden, hidden, ids[:64], scores[:64], experts.down)
    CPU.dequantize(experts.down)
    assert gpu.compile_kernels() == {
        *("gate_up_gemv", "down_gemv", "sort_pairs", "pack_input", "combine", "activate"),
        *("grouped_gemm_small_m", "grouped_gemm_persistent", "dequantize"),
    }


def test_the_gguf_decoders_compile(rng, monkeypatch):
    gpu = FakeGpu(monkeypatch, 80)
    experts = make_experts(rng, 128, 128, 2, ("iq4_xs", "q2_k", "q4_0"))
    for kernel, dtype in (("gemv", F16), ("small_m", BF16)):
        with force_kernel(kernel):
            CPU.fused_moe(*make_inputs(rng, experts, 1, dtype=dtype), experts)
    assert {"down_gemv", "grouped_gemm_small_m"} <= gpu.compile_kernels()


@pytest.mark.parametrize(("architecture", "dtype"), [(80, F32), (90, BF16), (120, F16)], ids=str)
def test_one_token_of_a_block_takes_three_kernels(rng, monkeypatch, architecture, dtype):
    gpu, experts = FakeGpu(monkeypatch, architecture), make_experts(rng)
    router, x = make_projection(rng, (8, 256), "bfloat16"), make_normal(rng, 1, 256, dtype=dtype)
    with cuda_moe.assume_constant_weights():
        CPU.moe_block(x, router, experts, 2, norm_weight=x[0], residual=x)
    assert len(gpu.launches) == 3
    CPU.rms_norm(x)
    assert gpu.compile_kernels() == {"linear_gemv", "gate_up_gemv", "down_gemv", "rms_norm"}


def test_the_fp8_decoder_compiles(rng, monkeypatch):
    gpu = FakeGpu(monkeypatch, max(SHARED_KIB), sm_count=1)
    experts = make_experts(rng, 384, 128, 8, "fp8-g128", scale_dtype=F32)
    experts = dataclasses.replace(experts, down=make_projection(rng, (8, 384, 128), "fp8-g32"))
    x, ids, scores = make_inputs(rng, experts, 1024, k=4)
    for token_count in (1, 1024):
        CPU.fused_moe(x[:token_count], ids[:token_count], scores[:token_count], experts)
    assert {"gate_up_gemv", "down_gemv"} < gpu.compile_kernels()


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_the_offload_kernels_compile(rng, monkeypatch, architecture):
    gpu, ids = FakeGpu(monkeypatch, architecture), torch.zeros(64, 1, dtype=torch.int64)
    launcher, arrays = runtime.Launcher([ids], None), [(ids, ids)] * 15
    offload.upload_experts(arrays, ids)
    expert_count = cuda_moe.offload.device_cache.MAX_GPU_MANAGED_EXPERTS
    fetcher = offload.ExpertFetcher((1, expert_count), 64, ids.device)
    [slot_map] = fetcher.run_passes(launcher, arrays, ids, 0, 64, True, True)
    routing = common.create_routing(ids, slot_map, 64, follows_fetch=True)
    gemm._sort_pairs(launcher, routing, 64, 16)
    launcher.flush()
    assert gpu.compile_kernels() == {"upload_experts", "fetch_experts", "sort_pairs"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("up gate count out", "field up"),
        ("gate up size out", "size"),
        ("gate up count", "size of the arguments"),
        ("gate up count=pointer out", "field count"),
        ("gate=int up count out", "field gate"),
    ],
)
def test_arguments_that_differ_from_the_struct_do_not_compile(fields, message):
    activation = common.create_activation_config(None)
    config = dict.fromkeys(("Gate", "Up", "Out"), torch.float32)
    kernel = codegen.create_kernel("activate", "moe/activate", 256, Activation=activation, **config)
    arguments = {
        field.partition("=")[0]: 1 if field in ("count", "size", "gate=int") else None
        for field in fields.split()
    }
    with pytest.raises(RuntimeError, match=f"error: .*{message}"):
        jit.get_cubin(codegen.generate_source(kernel, arguments), 90)


@pytest.mark.parametrize("kernel", heuristics.KERNELS)
def test_a_forced_kernel_overrides_the_launch_cache_until_the_context_ends(
    rng, monkeypatch, kernel
):
    gpu, experts = FakeGpu(monkeypatch), make_experts(rng)
    calls = [[CPU.convert(a) for a in (*make_inputs(rng, experts, n), experts)] for n in (1, 700)]

    def list_launches(call):
        gpu.launches.clear()
        cuda_moe.fused_moe(*(a.clone() if torch.is_tensor(a) else a for a in call))
        return [(launch.name, launch.uses_pdl) for launch in gpu.launches]

    for call in calls:
        default = list_launches(call)
        with force_kernel(kernel, use_pdl=False):
            forced = list_launches(call)
        assert sum(name.endswith(kernel) for name, _ in forced) == 2
        assert not any(uses_pdl for _, uses_pdl in forced)
        assert list_launches(call) == default != forced


def test_invalid_overrides_are_rejected():
    with pytest.raises(ValueError, match="kernel must be"), force_kernel("tiled"):
        pass
    with pytest.raises(ValueError, match="tile_m must be"), force_kernel(tile_m=24):
        pass


def get_problems(experts, dtype):
    descriptor = CPU.convert(experts).descriptor
    return create_problems((descriptor.mlp, descriptor.down.mlp), 1, dtype, dtype, dtype)


def test_tall_tiles_are_selected_for_medium_batches_of_narrow_codes(rng, monkeypatch):
    def select_shape(pairs_per_expert, format="mxfp4", architecture=90):
        problems = get_problems(make_experts(rng, 384, 384, 1, format), torch.bfloat16)
        pair_count = 512 * pairs_per_expert
        return heuristics.select_gemm_shapes(
            pair_count, 512, problems, architecture, 132, 227 << 10
        )[0]

    assert select_shape(64) == PersistentShape(80, 12, True)
    assert select_shape(65).warp_tiles == 8
    assert select_shape(48, "affine8-g64").warp_tiles == 8
    assert select_shape(48, architecture=80).warp_tiles == 8
    gpu = FakeGpu(monkeypatch, sm_count=1)
    with force_kernel("persistent"):
        CPU.linear(make_normal(rng, 64, 384), make_experts(rng, 384, 384, 1, "mxfp4").up)
    assert "kTileM = 80" in gpu.launches[-1].source
    assert "grouped_gemm_persistent" in gpu.compile_kernels()


@pytest.mark.parametrize("dtype", common.SPLIT_TERMS, ids=str)
@pytest.mark.parametrize("format", ["affine1-g32", "affine8-g32", "nvfp4", "float32"])
def test_small_m_blocks_fit_the_smallest_shared_memory(rng, format, dtype):
    problems = get_problems(make_experts(rng, 8192, 32, 1, format, scale_dtype=F32), dtype)
    for pair_count in 4, 9, 20, 36:
        shapes = heuristics.select_gemm_shapes(pair_count, 1, problems, 89, 0, SHARED_KIB[89] << 10)
        for problem, shape in zip(problems, shapes, strict=True):
            assert shape.get_shared_bytes(problem) <= SHARED_KIB[89] << 10


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_an_sm_holds_several_small_m_blocks_of_a_typical_layer(rng, architecture):
    problems = get_problems(make_experts(rng, 2048, 768, 1, "affine4-g64"), torch.bfloat16)
    shared_bytes = SHARED_KIB[architecture] << 10
    for tokens in 8, 100, 300, 512:
        shapes = heuristics.select_gemm_shapes(
            8 * tokens, 128, problems, architecture, 84, shared_bytes
        )
        for problem, shape in zip(problems, shapes, strict=True):
            assert 2 * shape.get_shared_bytes(problem) <= shared_bytes
            assert shape.warp_tiles * shape.split_k >= 2


SOURCE = 'extern "C" __global__ void empty_kernel() {}'


def test_the_key_covers_source_headers_architecture_and_compiler(cache_directory, tmp_path):
    jit.get_cubin(SOURCE, 90)
    with mock.patch.object(jit, "compile_source", return_value=b"new") as compile_source:
        jit.get_cubin(SOURCE, 90)
        assert compile_source.call_count == 0
        jit.get_cubin(SOURCE + " ", 90)
        jit.get_cubin(SOURCE, 80)
        headers = shutil.copytree(jit.HEADER_DIRECTORY, tmp_path / "kernels")
        (headers / "moe/route.cuh").write_text("")
        with mock.patch.object(jit, "HEADER_DIRECTORY", headers):
            jit.get_cubin(SOURCE, 90)
        with mock.patch.object(jit.nvrtc, "nvrtcVersion", return_value=(0, 99, 0)):
            jit.get_cubin(SOURCE, 90)
        assert compile_source.call_count == 4
    assert len(list(cache_directory.iterdir())) == 5


@pytest.mark.parametrize("size", [0, 10, 200])
def test_a_truncated_entry_is_recompiled(cache_directory, size):
    cubin = jit.get_cubin(SOURCE, 90)
    [entry] = cache_directory.iterdir()
    expected = entry.read_bytes()
    entry.write_bytes(expected[:size])
    assert jit.get_cubin(SOURCE, 90) == cubin
    assert entry.read_bytes() == expected


def test_concurrent_writers_leave_one_complete_entry(cache_directory):
    with ThreadPoolExecutor(8) as pool:
        [cubin] = set(pool.map(jit.get_cubin, [SOURCE] * 8, [90] * 8))
    [entry] = cache_directory.iterdir()
    assert entry.read_bytes().endswith(cubin)


def test_the_first_compilations_of_a_process_can_be_concurrent():
    code = f"""
import time
from concurrent.futures import ThreadPoolExecutor
from cuda_moe.backends.cuda import jit

with ThreadPoolExecutor(40) as pool:
    futures = []
    for _ in range(40):  # Staggered over the import of cuda.core.
        futures.append(pool.submit(jit.compile_source, {SOURCE!r}, "sm_80"))
        time.sleep(0.005)
assert all(future.result() for future in futures)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_unwritable_cache_warns_and_still_compiles(cache_directory):
    cache_directory.write_text("a file instead of the directory")
    with pytest.warns(UserWarning, match="CUDA_MOE_CACHE"):
        assert jit.get_cubin(SOURCE, 90).startswith(b"\x7fELF")


def test_a_compile_error_includes_the_log():
    with pytest.raises(RuntimeError, match="missing_name"):
        jit.get_cubin("int a = missing_name;", 90)
