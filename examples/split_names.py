"""Recognises the files and directories of a dataset's splits by name."""

import re
from collections.abc import Iterable
from pathlib import Path

from examples.settings import InputError

_SPLIT_NAME = re.compile(
    r"(?:.*[-_. ])?(train|test|dev|val|eval|holdout)(?:ing|id|idation|uation)?"
    r"(?:[-_ ]?(?:set|data|split|images))?"
)


def parse_split_name(name: str) -> str | None:
    """Return "train" for `Training`, `train_set` or `seg_train`, and so on; otherwise None."""
    match = _SPLIT_NAME.fullmatch(name.lower())
    return match[1] if match else None


def find_split(paths: Iterable[Path], split: str) -> Path | None:
    """Return the path that is named after `split`. An exact name takes precedence."""
    matches = sorted(path for path in paths if parse_split_name(path.stem) == split)
    matches = [path for path in matches if path.stem.lower() == split] or matches
    if len(matches) > 1:
        raise InputError(
            f"{matches[0]} and {matches[1]} could both be the {split} split. Rename or move one."
        )
    return matches[0] if matches else None
