"""`Experts` and `Projection` as attributes of a user's module, in both frameworks."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

import cuda_moe

IDS, SCORES = [[0, 3], [2, 1]], [[0.25, 0.75], [0.5, 0.5]]


class TorchBlock(torch.nn.Module):
    def __init__(self, seed, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(seed)
        self.experts = cuda_moe.Experts.synthetic(64, 64, 4, seed=seed, device="cpu")
        self.head = cuda_moe.quantize(torch.randn(16, 64, dtype=dtype)[::2])

    def forward(self):
        x = torch.linspace(-1, 1, 128).reshape(2, 64)
        y = cuda_moe.fused_moe(x, torch.tensor(IDS), torch.tensor(SCORES), self.experts)
        return cuda_moe.linear(y, self.head)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_torch_state_dict_round_trips(tmp_path, dtype, assign):
    source, target = TorchBlock(0), TorchBlock(1, dtype)
    assert not torch.equal(target(), source())
    save_file(source.state_dict(), tmp_path / "block.safetensors")
    target.load_state_dict(load_file(tmp_path / "block.safetensors"), assign=assign)
    assert torch.equal(target(), source())
    assert torch.equal(copy.deepcopy(target)(), source())


def test_torch_load_reports_mismatches():
    block = TorchBlock(0)
    state = block.state_dict()
    state["experts.up.extra"] = state.pop("experts.up.scales")
    state["head.weight"] = state["head.weight"][:1]
    with pytest.raises(RuntimeError, match=r"(?s)up\.scales.*up\.extra.*mismatch for head\.weight"):
        block.load_state_dict(state)


def test_torch_owner_moves_weights_without_casting():
    block = TorchBlock(0)
    expected = block()
    assert torch.equal(block.half().eval()(), expected)
    assert block.experts.to("meta") is not block.experts
    assert not block.experts.up.weight.is_meta
    assert all(tensor.is_meta for tensor in block.to("meta").state_dict().values())
    block.load_state_dict(TorchBlock(0).state_dict(), assign=True)
    assert torch.equal(block(), expected)


def test_torch_compiled_module_uses_loaded_weights():
    block = TorchBlock(0)
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="eager")
    assert torch.equal(compiled(), block())
    for seed, assign in ((1, False), (2, True)):
        block.load_state_dict(TorchBlock(seed).state_dict(), assign=assign)
        assert torch.equal(compiled(), TorchBlock(seed)())


def test_torch_moe_module_saves_loads_and_moves():
    def create_layer(seed):
        routed, shared = (
            cuda_moe.Experts.synthetic(64, 64, count, seed=seed, device="cpu") for count in (4, 1)
        )
        return cuda_moe.nn.MoE(routed, shared=shared, shared_gate=torch.full((64,), seed / 9))

    source, target = create_layer(1), create_layer(2)
    inputs = torch.linspace(-1, 2, 128).reshape(2, 64), torch.tensor(IDS), torch.tensor(SCORES)
    shared = {"shared": source.shared, "shared_gate": source.shared_gate}
    expected = cuda_moe.fused_moe(*inputs, source.experts, **shared)
    assert not torch.equal(target(*inputs), expected)
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(*inputs), expected)
    assert all(tensor.is_meta for tensor in target.to("meta").state_dict().values())
    with pytest.raises(TypeError, match=r"\[MoE\] experts must be"):
        cuda_moe.nn.MoE(source.experts.up)


@pytest.fixture
def mx():
    return pytest.importorskip("mlx.core")


@pytest.fixture
def create_mlx_block(mx):
    from mlx import nn

    import mlx_moe

    class Block(nn.Module):
        def __init__(self, seed):
            super().__init__()
            mx.random.seed(seed)
            self.scale = mx.ones(64)
            self.experts = mlx_moe.Experts.synthetic(64, 64, 4, seed=seed)
            self.head = mlx_moe.quantize(mx.random.normal((8, 64)))

        def __call__(self, x):
            y = mlx_moe.fused_moe(x * self.scale, mx.array(IDS), mx.array(SCORES), self.experts)
            return mlx_moe.linear(y, self.head)

    return Block


def test_mlx_weights_round_trip(mx, create_mlx_block, tmp_path):
    source, target, x = create_mlx_block(0), create_mlx_block(1), mx.ones((2, 64))
    compiled = mx.compile(target, inputs=target.state)
    assert not mx.array_equal(target(x), source(x))
    assert mx.allclose(compiled(x), target(x))
    source.save_weights(path := str(tmp_path / "block.safetensors"))
    target.load_weights(path)
    assert mx.array_equal(target(x), source(x))
    assert mx.allclose(compiled(x), source(x))
    assert mx.array_equal(copy.deepcopy(target)(x), source(x))


def test_mlx_moe_module_saves_and_loads(mx, tmp_path):
    from mlx.utils import tree_flatten

    import mlx_moe

    def create_layer(seed):
        routed, shared = (mlx_moe.Experts.synthetic(64, 64, count, seed=seed) for count in (4, 1))
        return mlx_moe.nn.MoE(routed, shared=shared, shared_gate=mx.full(64, seed / 9))

    source, target = create_layer(1), create_layer(2)
    inputs = mx.linspace(-1, 2, 128).reshape(2, 64), mx.array(IDS), mx.array(SCORES)
    shared = {"shared": source.shared, "shared_gate": source.shared_gate}
    expected = mlx_moe.fused_moe(*inputs, source.experts, **shared)
    assert not mx.array_equal(target(*inputs), expected)
    source.save_weights(path := str(tmp_path / "layer.safetensors"))
    assert mx.array_equal(target.load_weights(path)(*inputs), expected)
    assert not tree_flatten(target.trainable_parameters())
    with pytest.raises(TypeError, match=r"\[MoE\] experts must be"):
        mlx_moe.nn.MoE(source.experts.up)


def test_mlx_update_of_one_array_takes_effect(mx, create_mlx_block):
    block, x = create_mlx_block(0), mx.ones((2, 64))
    assert block(x).any()
    zeros = mx.zeros_like(block.experts.down.scales)
    block.update({"experts": {"down": {"scales": zeros, "biases": zeros}}})
    assert not block(x).any()
    with pytest.raises(ValueError, match="scales"):
        block.update({"head": {"scales": zeros}})


def test_mlx_weights_stay_frozen(mx, create_mlx_block):
    from mlx import nn
    from mlx.utils import tree_flatten

    block = create_mlx_block(0).unfreeze().train()
    _, gradients = nn.value_and_grad(block, lambda: block(mx.ones((2, 64))).sum())()
    assert [name for name, _ in tree_flatten(gradients)] == ["scale"]
    assert gradients["scale"].any()


def test_mlx_owner_can_quantize_and_replace_modules(mx, create_mlx_block):
    from mlx import nn

    block, other, x = create_mlx_block(0), create_mlx_block(1), mx.ones((2, 64))
    expected = block(x)
    nn.quantize(block)
    assert mx.array_equal(block(x), expected)
    block.update_modules({"experts": other.experts.projections, "head": other.head})
    assert mx.array_equal(block(x), other(x))
    with pytest.raises(ValueError, match="down holds"):
        block.update_modules({"experts": {"down": other.head}})
