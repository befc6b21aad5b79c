"""Draws docs/cuda-speed.svg from the layer table in docs/benchmarks.md. Needs matplotlib."""

from pathlib import Path

from matplotlib import pyplot, rcParams

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"
TABLE_HEADER = "| Shape (H, I, E, k) | Tokens | `cuda_moe` | Marlin | Humming |"


def read_speedups() -> dict[str, list[tuple[int, float]]]:
    """Returns each shape's token counts, with the faster baseline's time over `cuda_moe`'s."""
    page = (DOCS_DIRECTORY / "benchmarks.md").read_text()
    table = page[page.index(TABLE_HEADER) :].partition("\n\n")[0]
    speedups: dict[str, list[tuple[int, float]]] = {}
    for row in table.splitlines()[2:]:
        shape, token_count, *times = row.split("|")[1:6]
        if model_name := shape.partition("(")[0].strip():  # Only in a shape's first row.
            points = speedups[model_name] = []
        cuda_moe_time, *baseline_times = map(float, times)
        points.append((int(token_count), min(baseline_times) / cuda_moe_time))
    return speedups


def main() -> None:
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cuda"})
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    axes.set_xscale("log")
    axes.axhline(1, color="gray", linewidth=1)
    for model_name, points in read_speedups().items():
        token_counts, speedups = zip(*points, strict=True)
        axes.plot(token_counts, speedups, marker="o", label=model_name)
    axes.set_xticks(token_counts, map(str, token_counts))
    axes.minorticks_off()
    axes.set(
        xlabel="Tokens",
        ylabel="Speedup over the faster baseline",
        title="One layer on an H100, against Marlin and Humming",
    )
    axes.legend(frameon=False)
    figure.savefig(DOCS_DIRECTORY / "cuda-speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
