"""Recovers the DataLoader that the Trainer passed to `accelerator.prepare`."""

from typing import Any, NamedTuple

from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderShard,
    SeedableRandomSampler,
)
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

from sbloader import PoolRule, Rule
from sbloader.integrations.transformers._collation import Collator

_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)


class UnpreparedLoader(NamedTuple):
    dataloader: DataLoader[Any]
    collator: Collator
    shard: bool
    """False for a stream that accelerate has already split between the ranks."""
    lengths: list[int] | None
    """Each example's length, if the Trainer batches by length."""


def unprepare_loader(
    prepared: DataLoader[Any], rule: Rule | None, process_count: int
) -> UnpreparedLoader:
    """Return an equivalent of `prepared` that leaves sharding and length grouping to selection."""
    if not isinstance(prepared, DataLoader):
        raise TypeError(
            f"get_train_dataloader must return a torch DataLoader, got {type(prepared).__name__}. "
            "For another loader, use SelectiveLoader in a training loop with accelerate."
        )
    dataset, collator = prepared.dataset, Collator(prepared.collate_fn)
    options = {name: getattr(prepared, name) for name in _OPTIONS}
    options["collate_fn"] = collator
    shard, lengths = True, None
    if isinstance(dataset, IterableDataset):
        shard = process_count == 1 or not issubclass(type(prepared), DataLoaderShard)
        batch_size = prepared.batch_size
        if batch_size and getattr(prepared, "split_batches", False):
            batch_size //= process_count
        options |= {"batch_size": batch_size, "drop_last": prepared.drop_last}
    else:
        sampling, lengths = _recover_sampling(prepared, rule)
        options |= sampling
    return UnpreparedLoader(DataLoader(dataset, **options), collator, shard, lengths)


def _recover_sampling(
    prepared: DataLoader[Any], rule: Rule | None
) -> tuple[dict[str, Any], list[int] | None]:
    """Return the DataLoader's sampling arguments, and the lengths to group by."""
    batch_sampler: Any = prepared.batch_sampler
    split_count = 1
    if isinstance(batch_sampler, BatchSamplerShard):
        split_count = batch_sampler.num_processes if batch_sampler.split_batches else 1
        batch_sampler = batch_sampler.batch_sampler
    sampler: Any
    lengths = None
    if isinstance(batch_sampler, BatchRebalanceSampler) and rule is not None and rule.keep < 1:
        # Its batches add up to an optimizer step only in their own order, which selection changes.
        batch_count = batch_sampler.dp_size * batch_sampler.grad_accum
        sampler, lengths = None, batch_sampler.lengths
        batch_size = batch_sampler.effective_batch_size // batch_count
    elif type(batch_sampler) is BatchSampler:
        sampler, batch_size = batch_sampler.sampler, batch_sampler.batch_size // split_count
    elif batch_sampler is None or split_count > 1:
        raise ValueError(
            "Selection needs a training DataLoader with a batch_size, or with a batch_sampler and "
            "split_batches=False."
        )
    else:
        return {"batch_sampler": batch_sampler}, None
    if isinstance(rule, PoolRule) and lengths is not None:
        lengths = None  # it selects from loaded batches, which cannot be regrouped
    elif isinstance(sampler, LengthGroupedSampler) and not isinstance(rule, PoolRule):
        lengths = list(sampler.lengths)
        sampler = None
    elif isinstance(sampler, SeedableRandomSampler):
        sampler = RandomSampler(sampler.data_source, sampler.replacement, len(sampler))
    options = {"sampler": sampler, "shuffle": sampler is None, "batch_size": batch_size}
    return options | {"drop_last": batch_sampler.drop_last}, lengths
