"""Calls the user's `score` function."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sbloader._arrays import Array, Floats, Indices, to_array, to_numpy
from sbloader._sampling import impute_scores
from sbloader._statistics import Statistics
from sbloader._validation import check_per_example_shape


@dataclass(frozen=True)
class Scorer[Batch]:
    """Validates the function's result, and counts the examples scored."""

    function: Callable[[Batch], object]
    statistics: Statistics

    def score_on_device(self, indices: Indices, batch: Batch) -> Array:
        scores = to_array(self.function(batch))
        check_per_example_shape("The result of score", tuple(scores.shape), len(indices))
        self.statistics.add_count("examples_scored", len(indices))
        return scores

    def score_on_host(self, indices: Indices, batch: Batch) -> Floats:
        """Return finite float32 scores."""
        return impute_scores(to_numpy(self.score_on_device(indices, batch)).astype(np.float32))
