"""The benchmark's plots."""

from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure

from sbloader._speedup.result import plot_runs
from tools.benchmark.tables import build_curve

_ERROR_FACTORS = (1.1, 1.2, 1.4)


def _get_colors(frame: pd.DataFrame) -> dict[str, str]:
    methods = sorted(set(frame["method"]) - {"baseline"})
    palette = [*TABLEAU_COLORS, "navy", "gold", "lime"]
    return {"baseline": "black"} | dict(zip(methods, cycle(palette)))


def _create_panels(count: int) -> tuple[Figure, list[Axes]]:
    column_count = count if count < 4 else 2
    row_count = -(-count // column_count)
    figure = Figure(figsize=(max(5 * column_count, 7), 3.6 * row_count + 0.6), layout="constrained")
    panels = [figure.add_subplot(row_count, column_count, n + 1) for n in range(count)]
    for panel in panels:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _save_figure(figure: Figure, path: Path) -> None:
    handle_by_label = {
        label: handle
        for panel in figure.axes
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        handle_by_label.values(),
        handle_by_label,
        loc="outside lower center",
        ncols=min(len(handle_by_label), 3 if len(figure.axes) == 1 else 5),
        frameon=False,
    )
    figure.savefig(path, dpi=90)


def plot_error_against_time(frame: pd.DataFrame, path: Path) -> None:
    """Each point is a whole run with its own schedule."""
    workloads, colors = frame.groupby("workload", sort=False), _get_colors(frame)
    figure, panels = _create_panels(len(workloads))
    for panel, (workload, rows) in zip(panels, workloads, strict=True):
        for method, runs in rows.groupby("method"):
            plot_runs(panel, build_curve(runs), method, colors[method])
        panel.set(title=workload, ylabel="test error (%)")
    _save_figure(figure, path)


def plot_shared_schedule(frame: pd.DataFrame, output_directory: Path) -> None:
    epochs = frame.explode("curve", ignore_index=True)
    points = pd.DataFrame(epochs["curve"].tolist())
    epochs = epochs.assign(
        error=points["error"],
        seconds=points["plain_steps"] * epochs["step_seconds"],
        epoch=epochs.groupby("key").cumcount(),
    )
    _plot_time_to_error(epochs[epochs["label_noise"] == 0], output_directory / "time-to-error.png")
    _plot_learning_curves(epochs, output_directory / "learning-curves.png")
    _plot_hardest_examples(frame[frame["label_noise"] == 0], output_directory / "hardest.png")


def _plot_time_to_error(epochs: pd.DataFrame, path: Path) -> None:
    (figure, (panel,)), colors = _create_panels(1), _get_colors(epochs)
    final_error = epochs[epochs["method"] == "baseline"].groupby("key")["error"].last().mean()
    methods = epochs.groupby("method")
    width = 1 / (len(methods) + 1)
    for number, (method, rows) in enumerate(methods):
        for group, factor in enumerate(_ERROR_FACTORS):
            x = group + (number - (len(methods) - 1) / 2) * width
            times = rows[rows["error"] <= factor * final_error].groupby("key")["seconds"].min()
            if len(times) < rows["key"].nunique():
                panel.text(x, 0, f" {method}: not reached", rotation=90, ha="center", va="bottom")
            else:
                panel.bar(
                    x,
                    times.mean(),
                    width,
                    yerr=times.std(ddof=0),
                    label=method,
                    color=colors[method],
                )
    panel.set_xticks(range(3), [f"{f}x = {f * final_error:.2f}%" for f in _ERROR_FACTORS])
    panel.set(title="Time to a multiple of the baseline's final error", ylabel="seconds")
    _save_figure(figure, path)


def _plot_learning_curves(epochs: pd.DataFrame, path: Path) -> None:
    cases, colors = epochs.groupby("label_noise"), _get_colors(epochs)
    figure, panels = _create_panels(len(cases))
    for panel, (noise, rows) in zip(panels, cases, strict=True):
        means = rows.groupby(["method", "epoch"], as_index=False)[["seconds", "error"]].mean()
        for method, curve in means.groupby("method"):
            panel.plot(curve["seconds"], curve["error"], ".-", label=method, color=colors[method])
        means = means.sort_values("seconds")
        front = means["seconds"], means["error"].cummin()
        panel.step(*front, "gold", where="post", linewidth=5, zorder=1, label="Pareto front")
        panel.set(title=f"{100 * noise:g}% random labels, one shared schedule", xlabel="seconds")
        panel.set(ylabel="test error (%)", ylim=means["error"].min() * np.array([0.95, 2]))
    _save_figure(figure, path)


def _plot_hardest_examples(frame: pd.DataFrame, path: Path) -> None:
    (figure, panels), colors = _create_panels(2), _get_colors(frame)
    titles = {"confidence": "Probability of the true class", "accuracy": "Accuracy"}
    for panel, (name, title) in zip(panels, titles.items(), strict=True):
        for method, rows in frame.groupby("method"):
            values = np.mean(rows[name].tolist(), axis=0)
            percentiles = (np.arange(len(values)) + 0.5) * 100 / len(values)
            panel.plot(percentiles, values, ".-", label=method, color=colors[method])
        panel.set(title=title, xlabel="test examples, hardest first (percentile)", xlim=(0, 40))
    _save_figure(figure, path)
