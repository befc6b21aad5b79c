"""The launch cache: a cached call launches exactly what an uncached one would. Needs no GPU."""

import ctypes
import dataclasses
import itertools
from unittest import mock

import pytest
import torch
from support.backends import Torch
from support.cases import BF16, F16, make_experts, make_inputs, make_normal, make_projection
from support.expert_files import get_expert_bytes, make_layers, write_checkpoint
from support.fake_gpu import FakeGpu
from support.small_ops import OPS, make_arguments, run_op

import cuda_moe
from cuda_moe.ops import dispatch

CPU = Torch("cpu")


@dataclasses.dataclass
class Scratch:
    """A cached launch slices one allocation, so buffers are compared by first use and capacity."""

    first_use: int
    capacity: int

    def __eq__(self, other):
        return self.first_use == other.first_use and 0 <= self.capacity - other.capacity < 512


def find_scratch(fields, tensors):
    buffers = {}
    for tensor in tensors:
        end = tensor.data_ptr() + tensor.nbytes
        starts = sorted({field for field in fields if tensor.data_ptr() <= field < end})
        for start, stop in itertools.pairwise([*starts, end]):
            buffers[start] = Scratch(fields.index(start), stop - start)
    return buffers


@pytest.fixture
def trace_call(monkeypatch):
    """Returns a call's launches, with symbolic names for addresses, and its output specs."""
    gpu, allocations, new_empty = FakeGpu(monkeypatch), [], torch.Tensor.new_empty

    def allocate(*args, **kwargs):
        allocations.append(new_empty(*args, **kwargs))
        return allocations[-1]

    monkeypatch.setattr(torch.Tensor, "new_empty", allocate)

    def trace_call(op, arguments, package=cuda_moe):
        gpu.launches.clear()
        allocations.clear()
        outputs = run_op(package, op, arguments)
        assert gpu.launches
        names = find_scratch([f for c in gpu.launches for f in c.fields.values()], allocations)
        names |= {t.data_ptr(): ("output", n) for n, t in enumerate(outputs) if t is not None}
        for name, value in arguments.items():
            tensors = value.descriptor.tensors if hasattr(value, "descriptor") else [value]
            names |= {t.data_ptr(): (name, n) for n, t in enumerate(tensors) if torch.is_tensor(t)}
        launches = [(c[:-1], [names.get(f, f) for f in c.fields.values()]) for c in gpu.launches]
        return launches, [t if t is None else (t.shape, t.dtype) for t in outputs]

    return trace_call


def copy_arguments(arguments):
    """Returns torch arguments at new, aligned addresses."""

    def copy_value(value):
        if hasattr(value, "descriptor"):
            return value.from_weights(value, torch.clone)
        return value.clone() if torch.is_tensor(value) else value

    return {name: copy_value(CPU.convert(value)) for name, value in arguments.items()}


def forbid_cache_misses():
    return mock.patch.object(dispatch.Operator, "_execute_uncached", side_effect=AssertionError)


def assert_second_call_is_cached(trace_call, op, arguments):
    first, second = copy_arguments(arguments), copy_arguments(arguments)
    expected = trace_call(op, first)
    with forbid_cache_misses():
        assert trace_call(op, second) == expected


@pytest.mark.parametrize("op", [op for op in OPS if op != "hyper.repeat"])
def test_a_cached_small_op_uses_its_own_arguments(trace_call, rng, op):
    assert_second_call_is_cached(trace_call, op, make_arguments(op, rng, 1))


def create_layer_arguments(rng, token_count, dtype=BF16):
    experts = make_experts(rng)
    x, ids, scores = make_inputs(rng, experts, token_count, dtype=dtype)
    return {"x": x, "ids": ids, "scores": scores, "experts": experts}


@pytest.mark.parametrize(
    "extras", [(), ("shared",), ("shared", "shared_gate"), ("out_dtype",)], ids="+".join
)
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("token_count", [1, 9, 70, 700])
def test_a_cached_fused_moe_uses_its_own_arguments(trace_call, rng, token_count, dtype, extras):
    optional = {"shared": make_experts(rng, count=1), "shared_gate": make_normal(rng, 256)}
    optional["out_dtype"] = torch.float32
    arguments = create_layer_arguments(rng, token_count, dtype) | {n: optional[n] for n in extras}
    assert_second_call_is_cached(trace_call, "fused_moe", arguments)


@pytest.mark.parametrize("token_count", [1, 700])
def test_the_other_expert_ops_are_cached(trace_call, rng, token_count):
    x, ids, scores, experts = create_layer_arguments(rng, token_count).values()
    hidden, projection = make_normal(rng, *ids.shape, 128), make_projection(rng, (32, 256))
    routing = {"ids": ids, "scores": scores}
    for op, arguments in {
        "expert_outputs": {"x": x, "ids": ids, "experts": experts},
        "fused_moe_slots": {"x": x, "pool": experts, "slot_map": ids[0], **routing},
        "reduce_pairs": {"pairs": hidden, "bias": hidden[0], **routing},
        "down_accumulate": {"gate_out": None, "up_out": hidden, "down": experts.down, **routing},
        "add_shared": {"routed": x, "shared_out": x, "x": x, "gate_weight": x[0]},
        "linear": {"x": x[:100], "projection": projection, "norm_weight": x[0]},
        "dequantize": {"projection": projection},
    }.items():
        assert_second_call_is_cached(trace_call, op, arguments)


