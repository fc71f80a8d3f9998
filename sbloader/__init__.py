"""Train on the examples that are worth a backward pass."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from sbloader._checkpoint import is_state
from sbloader._label_errors import likely_label_errors
from sbloader._rules import (
    Adaptive,
    Choice,
    Katharopoulos,
    PoolRule,
    Prioritized,
    Rule,
    SelectiveBackprop,
    StaleSB,
    Uniform,
)
from sbloader._sampler import SelectiveSampler
from sbloader._speedup.measurement import measure_speedup

if TYPE_CHECKING:
    from sbloader._report import report
    from sbloader.torch import (
        DepthScheduler,
        ResolutionScheduler,
        SelectiveLoader,
        logit_gradient_norm,
    )

__version__ = "0.2.0"
__all__ = [
    "Adaptive",
    "Choice",
    "DepthScheduler",
    "Katharopoulos",
    "PoolRule",
    "Prioritized",
    "ResolutionScheduler",
    "Rule",
    "SelectiveBackprop",
    "SelectiveLoader",
    "SelectiveSampler",
    "StaleSB",
    "Uniform",
    "is_state",
    "likely_label_errors",
    "logit_gradient_norm",
    "measure_speedup",
    "report",
]

# Names that need an optional extra are imported on first use.
_EXTRA_BY_NAME = {
    "DepthScheduler": "torch",
    "ResolutionScheduler": "torch",
    "SelectiveLoader": "torch",
    "logit_gradient_norm": "torch",
    "report": "report",
}
_MODULE_BY_EXTRA = {"torch": "sbloader.torch", "report": "sbloader._report"}
_REQUIREMENTS_BY_EXTRA = {"torch": ["torch"], "report": ["jinja2", "matplotlib", "PIL"]}

if not TYPE_CHECKING:
    # `from sbloader import *` imports the names whose extra is installed.
    __all__ = [
        name
        for name in __all__
        if all(map(find_spec, _REQUIREMENTS_BY_EXTRA.get(_EXTRA_BY_NAME.get(name), [])))
    ]

    def __getattr__(name: str) -> object:
        if name not in _EXTRA_BY_NAME:
            raise AttributeError(f"module 'sbloader' has no attribute {name!r}")
        extra = _EXTRA_BY_NAME[name]
        try:
            return getattr(import_module(_MODULE_BY_EXTRA[extra]), name)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"sbloader.{name} needs {error.name}: install sbloader with its [{extra}] extra."
            ) from error
