"""A loader without dataset indices, as a source of batches."""

from collections.abc import Generator

from torch.utils.data import DataLoader, default_collate

from sbloader._arrays import Indices
from sbloader._source import Layout, StreamSource
from sbloader.torch._sources.batch_indexing import BatchIndexer, Merge
from sbloader.torch._sources.private_loader import PrivateLoader
from sbloader.torch._sources.wrappers import UnwrappedLoader


class LoaderStream[Batch](StreamSource[Batch]):
    """A DataLoader over an IterableDataset, or a pipeline that yields batches."""

    def __init__(
        self, unwrapped: UnwrappedLoader, batch_size: int | None, merge: Merge | None
    ) -> None:
        if batch_size is None:
            raise ValueError(
                "A stream needs its DataLoader's batch_size. Yield single examples from the "
                "dataset and let the DataLoader batch them."
            )
        loader = unwrapped.loader
        self._unwrapped, self._batch_size = unwrapped, batch_size
        self._private_loader = PrivateLoader(loader) if isinstance(loader, DataLoader) else None
        self._indexer = BatchIndexer(getattr(loader, "collate_fn", None) is default_collate, merge)
        self.get_layout().check_not_empty()

    def get_layout(self) -> Layout:
        try:
            return Layout(None, len(self._unwrapped.loader) * self._batch_size, self._batch_size)
        except TypeError:
            return Layout(None, None, self._batch_size)

    def set_epoch(self, epoch: int, is_explicit: bool) -> None:
        self._unwrapped.set_dataset_epoch(epoch, is_explicit)

    def read_batches(self, seed: int) -> Generator[tuple[int, Batch], None, None]:
        private, unwrapped = self._private_loader, self._unwrapped
        batches = iter(unwrapped.loader) if private is None else private.create_iterator(seed)
        for batch in unwrapped.apply_stages(batches):
            yield self._indexer.count_rows(batch, self._batch_size), batch

    def take_rows(self, batches: list[Batch], lengths: list[int], rows: Indices) -> Batch:
        return self._indexer.take_rows(batches, lengths, rows)
