"""Running totals, and what each epoch's losses say about the gain from importance sampling."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from math import nan
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from sbloader._arrays import Floats
from sbloader._rules.importance import MAX_COUNT, ImportanceCurve

_COUNTERS = ("examples_loaded", "examples_scored", "examples_trained", "examples_baseline")
_SELECTION_TIMERS = ("seconds_planning", "seconds_scoring", "seconds_recording")
_TIMERS = (*_SELECTION_TIMERS, "seconds_total")
# Over an epoch's draws, with sampling weight w, loss l, squared gradient norm s and relative
# count c: the sums of w, w l, w s, w s / c and w c.
_SUMS = ("weight", "loss", "baseline_moment", "sampled_moment", "count")
_SUMMARY_KEYS = ("epoch", "train_loss", "variance_reduction", "batch_size")
MAX_HISTORY_LENGTH = 256


class EpochSettings(NamedTuple):
    """How an epoch samples, which is needed to interpret its losses."""

    epoch: int
    batch_size: int
    curve: ImportanceCurve
    is_weighted: bool
    """Whether the sampling weights multiply the loss. If not, the variance reduction is the one
    that sampling by `curve` would give."""


class Statistics:
    """Counters and sums cover all ranks that share the table; timers cover this rank."""

    def __init__(self) -> None:
        self._shared = dict.fromkeys((*_COUNTERS, *_SUMS), 0.0)
        self._unshared = dict(self._shared)
        self._seconds = dict.fromkeys(_TIMERS, 0.0)
        self._settings: EpochSettings | None = None
        self._history: list[dict[str, float]] = []

    def add_count(self, name: str, count: float) -> None:
        self._unshared[name] += count

    def add_seconds(self, name: str, seconds: float) -> None:
        self._seconds[name] += seconds

    @contextmanager
    def measure_time(self, name: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self._seconds[name] += perf_counter() - start

    def start_epoch(self, settings: EpochSettings) -> None:
        history = self.get_history(is_epoch_finished=True)
        history = [summary for summary in history if summary["epoch"] < settings.epoch]
        if len(history) >= MAX_HISTORY_LENGTH:  # drop the entry whose neighbors are closest
            epochs = np.array([summary["epoch"] for summary in history])
            del history[1 + int(np.argmin(epochs[2:] - epochs[:-2]))]
        self._history, self._settings = history, settings
        self._shared |= dict.fromkeys(_SUMS, 0.0)

    def add_losses(self, losses: Floats, weights: Floats | None, scores: Floats | None) -> None:
        """Accumulate fresh losses, given their sampling weights and their examples' old scores."""
        if self._settings is None:
            return
        curve, losses = self._settings.curve, losses.astype(np.float64)
        weights = np.ones(len(losses)) if weights is None else weights.astype(np.float64)
        if self._settings.is_weighted:
            counts = 1 / np.maximum(weights, 1e-9)
        elif scores is None or not curve.scale:
            counts = np.ones(len(losses))
        else:
            counts = np.nan_to_num(curve.compute_counts(scores.astype(np.float64)), nan=1.0)
        is_finite = np.isfinite(losses)
        if not is_finite.all():
            losses, weights, counts = losses[is_finite], weights[is_finite], counts[is_finite]
        norms = curve.estimate_norms(losses)
        if curve.scale and (outliers := norms > 4 * MAX_COUNT / curve.scale).any():
            # An outlier among the often sampled examples must not decide the estimate. One among
            # the rarely sampled counts in full: it is noise that the baseline would not have.
            norms[outliers & (counts > 1)] = 4 * MAX_COUNT / curve.scale
        terms = (np.ones(1), losses, norms**2, norms**2 / counts, counts)
        for name, values in zip(_SUMS, terms, strict=True):
            self._unshared[name] += float((weights * values).sum())

    def get_unshared(self) -> dict[str, float]:
        return dict(self._unshared)

    def merge_unshared(self, increments: Iterable[Mapping[str, float]]) -> None:
        """Add every rank's `get_unshared()`, this rank's included."""
        for increment in increments:
            self._shared = {name: value + increment[name] for name, value in self._shared.items()}
        self._unshared = dict.fromkeys(self._unshared, 0.0)

    def _summarize_epoch(self) -> dict[str, float] | None:
        sums, settings = self._shared, self._settings
        if settings is None or not sums["weight"]:
            return None
        sampled_moment = sums["sampled_moment"] * sums["count"] / sums["weight"]
        return {
            "epoch": settings.epoch,
            "train_loss": sums["loss"] / sums["weight"],
            "variance_reduction": sums["baseline_moment"] / sampled_moment
            if sampled_moment
            else 1.0,
            "batch_size": settings.batch_size,
        }

    def get_history(self, is_epoch_finished: bool) -> list[dict[str, float]]:
        summary = self._summarize_epoch() if is_epoch_finished else None
        return [dict(entry) for entry in self._history] + ([summary] if summary else [])

    def get_last_summary(self, is_epoch_finished: bool) -> dict[str, float]:
        summary = self._summarize_epoch() if is_epoch_finished else None
        summary = summary or (self._history[-1] if self._history else {})
        return {
            "train_loss": summary.get("train_loss", nan),
            "variance_reduction": summary.get("variance_reduction", 1.0),
        }

    def get_batch_size(self) -> int | None:
        return None if self._settings is None else self._settings.batch_size

    def get_totals(self) -> dict[str, float]:
        counters = {name: round(self._shared[name] + self._unshared[name]) for name in _COUNTERS}
        selecting = sum(self._seconds[name] for name in _SELECTION_TIMERS)
        return {**counters, **self._seconds, "seconds_selecting": selecting}

    def state_dict(self) -> dict[str, object]:
        totals = {name: value + self._unshared[name] for name, value in self._shared.items()}
        epoch = None
        if settings := self._settings:
            epoch = {
                "epoch": settings.epoch,
                "batch_size": settings.batch_size,
                "floor": settings.curve.floor,
                "scale": settings.curve.scale,
                "is_weighted": settings.is_weighted,
                "sums": {name: totals[name] for name in _SUMS},
            }
        tally = {name: totals[name] for name in _COUNTERS} | self._seconds
        return {"tally": tally, "epoch": [epoch], "history": self._history}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        tally, (epoch,) = state["tally"], state["epoch"]
        self._shared |= {name: float(tally[name]) for name in _COUNTERS}
        self._seconds = {name: float(tally[name]) for name in _TIMERS}
        self._history = [{key: entry[key] for key in _SUMMARY_KEYS} for entry in state["history"]]
        if epoch is not None:
            curve = ImportanceCurve(float(epoch["floor"]), float(epoch["scale"]))
            self._settings = EpochSettings(
                epoch["epoch"], epoch["batch_size"], curve, epoch["is_weighted"]
            )
            self._shared |= {name: float(epoch["sums"][name]) for name in _SUMS}
