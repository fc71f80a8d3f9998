"""The report's charts, as base64 SVG. They contain no text from the user's data."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from io import BytesIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sbloader._arrays import Floats, Indices

_COLOR = "#2b6cb0"
_CURVE_TITLES = {
    "train_loss": "Training loss (unbiased)",
    "variance_reduction": "Variance reduction",
    "batch_size": "Batch size",
}


def plot_curves(history: Sequence[Mapping[str, float]]) -> dict[str, str]:
    """Return a chart for each quantity in `history`, by title. Epochs count from 1."""
    charts = {}
    epochs = [entry["epoch"] + 1 for entry in history]
    for key, title in _CURVE_TITLES.items():
        figure, axes = _create_figure(width=3.6, has_integer_x=True)
        axes.axhline(0, linewidth=0)  # includes 0 in the y range
        if key == "variance_reduction":
            axes.axhline(1, color="#718096", linestyle="--", linewidth=1)
        values = [entry[key] for entry in history]
        axes.plot(epochs, values, color=_COLOR, marker="." if len(epochs) <= 40 else "")
        axes.set_xlabel("epoch")
        axes.set_title(title, loc="left", fontsize=11)
        charts[title] = _encode_svg(figure)
    return charts


def plot_loss_histogram(losses: Floats) -> str:
    losses = losses.astype(np.float64)
    low, high = losses.min(), losses.max()
    margin = 0 if high > low else max(abs(low), 1) / 2
    counts, edges = np.histogram(losses, 60, (low - margin, high + margin))
    return _plot_histogram(counts, edges, "last recorded loss", has_integer_x=False)


def plot_sample_count_histogram(sample_counts: Indices) -> str:
    counts = np.bincount(sample_counts)
    bin_width = -(-len(counts) // 80)
    starts = np.arange(0, len(counts), bin_width)
    edges = np.append(starts, starts[-1] + bin_width) - 0.5
    binned_counts = np.add.reduceat(counts, starts)
    return _plot_histogram(binned_counts, edges, "times trained on", has_integer_x=True)


def _plot_histogram(counts: Indices, edges: Floats, label: str, has_integer_x: bool) -> str:
    figure, axes = _create_figure(5.4, has_integer_x)
    axes.stairs(counts, edges, fill=True, color=_COLOR)
    axes.set(xlabel=label, ylabel="examples", yscale="log", ylim=(0.5, 2 * counts.max()))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter("{x:,.0f}")
    return _encode_svg(figure)


def _create_figure(width: float, has_integer_x: bool) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, 2.4))
    # Fixed margins: a layout engine would draw every figure twice.
    figure.subplots_adjust(left=0.18, right=0.97, bottom=0.19, top=0.89)
    axes = figure.subplots()
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=has_integer_x, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _encode_svg(figure: Figure) -> str:
    file = BytesIO()
    metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(file, format="svg", metadata=metadata)
    return b64encode(file.getvalue()).decode()