@pytest.mark.parametrize("token_count", [1, 70])
def test_a_call_whose_residual_is_its_input_is_cached_for_any_residual(
    trace_call, rng, token_count
):
    x, _, _, experts = create_layer_arguments(rng, token_count).values()
    arguments = {"x": x, "router": make_projection(rng, (8, 256)), "experts": experts, "k": 2}
    arguments |= {"norm_weight": x[0], "residual": x}
    expected = trace_call("moe_block", copy_arguments(arguments))
    dispatch.launch_cache.clear()
    aliased = copy_arguments(arguments)
    trace_call("moe_block", aliased | {"residual": aliased["x"]})
    with forbid_cache_misses():
        assert trace_call("moe_block", copy_arguments(arguments)) == expected


def test_the_operator_shares_launches_between_calls_of_compiled_code(trace_call, rng):
    arguments = create_layer_arguments(rng, 1)
    expected = trace_call("fused_moe", copy_arguments(arguments))

    class operators:
        def fused_moe(x, ids, scores, experts):
            flatten = cuda_moe.ops.schema.PARAMETER_TYPES[cuda_moe.Experts].flatten
            weights = *flatten(experts.descriptor), *flatten(None)
            return torch.ops.cuda_moe.fused_moe(x, ids, scores, *weights, None, None)

    assert trace_call("fused_moe", copy_arguments(arguments), operators) == expected
    with forbid_cache_misses():
        assert trace_call("fused_moe", copy_arguments(arguments), operators) == expected


def test_arguments_with_one_address_are_not_confused_later(trace_call, rng):
    arguments = copy_arguments(make_arguments("hyper.expand", rng))
    expected = trace_call("hyper.expand", arguments)
    for alias in arguments["out"], arguments["out"].detach():
        dispatch.launch_cache.clear()
        trace_call("hyper.expand", arguments | {"add": alias})
        assert trace_call("hyper.expand", arguments) == expected


def test_a_call_whose_kernel_reads_a_copy_is_not_cached(trace_call, rng):
    arguments = copy_arguments(make_arguments("hyper.split", rng))
    trace_call("hyper.split", arguments | {"mix": arguments["mix"].T.contiguous().T})
    assert not dispatch.launch_cache
    trace_call("hyper.split", arguments)
    assert len(dispatch.launch_cache) == 1


def test_a_cached_expert_outputs_zeroes_the_rows_that_no_kernel_writes(trace_call, rng):
    arguments = copy_arguments(create_layer_arguments(rng, 70))
    del arguments["scores"]
    cuda_moe.expert_outputs(**arguments).fill_(1)
    with forbid_cache_misses():
        for _ in range(4):  # The allocator reuses the memory of the previous output.
            output = cuda_moe.expert_outputs(**arguments)
            assert not output.any()
            output.fill_(1)


def test_a_chunked_call_is_not_cached(trace_call, rng):
    arguments = copy_arguments(create_layer_arguments(rng, 1))
    for name in ("x", "ids", "scores"):
        arguments[name] = torch.empty(
            600_000, arguments[name].shape[1], dtype=arguments[name].dtype
        )
    trace_call("fused_moe", arguments)
    assert not dispatch.launch_cache


def test_a_cached_call_on_a_disk_store_loads_its_own_experts(monkeypatch, rng, tmp_path):
    [experts] = make_layers(rng, 1)
    store = cuda_moe.ExpertStore(
        write_checkpoint(tmp_path, [experts]), 4 * get_expert_bytes(experts), device="cpu"
    )
    layer, gpu = store.layer(0), FakeGpu(monkeypatch)
    x, _, scores = map(CPU.array, make_inputs(rng, experts, 1))
    cuda_moe.fused_moe(x, torch.tensor([[0, 1]]), scores, layer)
    for ids in ([2, 3], [9, 0], [5, 7], [3, 5]):
        with forbid_cache_misses():
            cuda_moe.fused_moe(x, torch.tensor([ids]), scores, layer)
        address = gpu.launches[-1].fields["routing.slot_map"]
        slot_map = (ctypes.c_int32 * experts.num_experts).from_address(address)
        actual = layer.cache.slots.up.weight.view(torch.int32)[[slot_map[i] for i in ids]]
        assert actual.tolist() == experts.up.weight[ids].view("int32").tolist()
    statistics = layer.cache.get_stats()
    assert (statistics.tokens, statistics.hits + statistics.misses) == (5, 10)
    assert statistics.misses >= 7  # The number of distinct experts.
