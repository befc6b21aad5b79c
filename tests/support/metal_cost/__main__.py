"""Prints the counts of every kernel, and fails if one spills, misses its target or regresses."""

import argparse
import json
import sys

from support.metal_cost.cases import list_cases
from support.metal_cost.listing import count_instructions
from support.metal_cost.targets import RECORD_PATH, find_violations, get_mlx_ratio
from support.metal_cost.toolchain import compile_kernels, install_toolchain


def main():
    parser = argparse.ArgumentParser(prog="metal_cost", description=__doc__)
    parser.add_argument("--record", action="store_true", help=f"rewrite {RECORD_PATH.name}")
    options = parser.parse_args()
    mesa_version, cases = install_toolchain(), list(list_cases())
    listings = compile_kernels([case.source for case in cases])
    results = {
        (case.kernel, case.variant): count_instructions(listing, case.weight_count)
        for case, listing in zip(cases, listings, strict=True)
    }

    print(f"Mesa {mesa_version}, Apple M1. This compiler is not Apple's, and nothing is run.")
    print("Rows count the decode loop per 64 multiply-adds, or the whole kernel [n] of a call.\n")
    row = "{:18}{:32}{:>13}{:>13}{:>6}{:>7}{:>10}{:>7}{:>8}".format
    print(
        row(
            "kernel",
            "variant",
            "instructions",
            "quarter-rate",
            "cost",
            "/ MLX",
            "registers",
            "spills",
            "threads",
        )
    )
    for key, counts in results.items():
        ratio = get_mlx_ratio(results, *key)
        costs = round(counts.instructions), round(counts.quarter_rate), counts.cost
        print(row(*key, *costs, f"{ratio:.2f}" if ratio else "", *counts[2:]))

    if options.record:
        costs = {" ".join(key): counts.cost for key, counts in results.items() if key[0] != "MLX"}
        RECORD_PATH.write_text(json.dumps({"mesa": mesa_version, "costs": costs}, indent=2) + "\n")
    record = json.loads(RECORD_PATH.read_text())
    if violations := list(find_violations(results, record["costs"])):
        hint = f"Mesa {record['mesa']} recorded the costs. `make metal-cost RECORD=1` updates them."
        sys.exit("\n".join(["", *violations, hint]))


main()
