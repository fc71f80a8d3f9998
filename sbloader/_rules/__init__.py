"""Selection rules: pure functions from scores to expected counts and loss weights."""

from sbloader._rules.adaptive import Adaptive
from sbloader._rules.base import Choice, PoolRule, Rule, Uniform, apply_rule, describe_rule
from sbloader._rules.prioritized import Prioritized
from sbloader._rules.published import Katharopoulos, SelectiveBackprop, StaleSB

BUILT_IN_RULES = (Adaptive, Katharopoulos, Prioritized, SelectiveBackprop, StaleSB, Uniform)

__all__ = [
    "BUILT_IN_RULES",
    "Adaptive",
    "Choice",
    "Katharopoulos",
    "PoolRule",
    "Prioritized",
    "Rule",
    "SelectiveBackprop",
    "StaleSB",
    "Uniform",
    "apply_rule",
    "describe_rule",
]
