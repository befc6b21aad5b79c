"""`cuda_moe` with torch's streams, graphs, compiler and autograd."""

import dataclasses
import doctest
import operator

import numpy as np
import pytest
import torch
from support.backends import CUDA, CUDA_PATHS, TORCH_CPU, on_backends
from support.cases import F32, make_experts, make_inputs, make_normal, make_projection
from torch.autograd import forward_ad

import cuda_moe
from cuda_moe.backends.cuda import heuristics
from cuda_moe.ops import dispatch


@pytest.fixture
def layer(backend, rng):
    """Experts, and a function that makes fresh inputs for them."""
    source = make_experts(rng, bias=True)

    def create_inputs(tokens, dtype=None):
        return [
            backend.array(a)
            for a in make_inputs(rng, source, tokens, dtype=dtype or source.up.bias.dtype)
        ]

    return backend.convert(source), create_inputs


@on_backends(TORCH_CPU, CUDA)
def test_every_op_compiles_as_one_graph(backend, rng, layer):
    experts, create_inputs = layer
    shared = backend.convert(make_experts(rng, count=1, format="nvfp4", gated=False))
    slot_map, vector = backend.array(np.arange(7, -1, -1)), backend.array(make_normal(rng, 256))

    dense, router = (backend.convert(make_projection(rng, (n, 256), "bfloat16")) for n in (256, 8))

    def run_every_op(x, ids, scores):
        pairs = cuda_moe.expert_outputs(x * 2, ids, experts)
        inner = pairs[..., :128]
        return [
            cuda_moe.fused_moe(x, ids, scores, experts, shared=shared, shared_gate=vector),
            cuda_moe.fused_moe_slots(x, ids, scores, experts, slot_map, out_dtype=torch.float32),
            cuda_moe.fused_moe_staged(x[:2], scores[:2], experts),
            cuda_moe.reduce_pairs(pairs, scores, bias=experts.down.bias, ids=ids),
            cuda_moe.down_accumulate(
                inner, inner, ids, scores, experts.down, cuda_moe.Activation(limit=1)
            ),
            cuda_moe.add_shared(x, x, x=x, gate_weight=vector),
            cuda_moe.linear(cuda_moe.rms_norm(x), dense, norm_weight=vector, residual=x, scale=0.5),
            cuda_moe.moe_block(
                x, router, experts, 2, shared=shared, norm_weight=vector, residual=x
            ),
            cuda_moe.linear(x, shared.up),
            cuda_moe.dequantize(shared.up),
        ]

    torch.compiler.reset()
    compiler = "inductor" if backend.device == "cuda" else "aot_eager"
    compiled = torch.compile(run_every_op, fullgraph=True, backend=compiler)
    for tokens in (3, 5, 70):
        call = create_inputs(tokens)
        for actual, expected in zip(compiled(*call), run_every_op(*call), strict=True):
            assert torch.equal(actual, expected)


@on_backends(TORCH_CPU, CUDA)
def test_gradients_are_rejected(backend, layer):
    experts, create_inputs = layer
    x, ids, scores = create_inputs(2, F32)
    expected = cuda_moe.fused_moe(x, ids, scores, experts)
    down = dataclasses.replace(experts.down, bias=experts.down.bias.clone().requires_grad_())
    for name, call in {
        "x": (x.clone().requires_grad_(), ids, scores, experts),
        "scores": (x, ids, scores.clone().requires_grad_(), experts),
        "experts": (x, ids, scores, dataclasses.replace(experts, down=down)),
    }.items():
        with pytest.raises(ValueError, match=rf"\[fused_moe\] {name} requires a gradient"):
            cuda_moe.fused_moe(*call)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert torch.equal(cuda_moe.fused_moe(*call), expected)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="requires a gradient"):
        cuda_moe.fused_moe(forward_ad.make_dual(x, x), ids, scores, experts)


@on_backends(TORCH_CPU, CUDA)
def test_devices_must_match(backend, layer):
    experts, create_inputs = layer
    x, ids, scores = create_inputs(2)
    other = "cpu" if backend.device == "cuda" else "meta"
    with pytest.raises(ValueError, match=f"but ids is on {other}"):
        cuda_moe.fused_moe(x, ids.to(other), scores, experts)
    with pytest.raises(ValueError, match=f"but experts is on {other}"):
        cuda_moe.fused_moe(x, ids, scores, experts.to(other))
    with pytest.raises(ValueError, match=f"but scales is on {other}"):
        dataclasses.replace(experts.up, scales=experts.up.scales.to(other))
    with pytest.raises(ValueError, match=f"but down is on {other}"):
        dataclasses.replace(experts, down=experts.down.to(other))
    with pytest.raises(ValueError, match="must be on a CUDA device or the CPU"):
        cuda_moe.add_shared(x.to("meta"), x.to("meta"))


