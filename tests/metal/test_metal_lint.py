"""The shaders conform to Metal 3.1, and the linter detects a violation of each rule."""

from functools import partial
from pathlib import Path

import pytest
from support import metal_emulator
from support.backends import Mlx
from support.cases import DTYPES, make_experts, make_normal, make_projection

pytestmark = pytest.mark.emulator

ROOT = Path(__file__).parents[2]


def lint(source):
    from support.metal_emulator.lint import lint

    return lint(source)


SAMPLES = [
    ("cannot initialize", "void f(device float* a) { threadgroup float* b = a; }"),
    ("cannot initialize", "float4 f(half4 a) { return a; }"),
    ("cast across address spaces", "void f(device float* a) { (threadgroup float*)a; }"),
    ("read-only", "void f(constant float* a) { a[0] = 1.0f; }"),
    ("program-scope variable", "constexpr int kSize = 4;"),
    ("program-scope variable", "struct A { static constexpr int kSize = 4; };"),
    ("type double", "double f() { return 1; }"),
    ("static local", "int f() { static int count = 0; return count; }"),
    ("loses floating-point precision", "bfloat f(float a) { return a; }"),
    ("without an address space", "void f(float* a) {}"),
    ("without an address space", "void f(const float& a) {}"),
    ("without an address space", "struct A { const uchar* data; };"),
    ("without an address space", "float* f(thread float* a) { return a; }"),
    ("without an address space", "uint f(thread float* a) { return *(uint*)a; }"),
    ("lambda", "int f() { return [] { return 1; }(); }"),
    ("recursion", "int f(int n) { return n > 0 ? f(n - 1) : 0; }"),
    (
        "recursion",
        "template <int N> int f() { return f<1 - N>(); } int g() { return f<0>(); }",
    ),
    ("reserved word", "void f(int fragment) {}"),
    ("goto", "void f() { again: goto again; }"),
    ("new", "void f() { new int; }"),
    ("throw", "void f() { throw 1; }"),
    ("buffer index over 30", "[[kernel]] void f(device float* a [[buffer(31)]]) {}"),
    (
        "used twice",
        "[[kernel]] void f(device int* a [[buffer(0)]], device int* b [[buffer(0)]]) {}",
    ),
    ("without an attribute", "[[kernel]] void f(uint lane) {}"),
    ("unknown attribute", "[[kernel]] void f(uint i [[thread_postion_in_grid]]) {}"),
    ("over 32 KB", "void f() { threadgroup float a[4096]; threadgroup half b[2][4097]; }"),
    ("member function", "struct A { int f() { return 1; } };"),
    ("derived class", "struct A {}; struct B : A {};"),
    ("include of <vector>", "#include <vector>"),
    ("C++17", "void f() { if constexpr (true) {} }"),
]


@pytest.mark.parametrize(("expected_message", "sample"), SAMPLES)
def test_each_rule_has_a_failing_sample(expected_message, sample):
    assert any(expected_message in message for message in lint(sample))


@pytest.mark.parametrize(
    ("dtype", "formats"),
    list(
        zip(
            DTYPES,
            [
                ("q4_k", "affine3-g32", "mxfp8"),
                ("nvfp4", "bfloat16", "iq4_xs"),
                ("mxfp4", "float32", "affine1-g128"),
            ],
            strict=True,
        )
    ),
    ids=str,
)
def test_shaders_pass_lint(rng, dtype, formats):
    experts, shared = (make_experts(rng, count=n, format=formats, bias=True) for n in (4, 1))
    router = make_projection(rng, (4, experts.hidden), formats[1], bias=True)
    sources = set()
    for tokens in (1, 2, 16):
        x = make_normal(rng, tokens, experts.hidden, dtype=dtype)
        options = {
            "shared": shared,
            "shared_gate": x[0],
            "norm_weight": x[0],
            "residual": x,
            "bias": x[0, :4],
        }
        call = partial(Mlx().moe_block, x, router, experts, 2, **options)
        sources.update(metal_emulator.trace_kernels(call).sources)
    kernels = {
        name: s for s in sorted(sources, key=len) for name in metal_emulator.source.parse_kernels(s)
    }
    shaders = {f"moe_{path.stem}" for path in (ROOT / "metal/moe").iterdir()}
    assert kernels.keys() == shaders - {"moe_layer", "moe_routing"}
    for source in kernels.values():
        assert lint(source) == set()
