"""Collects the report's content and renders its template."""

from collections.abc import Callable, Sequence
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from sbloader._label_errors import find_highest, get_recorded_table, likely_label_errors
from sbloader._report.charts import plot_curves, plot_loss_histogram, plot_sample_count_histogram
from sbloader._report.classes import compute_class_fractions, encode_labels, filter_label_errors
from sbloader._report.previews import (
    Preview,
    build_preview,
    format_value,
    preserve_random_state,
    split_example,
)
from sbloader._report.verdict import compute_verdict
from sbloader._rules import describe_rule
from sbloader._selector import Selector
from sbloader._validation import check_integer

_MAX_CLASS_ROWS = 40


def report(
    loader: Selector[Any],
    path: str | PathLike[str],
    *,
    show: Callable[[int], object] | None = None,
    labels: object = None,
    classes: Sequence[str] | None = None,
    count: int = 20,
) -> None:
    """Write a self-contained HTML page on whether selection helped, and on what the losses show.

    Loads only the examples shown, never communicates, and leaves the training state and the
    global random generators unchanged.

    Args:
        loader: A SelectiveLoader or SelectiveSampler that has recorded losses.
        path: The file to write.
        show: `show(index)` returns an image (PIL, array or tensor) or a text, alone or in a
            tuple before its label. By default `loader.show_example`, or `dataset[index]`.
        labels: Each example's label, by dataset index. Adds the table of classes.
        classes: The names of integer labels.
        count: The maximum number of examples in each gallery.
    """
    count = check_integer("count", count, 1)
    table = get_recorded_table(loader)
    losses, sample_counts = table.last_losses, table.sample_counts
    encoded_labels = None if labels is None else encode_labels(labels, len(losses))
    stats, history = loader.stats(), loader.history

    def format_label(label: object) -> str | None:
        if classes is not None and isinstance(label, int) and 0 <= label < len(classes):
            return str(classes[label])
        return None if label is None else format_value(label)

    @cache
    def build_gallery_item(index: int) -> dict[str, object]:
        preview = _load_preview(loader, show, index)
        label = preview.label
        if encoded_labels is not None:
            label = encoded_labels.values[encoded_labels.codes[index]]
        return preview._asdict() | {
            "index": index,
            "label": format_label(label),
            "loss": losses[index],
            "sample_count": sample_counts[index],
        }

    suspects = likely_label_errors(loader, count)
    suspects = filter_label_errors(suspects, losses, encoded_labels, history)
    hardest = find_highest(losses, count + len(suspects))
    indices_by_gallery = {
        "suspects": suspects,
        "hardest": hardest[~np.isin(hardest, suspects)][:count],
        "easiest": find_highest(-losses, count),
    }
    with preserve_random_state():
        galleries = {
            name: [build_gallery_item(index) for index in indices.tolist()]
            for name, indices in indices_by_gallery.items()
        }
    class_rows = compute_class_fractions(encoded_labels, sample_counts) if encoded_labels else []
    class_count = len(class_rows)
    if class_count > _MAX_CLASS_ROWS:
        del class_rows[_MAX_CLASS_ROWS // 2 : -_MAX_CLASS_ROWS // 2]
    templates = Environment(
        loader=PackageLoader("sbloader._report", "."), autoescape=True, undefined=StrictUndefined
    )
    page = templates.get_template("page.html").render(
        rule=describe_rule(loader.rule),
        dataset_size=len(losses),
        stats=stats,
        verdict=compute_verdict(loader.rule, stats, history),
        curves=plot_curves(history) if history else {},
        loss_histogram=plot_loss_histogram(losses[~np.isnan(losses)]),
        sample_count_histogram=plot_sample_count_histogram(sample_counts),
        galleries=galleries,
        class_count=class_count,
        class_rows=[row._replace(label=format_label(row.label)) for row in class_rows],
    )
    Path(path).write_text(page, encoding="utf-8", errors="xmlcharrefreplace")


def _load_preview(
    loader: Selector[Any], show: Callable[[int], object] | None, index: int
) -> Preview:
    if show is not None:
        return build_preview(show(index))
    dataset = getattr(loader, "dataset", None)
    load_example = getattr(dataset, "__getitem__", lambda index: None)
    if loader.show_example is None:
        return build_preview(load_example(index))
    preview = build_preview(loader.show_example(index))
    if preview.label is None:  # decoded text has none
        return preview._replace(label=split_example(load_example(index))[1])
    return preview
