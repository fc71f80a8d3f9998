"""The number of steps in an epoch, which must be equal on all ranks."""

from sbloader._distributed import ShardOptions
from sbloader._source import Layout


class StepCounter:
    def __init__(self) -> None:
        self._agreed_batch_count: float | None = None

    def synchronize(self, layout: Layout, shards: ShardOptions) -> None:
        """Agree on one epoch length between ranks that hold different data. Collective."""
        if not shards.has_rank_local_data:
            return
        counts = shards.world.gather(layout.count_batches() or 0)
        if any(counts) and not all(counts):
            raise ValueError("Only some ranks' streams have a length. Give all or none one.")
        # A dataset can repeat examples to match the others; a stream cannot.
        is_stream = layout.dataset_size is None
        self._agreed_batch_count = min(counts) if is_stream else sum(counts) / len(counts)

    def count_steps(self, layout: Layout, shards: ShardOptions, keep: float) -> int | None:
        """Return None for a stream without a length."""
        total_batch_count, is_stream = layout.count_batches(), layout.dataset_size is None
        batch_count = total_batch_count and total_batch_count / shards.shard_count
        if shards.has_rank_local_data:
            if self._agreed_batch_count is None:
                self.synchronize(layout, shards)
            batch_count = self._agreed_batch_count or None
        elif keep == 1 and not is_stream:
            batch_count = layout.count_batches(shards.shard_count)  # as with a DistributedSampler
        if batch_count is None:
            return None
        step_count = round(keep * batch_count)
        return max(min(step_count, int(batch_count)) if is_stream else step_count, 1)
