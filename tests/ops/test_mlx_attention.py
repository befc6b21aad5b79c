"""The tile boundaries of the CPU attention kernels, and what is specific to MLX's arrays."""

import mlx.core as mx
import numpy as np
import pytest
from support.backends import MLX_FALLBACK, MLX_KERNELS, on_backends
from support.cases import BF16, DTYPES, F32, assert_close, make_normal

import mlx_moe
from moe_core import reference

FREQUENCIES = np.float32(10000 ** -(np.arange(8) / 8))


def make_mask(rng, kind, batch, heads, length, key_count):
    if kind == "random":  # Some queries see no key.
        return (rng.random((batch, heads, length, key_count)) < 0.5) & (
            rng.random((length, 1)) < 0.8
        )
    if kind == "band":
        distance = np.arange(key_count - length, key_count)[:, None] - np.arange(key_count)
        return (distance >= 0) & (distance < 70)
    additive = make_normal(rng, batch, 1, 1, key_count, dtype=F32)
    return np.where(additive < -1, -np.inf, additive) if kind == "additive" else None


@on_backends(MLX_KERNELS, MLX_FALLBACK)
@pytest.mark.parametrize(
    ("heads", "key_heads", "length", "key_count", "size", "value_size"),
    [
        (4, 2, 1, 530, 64, 64),
        (3, 3, 1, 1, 128, 128),
        (20, 1, 1, 257, 24, 40),
        (3, 1, 8, 300, 64, 8),
        (2, 2, 5, 3, 8, 8),
        (6, 2, 9, 65, 72, 16),
        (2, 1, 131, 200, 16, 24),
        (1, 1, 110, 90, 8, 256),
    ],
)
def test_every_tile_shape(backend, rng, heads, key_heads, length, key_count, size, value_size):
    cases = [
        (None, {"causal": True}),
        (None, {"causal": True, "window": 33, "sinks": make_normal(rng, heads, dtype=F32)}),
        ("random", {}),
        ("band", {"scale": 0.3}),
        ("additive", {"causal": True}),
        (None, {}),
    ]
    for index, (kind, options) in enumerate(cases):
        dtype = DTYPES[index % 3]
        q = make_normal(rng, 2, heads, length, size, dtype=dtype)
        k = make_normal(rng, 2, key_heads, key_count, size, dtype=dtype)
        v = make_normal(rng, 2, key_heads, key_count, value_size, dtype=dtype)
        options["mask"] = make_mask(rng, kind, 2, heads, length, key_count)
        actual = backend.scaled_dot_product_attention(q, k, v, **options)
        assert_close(actual, reference.scaled_dot_product_attention(q, k, v, **options), dtype)


@on_backends(MLX_KERNELS[:1], MLX_FALLBACK)
@pytest.mark.parametrize("position", [-2, 0, 290, 297])
@pytest.mark.parametrize("length", [1, 10])
def test_an_int_position_applies_to_every_sequence(backend, rng, position, length):
    q, k, v, gate = (make_normal(rng, 2, length, heads, 24, dtype=BF16) for heads in (4, 2, 2, 4))
    caches = make_normal(rng, 2, 2, 2, 300, 24, dtype=BF16)
    norms = {"q_norm": make_normal(rng, 24), "k_norm": make_normal(rng, 48)}
    options = {"frequencies": FREQUENCIES, "rope_scale": 1.25, "window": 280, "gate": gate, **norms}
    expected = reference.cached_attention(q, k, v, *caches, np.full(2, position), **options)
    for positions in (position, np.full(2, position)):
        outputs = backend.cached_attention(q, k, v, *caches, positions, **options)
        for actual, values in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(np.isnan(actual), np.isnan(values))
            assert_close(
                np.where(np.isnan(actual), 0, actual).astype(BF16), np.nan_to_num(values), BF16
            )


def get_address(array):
    mx.eval(array)
    return np.asarray(array).ctypes.data


@on_backends(MLX_KERNELS[:1])
def test_a_cache_is_updated_in_place_unless_something_else_refers_to_it(backend):
    q = mx.ones((1, 1, 2, 8))
    keys, kept = mx.zeros((1, 2, 4, 8)) + 2, mx.zeros((1, 2, 4, 8)) + 3
    address = get_address(keys)
    mx.eval(kept)
    mx.synchronize()
    _, keys, values = mlx_moe.cached_attention(q, q, q, keys, kept, 1)
    assert get_address(keys) == address
    assert values[0, 0, :, 0].tolist() == [3, 1, 3, 3]
    assert kept[0, 0, :, 0].tolist() == [3, 3, 3, 3]


@pytest.mark.skipif(mx.is_available(mx.gpu), reason="with a GPU, the op copies instead of waiting")
def test_pipelined_steps_do_not_copy_the_caches():
    q = mx.ones((1, 1, 2, 64))
    keys, values = (mx.full((1, 2, 4096, 64), value) for value in (1.0, 2.0))
    mx.eval(keys, values)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    for position in range(4090, 4096):
        out, keys, values = mlx_moe.cached_attention(q, q, q, keys, values, position)
        mx.async_eval(out)
    mx.synchronize()
    assert mx.get_peak_memory() - before < keys.nbytes / 2


@on_backends(MLX_KERNELS[:1])
@pytest.mark.parametrize("length", [1, 256])
def test_attention_copies_no_view_and_stores_no_score_matrix(backend, length):
    q = mx.ones((1, length, 2, 32)).swapaxes(1, 2)
    k = mx.ones((1, 2, 5000, 32))[:, :, :4096]
    _, peak_bytes = backend.measure_peak_memory(mlx_moe.scaled_dot_product_attention, q, k, k)
    assert peak_bytes < k.nbytes / 16


def run_attention_layer(x, weight):
    frequencies, cache = mx.array(FREQUENCIES), mx.zeros((2, 3, 6, 16))
    h = mlx_moe.rope(mlx_moe.rms_norm(x, weight), mx.array([0, 5]), frequencies)
    h = mlx_moe.scaled_dot_product_attention(h, x, x, mask=mx.tri(3, dtype=mx.bool_))
    return mlx_moe.cached_attention(h, x, x, cache, cache, 2, frequencies=frequencies)[0]


@on_backends(MLX_KERNELS[:1])
def test_transformations(backend, rng):
    xs, weight = (
        mx.array(make_normal(rng, *shape, dtype=F32)) for shape in ((2, 2, 3, 3, 16), (16,))
    )
    expected = mx.stack([run_attention_layer(x, weight) for x in xs])
    assert mx.array_equal(mx.vmap(run_attention_layer, (0, None))(xs, weight), expected)
    assert mx.array_equal(mx.compile(run_attention_layer)(xs[0], weight), expected[0])

    def compute_loss(x):
        return run_attention_layer(x, weight).square().sum()

    x, direction = xs
    slope = (compute_loss(x + 0.01 * direction) - compute_loss(x - 0.01 * direction)).item() / 0.02
    assert (mx.grad(compute_loss)(x) * direction).sum().item() == pytest.approx(slope, rel=0.01)
    assert mx.jvp(compute_loss, [x], [direction])[1][0].item() == pytest.approx(slope, rel=0.01)
