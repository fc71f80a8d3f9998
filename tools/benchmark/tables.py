"""The benchmark's figures as Markdown tables."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from sbloader._speedup.analysis import Runs, compute_speedup, estimate_interval
from tools.benchmark.presets import STEP_FRACTIONS
from tools.markdown import format_table

_METRICS = {"error": ("test error (%)", 2), "test_loss": ("test loss", 3)}
_METRICS |= {"worst_class_error": ("worst-class error (%)", 1)}
_OPTIONAL_COLUMNS = {"passes": "passes over the data", "variance_reduction": "variance reduction"}


def build_curve(frame: pd.DataFrame) -> list[Runs]:
    """Return one method's runs by length, shortest first."""
    return [
        Runs(epochs, rows["seconds"].to_numpy(), rows["error"].to_numpy())
        for epochs, rows in frame.groupby("epochs")
    ]


def find_worse_metrics(baseline: pd.DataFrame, rows: pd.DataFrame) -> list[str]:
    """Return the metrics that exceed the baseline's by more than the combined spread."""
    ours, theirs = rows[list(_METRICS)], baseline[list(_METRICS)]
    is_worse = ours.mean() - theirs.mean() > np.hypot(ours.std(), theirs.std())
    return list(is_worse[is_worse].index)


def _format_metric(rows: pd.DataFrame, metric: str) -> str:
    digits = _METRICS[metric][1]
    return f"{rows[metric].mean():.{digits}f} ± {np.nan_to_num(rows[metric].std()):.{digits}f}"


def _iterate_comparisons(
    frame: pd.DataFrame,
) -> Iterator[tuple[list[str], pd.DataFrame, pd.DataFrame]]:
    """Yield the labels and the rows of each run of a method, with its workload's baseline rows."""
    for workload, rows in frame.groupby("workload", sort=False):
        is_baseline = rows["method"] == "baseline"
        for (method, epochs), runs in rows[~is_baseline].groupby(["method", "epochs"]):
            if is_baseline.any():
                yield [workload, method, f"{epochs:g}"], runs, rows[is_baseline]


def _count_baseline_epochs(rows: pd.DataFrame) -> float:
    """Return the length of the baseline run that has as many steps."""
    return float(rows["epochs"].iloc[0] * STEP_FRACTIONS.get(rows["method"].iloc[0], 1))


def format_speedups(frame: pd.DataFrame) -> str:
    table = []
    for labels, rows, baseline in _iterate_comparisons(frame):
        curve, (runs,) = build_curve(baseline), build_curve(rows)
        interval = estimate_interval(curve, runs)
        same_length = [each for each in curve if each.epochs == _count_baseline_epochs(rows)]
        table.append(
            [
                *labels,
                "".join(f"{each.mean_seconds / runs.mean_seconds:.2f}x" for each in same_length),
                str(compute_speedup(curve, runs)),
                " to ".join(map(str, interval or [])),
            ]
        )
    header = [
        "workload",
        "method",
        "epochs",
        "less time at equal steps",
        "speed-up at equal error",
    ]
    return format_table([*header, "its 90% interval"], table)


def format_summary(frame: pd.DataFrame) -> str:
    """Return each method's speed-up at equal error, with a column for each workload."""
    cells: dict[str, dict[str, str]] = {}
    for (workload, method, _), rows, baseline in _iterate_comparisons(frame):
        speedup = compute_speedup(build_curve(baseline), *build_curve(rows))
        cells.setdefault(method, {})[workload] = str(speedup)
    workloads = list(frame["workload"].unique())
    table = [
        [method, *(cells[method].get(workload, "") for workload in workloads)]
        for method in STEP_FRACTIONS
        if method in cells
    ]
    return format_table(["method", *workloads], table)


def format_safety(frame: pd.DataFrame) -> str:
    """Compare each run with the baseline run of as many steps."""
    table = []
    for labels, rows, baseline in _iterate_comparisons(frame):
        if len(baseline := baseline[baseline["epochs"] == _count_baseline_epochs(rows)]):
            cells = [f"{_format_metric(baseline, m)} → {_format_metric(rows, m)}" for m in _METRICS]
            worse = ", ".join(
                _METRICS[m][0].removesuffix(" (%)") for m in find_worse_metrics(baseline, rows)
            )
            table.append([*labels, f"{rows['passes'].mean():.1f}", *cells, worse or "none"])
    header = ["workload", "method", "epochs", "passes", *(title for title, _ in _METRICS.values())]
    return format_table([*header, "worse beyond the spread"], table)


def format_runs(frame: pd.DataFrame, is_timed: bool) -> str:
    columns = {"seconds": "seconds", "raw_seconds": "raw seconds"} if is_timed else {}
    columns |= {name: title for name, title in _OPTIONAL_COLUMNS.items() if name in frame}
    columns |= {"train_error": "train error (%)"}
    if not is_timed:
        columns |= {"rare_class_rate": "rarest class, predicted / true rate"}
    table = [
        [
            method,
            f"{epochs:g}",
            str(len(rows)),
            f"{rows['lr'].iloc[0]:g}",
            *(f"{rows[name].mean():.2f}".replace("nan", "") for name in columns),
            *(_format_metric(rows, metric) for metric in _METRICS),
            f"{rows['error'].max():.2f}",
        ]
        for (method, epochs), rows in frame.groupby(["method", "epochs"])
    ]
    header = ["method", "epochs", "seeds", "lr", *columns.values()]
    return format_table([*header, *(t for t, _ in _METRICS.values()), "highest error (%)"], table)


def format_page(frame: pd.DataFrame, is_timed: bool) -> str:
    parts = [
        "# Benchmark results",
        "Written by `python -m tools.benchmark`. ± is the standard deviation over seeds.",
    ]
    lengths = frame[frame["method"] != "baseline"].groupby(["workload", "method"])["epochs"]
    is_known = frame["method"].isin(["baseline", *STEP_FRACTIONS]).all()
    if is_timed and is_known and lengths.nunique().eq(1).all():
        parts += ["## Speed-up at equal error", format_summary(frame)]
    if is_timed:
        parts += ["## Speed-up", format_speedups(frame)]
    else:
        parts += ["## Against the baseline with as many steps", "Cells read baseline → method."]
        parts.append(format_safety(frame))
    for workload, rows in frame.groupby("workload", sort=False):
        parts += [f"## {workload}", format_runs(rows, is_timed)]
    return "\n\n".join(parts) + "\n"
