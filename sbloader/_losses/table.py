"""What is known about each example, by dataset index."""

from collections.abc import Mapping

import numpy as np

from sbloader._arrays import Floats, Indices
from sbloader._checkpoint import read_array

MAX_SAMPLE_COUNT = 60_000
_ONE = np.uint16(1)
_SAFE_INCREMENT = np.iinfo(np.uint16).max - MAX_SAMPLE_COUNT


class LossTable:
    """The last loss, its moving average and the times trained on: 10 bytes an example."""

    def __init__(self, memory: float) -> None:
        self._memory = memory
        self.last_losses: Floats = np.empty(0, np.float32)
        self._averages: Floats = np.empty(0, np.float32)
        self.sample_counts: Indices = np.empty(0, np.uint16)
        self.seen_count = 0

    def __len__(self) -> int:
        return len(self.last_losses)

    def resize(self, dataset_size: int) -> None:
        """Append unseen rows for examples that were added to the dataset."""
        added_count = dataset_size - len(self)
        if added_count < 0:
            raise ValueError(
                f"The dataset shrank from {len(self)} to {dataset_size} examples, so stored "
                "losses may belong to other indices. Keep the dataset and exclude examples with "
                "a sampler, or build a new SelectiveLoader."
            )
        if added_count:
            padding = (0, added_count)
            self.last_losses = np.pad(self.last_losses, padding, constant_values=np.nan)
            self.sample_counts = np.pad(self.sample_counts, padding)
            self._averages = np.pad(self._averages, padding, constant_values=np.nan)

    def increment_sample_counts(self, indices: Indices) -> None:
        """Count one training pass for each element, saturating at MAX_SAMPLE_COUNT."""
        counts = self.sample_counts
        for start in range(0, len(indices), _SAFE_INCREMENT):
            block = indices[start : start + _SAFE_INCREMENT]
            before = counts.take(block)
            np.add.at(counts, block, _ONE)
            if not before.all():
                unseen = np.sort(block[before == 0])
                self.seen_count += 1 + int(np.count_nonzero(np.diff(unseen)))
            if int(before.max()) + len(block) > MAX_SAMPLE_COUNT:
                counts[block] = np.minimum(counts[block], MAX_SAMPLE_COUNT)

    def write_losses(self, indices: Indices, losses: Floats) -> None:
        """Store the finite losses. Of an example's several losses, the last one stays."""
        is_finite = np.isfinite(losses)
        if not is_finite.all():
            indices, losses = indices[is_finite], losses[is_finite]
        self.last_losses.put(indices, losses)

    def compute_scores(self) -> Floats:
        """Return the moving average updated with the last losses; NaN where there is none."""
        scores = self._averages - self.last_losses
        scores *= self._memory
        scores += self.last_losses
        if (is_missing := np.isnan(scores)).any():
            np.copyto(scores, self.last_losses, where=is_missing)
        return scores

    def commit_scores(self, scores: Floats) -> None:
        """Start an epoch that was planned from `compute_scores()`.

        The average moves once an epoch, not once a record, so it does not depend on when the
        losses reached the table, and old losses decay for rarely sampled examples too.
        """
        self._averages = scores

    def get_committed_scores(self, indices: Indices) -> Floats:
        """Return the scores that the current epoch was planned from."""
        return self._averages.take(indices)

    def state_dict(self) -> dict[str, object]:
        return {"last": self.last_losses, "average": self._averages, "visits": self.sample_counts}

    def load_state_dict(self, state: Mapping[str, object], dataset_size: int) -> None:
        self.last_losses = read_array(state, "last", "f", dataset_size)
        self._averages = read_array(state, "average", "f", dataset_size)
        self.sample_counts = np.minimum(
            read_array(state, "visits", "u", dataset_size), MAX_SAMPLE_COUNT
        )
        self.seen_count = int(np.count_nonzero(self.sample_counts))
