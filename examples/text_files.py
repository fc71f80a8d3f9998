"""Reads CSV and TSV files of text and labels."""

import csv
import io
import logging
from functools import lru_cache
from pathlib import Path

import pandas as pd

from examples.settings import InputError
from examples.split_names import find_split
from examples.task import DataSplits, Split, split_holdout

_COLUMN_NAMES = {
    "text": ["text", "sentence", "review", "content"],
    "label": ["label", "labels", "class", "category", "sentiment", "target"],
}
_MISSING_LABEL = r"|nan?|null|#?n/a|<na>|\\n|#.*[!?]"  # includes R, SQL and spreadsheet errors
_MAX_HEADER_LINE = 20

ColumnNames = dict[str, list[str]]


class _NoLabelsError(InputError):
    """A table without a label column, or without any label in it."""


@lru_cache(maxsize=1)
def read_texts(path: str, text_column: str | None, label_column: str | None) -> DataSplits:
    """Read one table and hold out a fifth, or a directory with a table for each split."""
    root, options = Path(path), {"text": text_column, "label": label_column}
    names = _COLUMN_NAMES | {role: [name.casefold()] for role, name in options.items() if name}
    files = [file for file in root.glob("[!.~]*") if file.suffix.lower() in (".csv", ".tsv")]
    if not (train_path := root if root.is_file() else find_split(files, "train")):
        raise InputError(f"{root} is neither a file nor a directory with a train.csv or train.tsv.")
    tables = [_read_table(train_path, names)]
    held_out = (find_split(files, split) for split in ("dev", "val", "eval", "test", "holdout"))
    if test_path := next(filter(None, held_out), None):
        try:
            tables.append(_read_table(test_path, names))
        except _NoLabelsError as error:
            logging.warning("%s Holding out a fifth of %s instead.", error, train_path)
    rows = pd.concat(tables)
    if len(singletons := rows.drop_duplicates("label", keep=False)[:5]):
        raise InputError(
            f"{root} has labels that occur only once, as in a typo or a row of totals: "
            f"{dict(zip(singletons.label, singletons.text.str[:40], strict=True))}. "
            "Correct or remove those rows."
        )
    classes = sorted(tables[0].label.unique())
    if unknown := sorted(set(rows.label.unique()) - set(classes)):
        raise InputError(f"{test_path} has labels that no training row has: {unknown}. Fix them.")
    splits = [
        Split(table.text.to_numpy(object), pd.Index(classes).get_indexer(table.label).astype(int))
        for table in tables
    ]
    train, test = splits if len(splits) == 2 else split_holdout(splits[0], 0.2)
    return DataSplits(train, test, classes)


