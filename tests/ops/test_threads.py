"""Ops may be called from any thread, on weights created in another."""

from concurrent.futures import ThreadPoolExecutor

from support.backends import CUDA_PATHS, METAL, MLX_KERNELS, on_backends
from support.cases import assert_bitwise_equal, make_experts, make_inputs


@on_backends(MLX_KERNELS[:1], METAL, CUDA_PATHS)
def test_threads_share_experts(backend, rng, request):
    source = make_experts(rng, 256, 320, format="affine6-g32")
    experts = backend.convert(source)
    # The emulator is much slower.
    call_count = 16 if request.node.get_closest_marker("emulator") else 200
    calls = [make_inputs(rng, source, tokens) for tokens in rng.integers(1, 90, call_count)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: backend.fused_moe(*call, experts), calls))
    for call, result in zip(calls, results, strict=True):
        assert_bitwise_equal(result, backend.fused_moe(*call, experts))
