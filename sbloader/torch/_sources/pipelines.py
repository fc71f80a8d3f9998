"""Reads the batch size of WebDataset and torchdata.nodes pipelines, without running them."""

import inspect
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from sbloader.torch._sources.wrappers import is_instance


def find_pipeline_batch_size(loader: object) -> int | None:
    """Return None if `loader` is not such a pipeline, and raise if it does not batch."""
    if is_instance(loader, "torchdata.nodes", "Loader"):
        batch_size, example = _inspect_node(vars(loader)["root"]), "Loader(Batcher(node, 64))"
    elif is_instance(loader, "torchdata.nodes", "BaseNode"):
        batch_size, example = None, "Loader(Batcher(node, 64))"
    elif _is_webdataset(loader) or _is_webdataset(getattr(loader, "dataset", None)):
        batch_size = _inspect_stages([loader])
        example = "WebLoader(dataset.batched(64), batch_size=None)"
    else:
        return None
    if batch_size is None:
        raise ValueError(
            f"Found no batch size in this {type(loader).__name__}. Wrap a loader that ends in "
            f"batches: SelectiveLoader({example})"
        )
    return batch_size


def _is_webdataset(value: object) -> bool:
    return is_instance(value, "webdataset", "DataPipeline")


def _inspect_stages(stages: list[Any]) -> int | None:
    """Return the size of the last batching stage, unless a later stage undoes it."""
    while stages:
        stage = stages.pop()
        name = getattr(getattr(stage, "f", None), "__name__", None)
        if name in ("_unbatched", "_unlisted"):
            break
        if name == "_batched":
            call = inspect.signature(stage.f).bind(None, *stage.args, **stage.kw)
            call.apply_defaults()
            return int(call.arguments["batchsize"])
        if isinstance(stage, DataLoader):
            if stage.batch_size is not None:
                return stage.batch_size
            stages.append(stage.dataset)
        elif _is_webdataset(stage):
            stages.extend(stage.pipeline)
    return None


def _inspect_node(node: Any) -> int | None:
    while node is not None and not is_instance(node, "torchdata.nodes", "Unbatcher"):
        if is_instance(node, "torchdata.nodes", "Batcher"):
            return int(node.batch_size)
        if isinstance(getattr(node, "sampler", None), BatchSampler):
            return int(node.sampler.batch_size)
        # With prebatch, a ParallelMapper inserts a Batcher that does not show in its output.
        node = node.source.source if getattr(node, "prebatch", None) else vars(node).get("source")
    return None
