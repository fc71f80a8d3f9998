"""The printable result of `measure_speedup`."""

from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING

from sbloader._speedup.analysis import CONFIDENCE, Runs, Speedup, compute_speedup, estimate_interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class SpeedupResult:
    rule: str
    runs: Runs
    baseline: list[Runs]
    """Shortest first."""
    variance_reduction: float
    """In the rule's last epoch, averaged over seeds."""

    @property
    def speedup(self) -> Speedup:
        return compute_speedup(self.baseline, self.runs)

    @property
    def interval(self) -> tuple[Speedup, Speedup] | None:
        return estimate_interval(self.baseline, self.runs)

    def _get_verdict(self) -> str:
        if self.interval is None:
            return "One seed gives no interval: pass seeds=3 or more."
        lower, upper = self.interval
        interval = f"{CONFIDENCE:.0%} interval: {lower} to {upper}."
        if min(self.baseline, key=lambda runs: runs.mean_error) is self.baseline[0]:
            return f"{interval} The baseline's shortest run is its best: train for fewer epochs."
        if lower.ratio > 1 and lower.bound != "at most":
            return f"{interval} Selection saves time."
        if upper.ratio < 1 and upper.bound != "at least":
            return f"{interval} A shorter baseline run is faster."
        return f"{interval} No saving beyond the spread between seeds."

    def __repr__(self) -> str:
        name = self.rule.partition("(")[0]
        rows = [*(("baseline", runs) for runs in self.baseline), (name, self.runs)]
        lines = [
            f"Speed-up of {self.rule} at equal error: {self.speedup}",
            self._get_verdict(),
            f"Variance reduction in the last epoch: {self.variance_reduction:.2f}",
            f"{'':<18}{'epochs':>7}{'seconds':>10}   error ± standard deviation",
        ]
        lines += [
            f"{label:<18}{runs.epochs:>7g}{runs.mean_seconds:>10.2f}   "
            f"{runs.mean_error:.4g} ± {runs.error_spread:.2g}"
            for label, runs in rows
        ]
        return "\n".join(lines)

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """Return a figure of error against time, and save it to `path` if given."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        plot_runs(axes, self.baseline, "baseline", "black")
        plot_runs(axes, [self.runs], self.rule, "tab:red")
        axes.set(title=f"Speed-up at equal error: {self.speedup}", ylabel="validation error")
        axes.legend(frameon=False)
        if path is not None:
            figure.savefig(path)
        return figure


def plot_runs(axes: "Axes", curve: list[Runs], label: str, color: str | None) -> None:
    """Plot each length's mean error against its mean time, with one standard deviation."""
    from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

    seconds, errors = [r.mean_seconds for r in curve], [r.mean_error for r in curve]
    spreads = [runs.error_spread for runs in curve]
    axes.errorbar(seconds, errors, spreads, label=label, color=color, marker="o", elinewidth=0.8)
    axes.set(xlabel="seconds of training", xscale="log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
