"""Datasets that gather a batch with array operations, so loading costs little next to the model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from examples.settings import Settings
from examples.task import Split

Batch = tuple[Tensor, Tensor]


class ArrayDataset(Dataset[Batch]):
    def __init__(self, split: Split) -> None:
        self.inputs, self.labels = split

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Batch:
        inputs, labels = self.__getitems__([index])
        return inputs[0], labels[0]

    def __getitems__(self, indices: list[int]) -> Batch:
        rows = np.array(indices)
        return torch.from_numpy(self._gather_inputs(rows)), torch.from_numpy(self.labels[rows])

    def _gather_inputs(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        return self.inputs[rows]


class AugmentedImages(ArrayDataset):
    """Translates each image by up to `shift` pixels and, with `flip`, mirrors it at random."""

    def __init__(self, split: Split, shift: int, flip: bool) -> None:
        self.shape = split.inputs.shape[1:]
        padded = np.pad(split.inputs, ((0, 0), (shift, shift), (shift, shift), (0, 0)))
        # Mirrored copies are stored, which makes a batch one gather of contiguous pixel rows.
        views = np.stack([padded, padded[:, :, ::-1]]) if flip else padded[None]
        super().__init__(Split(views.reshape(*views.shape[:3], -1), split.labels))

    def _gather_inputs(self, rows: NDArray[np.intp]) -> NDArray[Any]:
        height, width, channels = self.shape
        windows = sliding_window_view(self.inputs, (height, width * channels), (2, 3))
        windows = windows[:, :, :, ::channels]
        view_count, _, offset_count = windows.shape[:3]
        view, top, left = torch.randint(view_count * offset_count * 2**20, (3, len(rows))).numpy()
        crops = windows[view % view_count, rows, top % offset_count, left % offset_count]
        return crops.reshape(-1, *self.shape)


class DeviceImages(Dataset[Batch]):
    """As AugmentedImages, with the images kept and augmented on a GPU."""

    def __init__(self, split: Split, shift: int, flip: bool, device: torch.device) -> None:
        images = torch.tensor(split.inputs, device=device)
        self.images = torch.nn.functional.pad(images, (0, 0, shift, shift, shift, shift))
        self.labels = torch.tensor(split.labels, device=device)
        # The row and the column indices of every crop.
        offsets = torch.arange(2 * shift + 1, device=device)[:, None]
        self.rows, columns = (offsets + torch.arange(n, device=device) for n in images.shape[1:3])
        self.columns = torch.cat([columns, columns.flip(1)]) if flip else columns

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, indices: list[int]) -> Batch:
        crops = [torch.randint(len(each), (len(indices),)) for each in (self.rows, self.columns)]
        choices = torch.stack([torch.from_numpy(np.array(indices)), *crops])
        choices = choices.pin_memory() if self.labels.is_cuda else choices
        examples, rows, columns = choices.to(self.labels.device, non_blocking=True)
        pixels = examples[:, None, None], self.rows[rows, :, None], self.columns[columns, None]
        return self.images[pixels], self.labels[examples]


def resolve_device(settings: Settings) -> torch.device:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(default if settings.device == "auto" else settings.device)


def collate_texts(batch: Batch) -> Batch:
    """Pad to the batch's longest text. Padding has token id 0."""
    tokens, labels = batch
    return tokens[:, : int(tokens.any(0).sum())], labels


def identity_collate(batch: Any) -> Any:
    return batch


def build_dataloader(
    dataset: Dataset[Batch], settings: Settings, collate: Callable[[Any], Any] = identity_collate
) -> DataLoader[Batch]:
    return DataLoader(
        dataset,
        settings.batch_size,
        shuffle=True,
        drop_last=True,
        collate_fn=collate,
        num_workers=settings.workers,
        persistent_workers=settings.workers > 0,
        pin_memory=resolve_device(settings).type == "cuda"
        and not isinstance(dataset, DeviceImages),
    )
