"""The parts of `make metal-cost` that need no compiler: reading a listing, and the targets."""

import pytest
from support.metal_cost.listing import Counts, count_instructions
from support.metal_cost.targets import find_violations

LISTING = """
   0: 62 imul r1, r2, r3
   4: 62 load r4, dr2
   8: 38 wait a
   c: 7e shr r4, r4, 8
  10: ba ffma r5, r4, r6, r5
  14: 00 jmp_any -16
  18: ba ffma r5, r4, r6, r5
  1c: 00 jmp_any -28
  20: 88 stop
  24: 62 imul r1, r2, r3
CS shader: 9 instrs, 100 code size, 103 gprs, 8 uniforms, 16 scratch, 1024 threads, 2 loops
"""


def test_listing_gives_the_kernel_or_its_innermost_loop():
    assert count_instructions(LISTING) == (7, 2, 103, 16, 1024)
    loop = count_instructions(LISTING, weight_count=32)
    assert (loop.instructions, loop.quarter_rate, loop.cost) == (8, 2, 14)


@pytest.mark.parametrize(
    ("variant", "counts", "recorded_cost", "expected"),
    [
        ("mxfp4", (67, 0, 127, 0, 832), 67, None),
        ("mxfp8", (100, 0, 200, 0, 512), 100, None),
        ("mxfp4", (67, 0, 127, 4, 832), 67, "spills 4 bytes."),
        ("mxfp4", (61, 2, 127, 0, 832), 66, "costs 67, above the recorded 66."),
        ("mxfp4", (67, 0, 127, 0, 832), None, "has no recorded cost."),
        ("mxfp4", (68, 0, 127, 0, 832), 68, "costs 0.68 times MLX's kernel, above 0.67."),
        ("mxfp8", (101, 0, 127, 0, 832), 101, "costs 1.01 times MLX's kernel, above 1."),
        ("mxfp4", (67, 0, 135, 0, 768), 67, "allows 768 threads, below 832."),
    ],
)
def test_each_violation_is_reported(variant, counts, recorded_cost, expected):
    name = f"moe_down_gemv {variant}"
    results = {
        ("MLX", variant): Counts(100, 0, 80, 0, 1024),
        ("moe_down_gemv", variant): Counts(*counts),
    }
    recorded_costs = {name: recorded_cost} if recorded_cost else {}
    assert list(find_violations(results, recorded_costs)) == (
        [f"{name} {expected}"] if expected else []
    )
