"""Draws the README's chart from the table in docs/performance.md, so that the two cannot disagree.

python bench/chart.py
"""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
#: The first cells of the rows to draw. Each begins with its engine.
JOBS = (
    "llama.cpp: decode at 512 tokens",
    "llama.cpp: decode at 7,680 tokens",
    "llama.cpp: prefill at 7,680 tokens",
    "ONNX Runtime: decode at 4,096 tokens",
    "ONNX Runtime: prefill at 4,096 tokens",
    "transformers: decode at 4,096 tokens, float32",
    "transformers: decode at 7,168 tokens, bfloat16",
    "transformers: serve 16 prompts",
    "transformers: embed 96 texts",
)
COLORS = {"llama.cpp": "#1f6fb2", "ONNX Runtime": "#7a5aa6", "transformers": "#d9772b"}


def read_ratios() -> list[float]:
    lines = (DOCS / "performance.md").read_text("utf-8").splitlines()
    header, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|"))
    by_name = {row[0]: row for row in rows}
    return [float(by_name[job][header.index("times as fast")]) for job in JOBS]


def draw(ratios: list[float]) -> Figure:
    figure = Figure(figsize=(8, 2.9), dpi=110, layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(JOBS, ratios, 0.7, color=[COLORS[job.partition(":")[0]] for job in JOBS])
    axes.bar_label(bars, fmt="{:.1f}x", padding=4)
    axes.axvline(1, color="#333333", linewidth=1, linestyle="--")
    axes.set_xticks([1], ["the engine's own attention"])
    axes.set_xlim(0, 1.1 * max(ratios))
    axes.set_ylim(len(JOBS) - 0.4, -0.6)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title("Speed of the whole job with Fourstroke", loc="left", fontsize=11, fontweight="bold")
    return figure


if __name__ == "__main__":
    # The ratios travel with the picture, so that a test can tell when it is out of date.
    ratios = read_ratios()
    draw(ratios).savefig(DOCS / "images/whole-jobs.png", metadata={"Description": str(ratios), "Software": None})
