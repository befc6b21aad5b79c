"""What the counts must satisfy. `results` maps each (kernel, variant) to its `Counts`."""

from pathlib import Path

RECORD_PATH = Path(__file__).with_name("costs.json")

_TUNED_FORMATS, _TUNED_RATIO, _TUNED_THREADS = ("affine4-", "mxfp4"), 0.67, 832


def get_mlx_ratio(results, kernel, variant):
    mlx = results.get(("MLX", variant))
    return results[kernel, variant].cost / mlx.cost if mlx and kernel != "MLX" else None


def find_violations(results, recorded_costs):
    for (kernel, variant), counts in results.items():
        if kernel == "MLX":
            continue
        name, is_tuned = f"{kernel} {variant}", variant.startswith(_TUNED_FORMATS)
        if counts.spilled_bytes:
            yield f"{name} spills {counts.spilled_bytes} bytes."
        if name not in recorded_costs:
            yield f"{name} has no recorded cost."
        elif counts.cost > recorded_costs[name]:
            yield f"{name} costs {counts.cost}, above the recorded {recorded_costs[name]}."
        max_ratio = _TUNED_RATIO if is_tuned else 1
        if (ratio := get_mlx_ratio(results, kernel, variant) or 0) > max_ratio:
            yield f"{name} costs {ratio:.2f} times MLX's kernel, above {max_ratio}."
        is_one_token = kernel in ("moe_gate_up_gemv", "moe_down_gemv")
        if is_tuned and is_one_token and counts.threads < _TUNED_THREADS:
            yield f"{name} allows {counts.threads} threads, below {_TUNED_THREADS}."
