"""The entry point for torch and ffcv loaders."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn, Self, cast

import torch
from torch import Tensor, nn

from sbloader._distributed import ShardOptions
from sbloader._rules import Rule
from sbloader._selector import Selector
from sbloader.torch._distributed import check_sharding, get_shard_options, is_initialized
from sbloader.torch._frameworks import check_lightning_caller, signal_last_batch
from sbloader.torch._scoring import check_sharded_scoring, eval_mode
from sbloader.torch._sources import create_source
from sbloader.torch._sources.wrappers import unwrap_loader

type Score[Batch] = Callable[[Any, Batch], object]


class SelectiveLoader[Batch](Selector[Batch]):
    """Wraps a loader and yields `(indices, batch)` for the examples worth a backward pass.

    Args:
        loader: A torch DataLoader, or a loader of ffcv, timm, Fabric, accelerate, WebDataset or
            torchdata. It is left unchanged.
        rule: How to select; by default `Adaptive()`, or the rule of a loaded state.
        model: What `score` runs.
        score: `score(model, batch)` returns one score per example, for rules that run forward
            passes. It is called without gradients and in eval mode.
        seed: Determines every choice, together with the recorded losses. By default it is drawn
            once from the loader's `generator`, or from torch's global one. Ranks that share data
            use rank 0's.
        shard: Whether the ranks of torch.distributed hold the same data, to be split between
            them (the default), or different data. Streams must specify it.
        merge: `merge(batches)` joins batches of different padded lengths into one, for
            SelectiveBackprop and Katharopoulos.
        lengths: One length for each dataset index. The selected examples are then batched with
            others of similar length, which saves padding.

    Attributes:
        yields_numpy_indices: For frameworks that move every tensor of a batch to the device.
        syncs_before_saving: For frameworks that call `state_dict` on every rank, before any hook
            could call `sync`.
    """

    def __init__(
        self,
        loader: Iterable[Batch],
        rule: Rule | None = None,
        *,
        model: nn.Module | None = None,
        score: Score[Batch] | None = None,
        seed: int | None = None,
        shard: bool | None = None,
        merge: Callable[[list[Batch]], Batch] | None = None,
        lengths: object = None,
    ) -> None:
        unwrapped = unwrap_loader(loader, shard)
        source, shard = create_source(unwrapped, merge), unwrapped.shard
        if score is not None and not isinstance(model, nn.Module):
            raise ValueError("score(model, batch) needs a model to put in eval mode. Pass model=.")
        scorer = None if score is None or model is None else partial(_score_batch, score, model)
        self.loader: Any = loader
        self._inner_loader, self._model = unwrapped.loader, model
        self.yields_numpy_indices = self.syncs_before_saving = False
        self._shard, self._is_stream = shard, source.get_layout().dataset_size is None
        seed = _draw_seed(unwrapped.loader) if seed is None else seed
        super().__init__(source, rule, scorer, seed, lengths)
        if is_initialized():
            self._check_ranks()
            # Now, so that one rank alone may call len() later.
            self._step_counter.synchronize(source.get_layout(), self._get_shard_options())

    def _get_shard_options(self) -> ShardOptions:
        return get_shard_options(self._shard, self._is_stream)

    def _check_ranks(self) -> None:
        check_sharding(self._shard, self._source.get_layout())
        if self._model is not None and self._get_shard_options().world.size > 1:
            has_shared_plan = not self._is_stream and self._shard is not False
            check_sharded_scoring(self._model, self.rule, has_shared_plan)

    def set_epoch(self, epoch: int) -> None:
        if not self.syncs_before_saving:  # which SelectionCallback sets
            check_lightning_caller(is_state_lost=epoch > 0 and self._cursor.epoch < 0)
        super().set_epoch(epoch)

    def __iter__(self) -> Iterator[tuple[Tensor, Batch]]:
        """One epoch. The indices are an int64 tensor on the CPU, where they should stay."""
        self._check_ranks()
        count_remaining = None if self._is_stream else lambda: len(self) - self.step
        for indices, batch in signal_last_batch(self._iterate_epoch(), count_remaining):
            as_is = self.yields_numpy_indices
            yield cast(Tensor, indices) if as_is else torch.from_numpy(indices), batch

    @property
    def dataset(self) -> Any:
        """The wrapped loader's dataset, which the indices refer to."""
        return self._inner_loader.dataset

    @property
    def batch_size(self) -> int | None:
        """The wrapped loader's batch size. `stats()` has the current one."""
        layout = self._source.get_layout()
        return None if layout.has_fixed_batches else layout.batch_size

    @property
    def sampler(self) -> Self:
        """The loader itself, so that `loader.sampler.set_epoch(epoch)` keeps working."""
        return self

    @property
    def batch_sampler(self) -> NoReturn:
        """Absent. accelerate's skip_first_batches reads it to rebuild a stock DataLoader."""
        raise AttributeError(
            "A SelectiveLoader has no batch_sampler. In place of skip_first_batches(loader, step), "
            "call loader.seek(step) and iterate the loader itself."
        )

    def state_dict(self) -> dict[str, Any]:
        if self.syncs_before_saving:
            self.sync()
        return super().state_dict()


def _score_batch[Batch](score: Score[Batch], model: nn.Module, batch: Batch) -> object:
    with eval_mode(model):
        return score(model, batch)


def _draw_seed(loader: object) -> int:
    """Draw from the generator that would have shuffled `loader`."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    owners = (getattr(batch_sampler, "sampler", None), getattr(loader, "sampler", None), loader)
    generators = (getattr(owner, "generator", None) for owner in owners)
    generator = next((g for g in generators if isinstance(g, torch.Generator)), None)
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))