def _read_table(path: Path, names: ColumnNames) -> pd.DataFrame:
    """Return the columns `text` and `label`, indexed by row number as a spreadsheet shows it."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). Save it as CSV UTF-8.") from error
    header_row, separator, header = _find_header(path, lines, names)
    text_index, label_index = (_find_column(path, header, role, names[role]) for role in names)
    try:
        cells = _parse_cells(lines[header_row:], separator, len(header))
    except pd.errors.ParserError as error:
        raise InputError(
            f"{path} has a stray quote ({str(error).strip()}, counted from the header). "
            "Put the cell in quotes and double the quotes inside it."
        ) from error
    cells.index += header_row + 1
    is_header = (
        cells.iloc[:, :-1].apply(lambda column: column.str.casefold()).eq(header).all(axis=1)
    )
    cells = cells[cells.ne("").any(axis=1) & ~is_header]

    if cells.empty:
        raise InputError(f"{path} has a header but no rows.")
    texts, labels = cells[text_index], _normalize_labels(cells[label_index])
    if texts.eq("").all():
        raise InputError(f"The text column of {path} is empty. Name another with --text-column.")
    is_missing = labels.str.fullmatch(_MISSING_LABEL) | (labels.eq("-") & ~labels.eq("+").any())
    if (is_missing | labels.eq("-1")).all():  # -1 hides the labels of public test sets
        raise _NoLabelsError(f"{path} has no labels in its column {header[label_index]!r}.")
    errors = {
        "a stray quote joins it to the next rows. Put the cell in quotes and double the quotes "
        "inside it.": _find_joined_rows(cells, separator, text_index, label_index),
        f"more cells than the header's {len(header)}. Put quotes around text that contains "
        f"{separator!r}.": cells.index[cells[len(header)].ne("")],
        "no label. Add one or remove the row.": cells.index[is_missing],
    }
    for message, row_numbers in errors.items():
        if len(row_numbers):
            raise InputError(f"{path}, row {row_numbers[0]}: {message}")
    return pd.DataFrame({"text": texts, "label": labels})


def _find_header(path: Path, lines: list[str], names: ColumnNames) -> tuple[int, str, list[str]]:
    """Return the header's row number, the separator, and the column names in lower case."""
    for row_number, line in enumerate(lines[:_MAX_HEADER_LINE], 1):
        for separator in "\t,;|":
            cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
            header = [cell.strip().casefold() for cell in cells]
            if all(set(candidates) & set(header) for candidates in names.values()):
                return row_number, separator, header
    raise _NoLabelsError(
        f"{path} has no header with a text column ({', '.join(names['text'])}) and a label column "
        f"({', '.join(names['label'])}); it begins {lines[0][:60]!r}. Add a header, or name the "
        "columns with --text-column and --label-column."
    )


def _find_column(path: Path, header: list[str], role: str, candidates: list[str]) -> int:
    """Return the column's index. The first candidate takes precedence; the others are equal."""
    matches = [name for name in header if name == candidates[0]]
    matches = matches or [name for name in header if name in candidates]
    if len(matches) > 1:
        raise InputError(
            f"{path} has several columns that could be the {role}: {', '.join(matches)}. "
            f"Name one with --{role}-column, or rename the others."
        )
    return header.index(matches[0])


def _parse_cells(lines: list[str], separator: str, column_count: int) -> pd.DataFrame:
    """Return `column_count + 1` columns of stripped strings. The last has any excess cell."""
    # TSV writers often leave quotes unescaped. If each line is a complete row, none spans lines.
    tab_counts = {line.count("\t") for line in lines if line.strip()}
    has_literal_quotes = separator == "\t" and tab_counts == {column_count - 1}
    cells = pd.read_csv(
        io.StringIO("\n".join([separator * column_count, *lines])),
        sep=separator,
        header=0,
        names=range(column_count + 1),
        usecols=range(column_count + 1),
        index_col=False,
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if has_literal_quotes else csv.QUOTE_MINIMAL,
    )
    if has_literal_quotes:
        cells = cells.apply(_unquote_cells)
    return cells.apply(lambda column: column.str.strip())


def _unquote_cells(column: pd.Series) -> pd.Series:
    is_quoted = column.str.fullmatch(r'"([^"]|"")*"')
    return column.mask(is_quoted, column.str[1:-1].str.replace('""', '"'))


def _find_joined_rows(
    cells: pd.DataFrame, separator: str, text_index: int, label_index: int
) -> list[int]:
    """Return the rows that span lines although their first two lines each have a known label."""
    labels = set(cells[label_index].unique()) - {""}
    # Count from the end of the line if the text, which may contain separators, comes first.
    index = label_index - (cells.shape[1] - 1) * (text_index < label_index)
    is_multiline = cells.apply(lambda column: column.str.contains("\n")).any(axis=1)
    return [
        row_number
        for row_number, *values, _ in cells[is_multiline].itertuples()
        if all(
            labels.intersection(cell.strip() for cell in line.split(separator)[index:][:1])
            for line in separator.join(values).split("\n")[:2]
        )
    ]


def _normalize_labels(labels: pd.Series) -> pd.Series:
    """Give each class one spelling: `Good` equals `good`, and `1.0` equals `1`."""
    labels = labels.str.normalize("NFKC").str.casefold()
    return labels.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)
