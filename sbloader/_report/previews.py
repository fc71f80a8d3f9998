"""Converts single examples to thumbnails or text."""

import random
import sys
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from io import BytesIO
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sbloader._arrays import is_tensor, to_numpy

_THUMBNAIL_SIZE = 128  # pixels
_MAX_TEXT_LENGTH = 400  # characters
_CONTENT_KEYS = ("image", "img", "pixel_values", "text", "sentence")
_LABEL_KEYS = ("label", "labels", "target")


class Preview(NamedTuple):
    png: str | None
    """Base64."""
    text: str | None
    label: object


def split_example(example: object) -> tuple[object, object]:
    """Return the content and the scalar label, or None, of a value, a tuple or a mapping."""
    content: object = example
    label: Any = None
    if isinstance(example, Mapping):
        features = {key: value for key, value in example.items() if key not in _LABEL_KEYS}
        content = next((example[key] for key in _CONTENT_KEYS if key in example), features)
        label = next((example[key] for key in _LABEL_KEYS if key in example), None)
    elif isinstance(example, tuple | list) and example and not _is_number_row(example):
        content, label = example[0], example[1] if len(example) > 1 else None
    if hasattr(label, "shape"):
        label = to_numpy(label).item() if np.prod(label.shape) == 1 else None
    return content, label if isinstance(label, str | int | float) else None


def _is_number_row(example: Sequence[object]) -> bool:
    return len(example) > 2 and all(isinstance(value, Real) for value in example)


def build_preview(example: object) -> Preview:
    content, label = split_example(example)
    image = _convert_to_image(content)
    if image is None:
        text = None if content is None else format_value(content)
        is_truncated = text is not None and len(text) > _MAX_TEXT_LENGTH
        return Preview(None, text and text[:_MAX_TEXT_LENGTH] + "…" * is_truncated, label)
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    file = BytesIO()
    image.save(file, "PNG")
    return Preview(b64encode(file.getvalue()).decode(), None, label)


def format_value(value: object) -> str:
    """Return `value` as text: floats to 4 digits, arrays as lists, mappings as one line per key."""
    if isinstance(value, Mapping):
        return "\n".join(f"{key}: {format_value(item)}" for key, item in value.items())
    if is_tensor(value) or isinstance(value, np.ndarray):
        value = to_numpy(value).ravel()[:_MAX_TEXT_LENGTH].tolist()
    if isinstance(value, list | tuple):
        return ", ".join(map(format_value, value[:_MAX_TEXT_LENGTH]))
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 1e3 <= abs(float(value)) < 1e9 else f"{value:.4g}"
    return str(value)


def _convert_to_image(content: object) -> Image.Image | None:
    if isinstance(content, Image.Image):
        return content.convert("RGBA")
    if getattr(content, "ndim", 0) not in (2, 3):
        return None
    pixels = np.atleast_3d(to_numpy(content))
    if pixels.shape[0] in (1, 3, 4) and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2] not in (1, 3, 4) or pixels.dtype.kind not in "biuf" or not pixels.size:
        return None
    if pixels.dtype != np.uint8:
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        if pixels.min() < 0 or pixels.max() > 1:  # normalized: rescale to the full range
            pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
        pixels = (pixels * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global generators on exit: a dataset's augmentation draws from them."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            stack.enter_context(torch.random.fork_rng(devices))
        yield
