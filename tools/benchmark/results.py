"""The result file: one JSON line for each finished job."""

import json
from pathlib import Path

import pandas as pd

from examples.settings import InputError
from tools.benchmark.jobs import Row

FORMAT_VERSION = 1


def read_rows(path: Path) -> dict[str, Row]:
    """Return the rows by job key. A line that a killed run left incomplete is ignored."""
    rows = {}
    for line in path.read_text().splitlines() if path.exists() else []:
        try:
            row = json.loads(line)
        except json.JSONDecodeError:
            continue
        if row.get("version") != FORMAT_VERSION or "key" not in row:
            raise InputError(f"{path} is not a result file of this benchmark. Pass another --out.")
        rows[row["key"]] = row
    return rows


def append_row(path: Path, row: Row) -> None:
    has_incomplete_line = path.exists() and path.read_text()[-1:] not in ("", "\n")
    with path.open("a") as file:
        file.write(
            "\n" * has_incomplete_line + json.dumps({"version": FORMAT_VERSION} | row) + "\n"
        )


def load_results(path: Path) -> pd.DataFrame:
    """Return each method's test runs in its latest configuration, with normalized timings.

    `seconds` becomes the time at the workload's median machine speed; `raw_seconds` is as measured.
    """
    rows = [row for row in read_rows(path).values() if row["stage"] != "tune"]
    if not rows:
        raise InputError(f"{path} has no test results. Run the benchmark without --no-run.")
    frame = pd.DataFrame([{"configuration": ""} | row for row in rows])
    latest = frame.groupby(["workload", "method"])["configuration"].transform("last")
    frame = frame[frame["configuration"] == latest].replace({"method": {"plain": "baseline"}})
    frame = frame.drop_duplicates(
        ["workload", "method", "epochs", "seed", "label_noise"], keep="last"
    )
    step_seconds = (frame["seconds"] / frame["plain_steps"]).groupby(frame["workload"])
    frame = frame.assign(
        raw_seconds=frame["seconds"], step_seconds=step_seconds.transform("median")
    )
    return frame.assign(seconds=frame["step_seconds"] * frame["plain_steps"])
