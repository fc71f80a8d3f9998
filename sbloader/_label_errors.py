"""Examples whose losses suggest a wrong label."""

from typing import Any

import numpy as np

from sbloader._arrays import Floats, Indices
from sbloader._losses.table import LossTable
from sbloader._rules.importance import ImportanceCurve
from sbloader._selector import Selector
from sbloader._validation import check_integer


def likely_label_errors(loader: Selector[Any], count: int | None = None) -> Indices:
    """Return the dataset indices of `count` (by default all) recorded examples, most suspect first.

    A model that generalizes keeps disagreeing with a wrong label, so they are ranked by their
    moving average of the loss, or by the last loss under a rule that keeps no average. The
    average counts up to twice the last excess loss, which clears examples learned since.
    """
    table = get_recorded_table(loader)
    floor = ImportanceCurve.fit(table.last_losses).floor
    scores = np.minimum(table.compute_scores(), 2 * table.last_losses - floor)
    return find_highest(scores, len(scores) if count is None else check_integer("count", count, 0))


def get_recorded_table(loader: Selector[Any]) -> LossTable:
    if not isinstance(loader, Selector):
        raise TypeError(f"Pass the SelectiveLoader or SelectiveSampler, not a {type(loader)}.")
    table = loader.get_table()
    if not len(table):
        raise ValueError("A stream has no table of losses. Use a map-style dataset.")
    if np.isnan(table.last_losses).all():
        raise ValueError(
            "No loss has been recorded yet. Train with loader.record(indices, losses) first, and "
            "with several ranks call loader.sync() on each."
        )
    return table


def find_highest(values: Floats, count: int) -> Indices:
    """Return the positions of the `count` highest values that are not NaN, highest first."""
    positions = np.flatnonzero(~np.isnan(values))
    if count < len(positions):
        positions = positions[np.argpartition(-values[positions], count)[:count]]
    return positions[np.argsort(-values[positions], kind="stable")]
