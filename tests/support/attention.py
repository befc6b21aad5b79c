"""Arguments for `cached_attention`, and its comparison with the reference."""

import numpy as np

from moe_core import reference
from support.cases import BF16, F32, assert_close, make_normal

CACHES = "key_cache", "value_cache"


def make_frequencies(pair_count):
    return np.float32(10000 ** -(np.arange(pair_count) / pair_count))


def make_step(rng, shape, positions, length, capacity, dtype=BF16):
    """`shape` is Hq, Hkv, D and Dv. Cache rows from each position on hold NaN."""
    (heads, key_heads, size, value_size), batch = shape, len(positions)
    arguments = {
        "q": make_normal(rng, batch, length, heads, size, dtype=dtype),
        "k": make_normal(rng, batch, length, key_heads, size, dtype=dtype),
        "v": make_normal(rng, batch, length, key_heads, value_size, dtype=dtype),
    }
    for name, width in zip(CACHES, (size, value_size), strict=True):
        arguments[name] = np.full((batch, key_heads, capacity, width), np.nan, dtype)
        for cache, position in zip(arguments[name], positions, strict=True):
            rows = cache[:, : max(position, 0)]
            rows[...] = make_normal(rng, *rows.shape, dtype=dtype)
    return arguments | {"positions": np.array(positions)}


def make_options(rng, arguments, norm=None, pair_count=0, sinks=False, gate=False, **options):
    """`norm` is "head" or "all"."""
    q, k, v = (arguments[name] for name in "qkv")
    if norm:
        for name, x, dtype in (("q_norm", q, q.dtype), ("k_norm", k, F32)):
            size = x.shape[3] * (x.shape[2] if norm == "all" else 1)
            options[name] = rng.uniform(0.5, 1.5, size).astype(dtype)
    if pair_count:
        options["frequencies"] = make_frequencies(pair_count)
    if sinks:
        options["sinks"] = 3 * make_normal(rng, q.shape[2], dtype=F32)
    if gate:
        options["gate"] = make_normal(rng, *q.shape[:3], v.shape[3], dtype=q.dtype)
    return options


def run_step(backend, arguments):
    """Returns the output and both caches afterwards. NumPy `arguments` stay unchanged."""
    arrays = {
        name: backend.convert(value.copy() if isinstance(value, np.ndarray) else value)
        for name, value in arguments.items()
    }
    result = backend.package.cached_attention(**arrays)
    in_place = (result, *(arrays[name] for name in CACHES))
    return backend.convert_results(result if isinstance(result, tuple) else in_place)


def check_step(actual, arguments):
    """Checks the output and the new cache rows, and that no other row has changed."""
    (out, *caches), (expected, *expected_caches) = actual, reference.cached_attention(**arguments)
    dtype, is_valid = arguments["q"].dtype, ~np.isnan(expected)
    assert out.dtype == dtype
    np.testing.assert_array_equal(~np.isnan(out), is_valid)
    assert_close(np.where(is_valid, out.astype(F32), 0), np.nan_to_num(expected), dtype)
    tokens = np.arange(caches[0].shape[2]) - arguments["positions"][:, None].astype(float)
    is_new = (tokens >= 0) & (tokens < out.shape[1])
    for name, *pair in zip(CACHES, caches, expected_caches, strict=True):
        cache, expected_cache, before = (a.swapaxes(1, 2) for a in (*pair, arguments[name]))
        assert_close(cache[is_new], expected_cache[is_new], dtype)
        np.testing.assert_array_equal(cache[~is_new].astype(F32), before[~is_new].astype(F32))