@on_backends(TORCH_CPU, CUDA)
def test_weights_outlive_their_owner(backend):
    owner = torch.nn.Linear(64, 8, device=backend.device).requires_grad_(False)
    projection = cuda_moe.Projection(owner.weight, bias=owner.bias)
    x = torch.ones(64, device=backend.device)
    expected = cuda_moe.linear(x, projection)
    owner.half()
    reuse = [torch.full((8, 64), torch.nan, device=backend.device) for _ in range(8)]
    assert torch.equal(cuda_moe.linear(x, projection), expected)
    del reuse


@on_backends(CUDA_PATHS)
def test_a_graph_replays_on_new_inputs_after_larger_calls(backend, layer):
    experts, create_inputs = layer
    static = create_inputs(1)
    cuda_moe.fused_moe(*static, experts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # Captures on another stream.
        result = cuda_moe.fused_moe(*static, experts)
    cuda_moe.fused_moe(*create_inputs(4096), experts)
    canaries = [torch.full((2**n,), 7, device="cuda") for n in range(6, 22)]
    for _ in range(12):
        fresh = create_inputs(1)
        for old, new in zip(static, fresh, strict=True):
            old.copy_(new)
        graph.replay()
        assert torch.equal(result, cuda_moe.fused_moe(*fresh, experts))
    assert all((canary == 7).all() for canary in canaries)


@on_backends(CUDA_PATHS)
def test_the_first_call_can_be_captured(backend, rng):
    source = make_experts(rng, 224, 96)
    call = [backend.convert(a) for a in (*make_inputs(rng, source), source)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = cuda_moe.fused_moe(*call)
    graph.replay()
    assert torch.equal(result, cuda_moe.fused_moe(*call))


@on_backends(CUDA_PATHS)
def test_calls_follow_the_current_stream_and_share_no_scratch(backend, layer):
    experts, create_inputs = layer
    calls = [create_inputs(tokens) for tokens in (8, 1, 2, 4)]
    expected = [cuda_moe.fused_moe(*call, experts) for call in reversed(calls)][::-1]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        delayed = [torch.zeros_like(x) for x, _, _ in calls]
        torch.cuda._sleep(200_000_000)
        results = [
            cuda_moe.fused_moe(x.copy_(call[0]), *call[1:], experts)
            for x, call in zip(delayed, calls, strict=True)
        ]
    stream.synchronize()
    assert all(torch.equal(*pair) for pair in zip(results, expected, strict=True))


@on_backends(CUDA)
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_cached_call_is_still_validated_and_uses_its_own_arguments(backend, rng, tokens):
    source = make_experts(rng, 64, 64)
    experts = backend.convert(source)
    x, ids, scores = map(backend.array, make_inputs(rng, source, tokens, k=64, dtype=F32))
    shared = [backend.convert(make_experts(rng, 64, 32, count=1)) for _ in range(2)]
    shifted = torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)
    calls = [
        ((x, ids, x), {}),  # Two arguments at one address, and then at two.
        ((x, ids, scores), {}),
        ((shifted, ids, scores), {}),
        ((x[0], ids[0].long(), scores[0]), {}),
        ((x.bfloat16(), ids, scores), {}),
        ((x.bfloat16(), ids, scores), {"out_dtype": torch.float32}),
        *(((x, ids, scores), {"shared": one}) for one in shared),
        *(((x, ids, scores), {"shared": shared[0], "shared_gate": g[0]}) for g in (x, scores)),
    ]
    for args, options in calls * 3:
        with heuristics.force_kernel():  # A new key, and so a cache miss.
            expected = cuda_moe.fused_moe(*args, experts, **options)
        assert torch.equal(cuda_moe.fused_moe(*args, experts, **options), expected)
    assert any(key[1] is heuristics.overrides for key in dispatch.launch_cache)
    with pytest.raises(ValueError, match="scores has shape"):
        cuda_moe.fused_moe(x, ids, scores[:, :3], experts)
    with pytest.raises(ValueError, match="requires a gradient"):
        cuda_moe.fused_moe(x.requires_grad_(), ids, scores, experts)


@on_backends(CUDA)
def test_programmatic_dependent_launch_never_reads_stale_inputs(backend, layer):
    experts, create_inputs = layer
    x, ids, scores = create_inputs(1)
    versions = [(*create_inputs(1)[:2], torch.randn_like(experts.down.bias)) for _ in range(7)]

    def run_iterations():
        results = []
        for i in range(10_000):
            for target, source in zip((x, ids, experts.down.bias), versions[i % 7], strict=True):
                torch.mul(source, 1, out=target)
            results.append(cuda_moe.fused_moe(x, ids, scores, experts))
        return torch.cat(results)

    eager = run_iterations()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # Leaves no gaps between kernels.
        replayed = run_iterations()
    graph.replay()
    with heuristics.force_kernel(use_pdl=False):
        expected = run_iterations()
    assert torch.equal(eager, expected)
    assert torch.equal(replayed, expected)


@on_backends(CUDA)
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two NVIDIA GPUs")
def test_the_device_of_the_tensors_is_used(backend, layer):
    experts, create_inputs = layer
    call = (*create_inputs(3), experts)
    on_second_gpu = cuda_moe.fused_moe(*(argument.to(1) for argument in call))
    assert torch.cuda.current_device() == 0
    assert torch.equal(on_second_gpu.to(0), cuda_moe.fused_moe(*call))


def test_weights_on_the_cpu_are_not_copied_for_alignment():
    """transformers maps a checkpoint's file, whose tensors are aligned to only 8 bytes."""
    weight = torch.randn(2 + 3 * 8 * 64)[2:].view(3, 8, 64)
    assert cuda_moe.Projection(weight).weight.data_ptr() == weight.data_ptr()


@pytest.mark.parametrize("module", ["weights", "ops.moe", "ops.routing", "ops.hyper", "ops.delta"])
def test_every_public_function_has_an_example_that_runs(module):
    module = operator.attrgetter(module)(cuda_moe)
    names = vars(cuda_moe) | vars(module) | {"torch": torch}
    assert doctest.testmod(module, globs=names).failed == 0
    for name in getattr(module, "__all__", cuda_moe.__all__):
        if getattr(value := names[name], "__module__", None) == module.__name__:
            assert ">>>" in value.__doc__, name


@on_backends(TORCH_CPU, CUDA)
def test_an_operator_validates_direct_calls(backend):
    pairs, scores = torch.ones(3, 2, 8, device=backend.device), torch.ones(3, 2).to(backend.device)
    reduce_pairs = torch.ops.cuda_moe.reduce_pairs.default
    torch.library.opcheck(reduce_pairs, (pairs, scores, None, None, None))
    with pytest.raises(ValueError, match="scores has shape"):
        reduce_pairs(pairs, scores[:1], None, None, None)


def test_every_schema_has_unique_argument_names():
    """torch accepts duplicates, but Inductor then fails."""
    for name in (*cuda_moe.ops.__all__[1:], "hyper_expand_enter", "hyper_matmul_expand"):
        names = [a.name for a in getattr(torch.ops.cuda_moe, name).default._schema.arguments]
        assert len(set(names)) == len(names) > 1


@on_backends(CUDA)
@pytest.mark.parametrize("token_count", [1, 2, 9])
def test_a_graph_of_layers_equals_serial_launches(backend, rng, layer, token_count):
    experts, create_inputs = layer
    width = experts.hidden
    shapes = (2 * width, width), (width, 2 * width), (experts.num_experts, width)
    first, second, router = (backend.convert(make_projection(rng, shape)) for shape in shapes)
    initial, norm_weight = create_inputs(token_count)[0], torch.ones(width, device="cuda")

    def run_layers():
        x = initial
        for _ in range(500):
            x = cuda_moe.linear(
                cuda_moe.linear(x, first, norm_weight=norm_weight), second, residual=x, scale=0.5
            )
            x = cuda_moe.moe_block(x, router, experts, 2, norm_weight=norm_weight, residual=x)
        return x

    with heuristics.force_kernel(use_pdl=False):
        expected = run_layers()
    with cuda_moe.assume_constant_weights():
        run_layers()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            actual = run_layers()
    graph.replay()
    assert expected.isfinite().all()
    assert torch.equal(actual, expected)
