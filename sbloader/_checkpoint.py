"""The stored format of a state: array encoding, field validation and migrations.

Default `torch.load` accepts the result. Its dicts have the same keys from construction on, and
values of varying structure are tuples, which torch.distributed.checkpoint treats as opaque.
"""

import ast
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sbloader._arrays import to_numpy

FORMAT = "sbloader"
VERSION = 2

_ARRAY_TAG = "__array__"
_PIECE_BYTES = 1 << 28  # the pickle protocol of torch.save is limited to 4 GiB an object
# torch.save needs about five times the size of a bytes object, and no extra memory for a tensor.
_MIN_TENSOR_BYTES = 1 << 20


def is_state(value: object) -> bool:
    """Return whether `value` came from the `state_dict()` of a loader or sampler."""
    return isinstance(value, Mapping) and value.get("format") == FORMAT


def encode_state(state: Mapping[str, object]) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, **_encode(state)}


def decode_state(state: object) -> dict[str, Any]:
    """Return a deep copy of `state` in the current version, with its arrays restored."""
    if not isinstance(state, Mapping) or not is_state(state):
        raise ValueError("This is not an sbloader state. Pass what state_dict() returned.")
    if state.get("version") not in (1, VERSION):
        raise ValueError(
            f"The state has format version {state.get('version')}, and this sbloader reads up to "
            f"version {VERSION}. Upgrade sbloader."
        )
    decoded: dict[str, Any] = _decode(state)
    return _migrate_version_1(decoded) if state["version"] == 1 else decoded


def read_field(state: Mapping[str, object], key: str, expected_type: Any) -> Any:
    value = state[key]
    if not isinstance(value, expected_type):
        raise TypeError(f"{key!r} has type {type(value).__name__}")
    return value


def read_array(
    state: Mapping[str, object], key: str, dtype_kinds: str, length: int | None = None
) -> NDArray[Any]:
    array: NDArray[Any] = read_field(state, key, np.ndarray)
    if array.ndim != 1 or array.dtype.kind not in dtype_kinds or length not in (None, len(array)):
        raise TypeError(f"{key!r} has dtype {array.dtype} and shape {array.shape}")
    return array


def _encode(value: object) -> Any:
    if isinstance(value, np.ndarray):
        data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        # An empty array has no pieces: torch.load rejects an empty bytes object.
        pieces = [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]
        torch = sys.modules.get("torch") if len(data) >= _MIN_TENSOR_BYTES else None
        copies = [torch.from_numpy(piece.copy()) if torch else piece.tobytes() for piece in pieces]
        return _ARRAY_TAG, value.dtype.str, list(value.shape), copies
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_encode, value))
    return value


def _decode(value: Any) -> Any:
    if isinstance(value, Mapping) and _ARRAY_TAG in value:  # version 1
        return _decode((_ARRAY_TAG, value[_ARRAY_TAG], value["shape"], value["pieces"]))
    match value:
        case (str(tag), dtype, shape, pieces) if tag == _ARRAY_TAG:
            data = bytearray().join(p if isinstance(p, bytes) else to_numpy(p).data for p in pieces)
            return np.frombuffer(data, dtype).reshape(shape)
        case Mapping():
            return {key: _decode(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_decode, value))
    return value


def _migrate_version_1(state: dict[str, Any]) -> dict[str, Any]:
    progress, plan, records = state["progress"], state["plan"], state["records"]
    step_count = plan["steps"] if plan else None
    if plan:
        order, cut = plan["order"], plan["cut"]
        is_regular = isinstance(cut, int)
        plan = {
            "order": order,
            "bounds": np.arange(0, len(order) + 1, cut) if is_regular else cut,
            # Version 1 stored the weights by dataset index.
            "weights": None if plan["weights"] is None else plan["weights"][order],
            "is_weighted": plan["weights"] is not None,
            "steps": step_count,
            "unfiltered": plan["unfiltered"],
            "has_selected": plan["weights"] is not None,
        }
    is_finished = progress["epoch"] < 0 or (
        progress["whole"] and not (plan and progress["recorded"])
    )
    if not len(records["average"]):  # version 1 kept none for a rule without memory
        records["average"] = records["last"].copy()
    call = ast.parse(state["rule"], mode="eval").body
    attributes = {k.arg: ast.literal_eval(k.value) for k in getattr(call, "keywords", [])}
    tally = records["tally"]
    tally["examples_baseline"] = tally["examples_trained"] / attributes.get("keep", 1)
    return state | {
        "rule_attributes": [attributes],
        "rule_class_attributes": None,  # unknown
        "progress": {
            "epoch": progress["epoch"],
            "label": progress["epoch"] if progress["label"] is None else progress["label"],
            "position": progress["position"],
            "steps": step_count,
            "step_limit": None,
            "finished": is_finished or progress["position"] == step_count,
            "ranks": state["plan"] and state["plan"]["ranks"],
            "batch_size": state["plan"] and (cut if is_regular else 1),
        },
        "selection": {
            "plan": [plan],
            "refreshed": progress["refreshed"],
            "rule_states": state["rule_states"],
        },
        "statistics": {"tally": tally, "epoch": [None], "history": []},
    }
