"""Decides whether selection helped, and what to try next."""

from collections.abc import Mapping, Sequence
from math import ceil
from statistics import fmean
from typing import NamedTuple

from sbloader._rules import Adaptive, Prioritized, Rule, Uniform

_MIN_USEFUL_REDUCTION = 1.46  # about where Adaptive's default batch size first shrinks
_MIN_SAVED_FRACTION = 0.02
_MIN_EPOCH_COUNT = 3  # one pass records the losses, one measures the variance, one uses it
_MEASUREMENT_ADVICE = "To measure the gain in wall time, use sbloader.measure_speedup."


class Verdict(NamedTuple):
    headline: str
    reason: str
    advice: str
    saved_fraction: float | None = 0.0
    """Of the examples that the baseline needs for the same gradient noise; None if unknown."""


def compute_verdict(
    rule: Rule, stats: Mapping[str, float], history: Sequence[Mapping[str, float]]
) -> Verdict:
    """Count skipped examples as saved only as far as the variance reduction makes up for them."""
    reduction = stats["variance_reduction"]
    skipped_fraction = 1 - stats["examples_trained"] / max(stats["examples_baseline"], 1)
    is_reduction_useful = reduction >= _MIN_USEFUL_REDUCTION
    if isinstance(rule, Uniform) or (isinstance(rule, Prioritized) and rule.keep == 1):
        reason = f"{type(rule).__name__}(keep={rule.keep:g}) is a control, not a way to save work."
        if rule.keep < 1:
            reason += " It skips examples at random, which is the same as training for less time."
        advice = (
            f"Try the default rule: it would have had a variance reduction of {reduction:.2f}x."
            if is_reduction_useful
            else "The losses do not yet show that another rule would gain either."
        )
        return Verdict("No gain", reason, advice)
    if isinstance(rule, Prioritized) and history:
        gain = fmean(min(entry["variance_reduction"], 1 / rule.keep) for entry in history)
        saved_fraction = 1 - 1 / max(gain, 1)
    elif isinstance(rule, Adaptive | Prioritized):
        saved_fraction = skipped_fraction if history else 0
    else:
        return Verdict(
            "Gain unknown",
            f"{type(rule).__name__} skipped {skipped_fraction:.0%} of the backward passes, but the "
            "losses alone cannot tell whether that beats a shorter baseline run.",
            _MEASUREMENT_ADVICE,
            None,
        )
    if saved_fraction >= _MIN_SAVED_FRACTION:
        reason = (
            f"The baseline needs {1 / (1 - saved_fraction):.2f}x as many examples for gradients "
            "of the same estimated noise."
        )
        advice = _MEASUREMENT_ADVICE
        if reduction * rule.keep < 1 and rule.keep < 1:
            advice = (
                f"keep={rule.keep:g} skips more than the variance reduction makes up for: raise "
                "it, or use the default rule."
            )
        return Verdict("Selection helped", reason, advice, saved_fraction)
    if stats["epoch"] * rule.keep < _MIN_EPOCH_COUNT:
        return Verdict(
            "No gain yet",
            "Selection needs about two passes over the data to measure the losses.",
            "Train for more epochs, then write the report again.",
        )
    if not is_reduction_useful:
        return Verdict(
            "No gain",
            "The losses are too similar for importance sampling to reduce the gradient noise.",
            "Train for longer if the loss is still falling; otherwise the baseline is as good.",
        )
    return Verdict(
        "No gain yet",
        f"The variance reduction is now {reduction:.2f}x, but the run has not made use of it.",
        "Train for more epochs. If the batch size cannot shrink (min_batch_size, or a custom "
        f"batch_sampler), try Prioritized(keep={ceil(20 / reduction) / 20:g}).",
    )
