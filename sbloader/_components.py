"""Everything that depends on the rule and is checkpointed, built and restored as a unit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self, cast

from sbloader._arrays import Indices
from sbloader._distributed import ProcessGroup
from sbloader._losses.store import LossStore
from sbloader._rules import BUILT_IN_RULES, PoolRule, Rule, describe_rule
from sbloader._rules.base import get_rule_attributes
from sbloader._selection.base import Selection
from sbloader._selection.online import OnlineSelection
from sbloader._selection.planned import PlannedSelection
from sbloader._selection.pools import PoolSampler
from sbloader._selection.scorer import Scorer
from sbloader._selection.stream import StreamSelection
from sbloader._source import IndexedSource, Source, StreamSource
from sbloader._statistics import Statistics
from sbloader._validation import check_keep


@dataclass(frozen=True)
class Components[Batch]:
    rule: Rule
    statistics: Statistics
    store: LossStore
    selection: Selection[Batch]

    @classmethod
    def build(
        cls,
        source: Source[Batch],
        rule: Rule,
        score: Callable[[Batch], object] | None,
        lengths: Indices | None,
    ) -> Self:
        """Choose the selection algorithm for `source` and `rule`. The table starts empty."""
        if not isinstance(rule, Rule):
            raise TypeError(f"rule must be a rule object, such as Prioritized(0.5), got {rule!r}.")
        check_keep(rule.keep)
        name, is_stream = type(rule).__name__, source.get_layout().dataset_size is None
        if is_stream and rule.keep < 1 and not isinstance(rule, PoolRule):
            raise ValueError(
                f"{name} stores losses by dataset index, which a stream (IterableDataset) lacks. "
                "Use SelectiveBackprop or Katharopoulos, or a map-style dataset."
            )
        if lengths is not None and isinstance(rule, PoolRule):
            raise ValueError(
                f"{name} selects from loaded batches, so lengths= cannot regroup them. Use a rule "
                "on stored losses, such as the default."
            )
        statistics, scorer, pool_sampler = Statistics(), None, None
        if isinstance(rule, PoolRule) or rule.refresh_every is not None:
            if score is None:
                raise ValueError(
                    f"{name} runs forward passes of its own. Pass score=, a function that returns "
                    "one loss per example: score(model, batch), with model=, for a "
                    "SelectiveLoader, or score(indices) for a SelectiveSampler."
                )
            scorer = Scorer(score, statistics)
            if isinstance(rule, PoolRule) and rule.keep < 1:
                pool_sampler = PoolSampler(source, rule, scorer)
        store, indexed = LossStore(rule.memory, statistics), cast(IndexedSource[Batch], source)
        selection: Selection[Batch]
        if is_stream:
            stream = cast(StreamSource[Batch], source)
            selection = StreamSelection(stream, pool_sampler, store, statistics)
        elif pool_sampler is not None:
            selection = OnlineSelection(indexed, pool_sampler, store, statistics)
        else:
            selection = PlannedSelection(indexed, rule, scorer, store, statistics, lengths)
        return cls(rule, statistics, store, selection)

    def state_dict(self) -> dict[str, object]:
        return {
            "rule": describe_rule(self.rule),
            "rule_attributes": [get_rule_attributes(self.rule)],
            "rule_class_attributes": _describe_class_attributes(self.rule),
            "selection": self.selection.state_dict(),
            "records": self.store.table.state_dict(),
            "statistics": self.statistics.state_dict(),
        }

    def load_state_dict(
        self, state: Mapping[str, Any], dataset_size: int, table_group: ProcessGroup
    ) -> None:
        check_state_matches("rule", state["rule"], describe_rule(self.rule))
        if (saved := state["rule_class_attributes"]) is not None:
            check_state_matches("rule", saved, _describe_class_attributes(self.rule))
        self.store.table.load_state_dict(state["records"], dataset_size)
        self.selection.load_state_dict(state["selection"], table_group)
        self.statistics.load_state_dict(state["statistics"])


def check_state_matches(name: str, saved: object, current: object) -> None:
    if saved != current:
        raise ValueError(
            f"The state was saved with {name} {saved}, but the {name} is now {current}. Resume "
            f"with the same {name}, or start without this state."
        )


def restore_rule(state: Mapping[str, Any]) -> Rule:
    """Return the built-in rule that `state` was saved with."""
    (attributes,) = state["rule_attributes"]
    for rule_type in BUILT_IN_RULES:
        if state["rule"].startswith(f"{rule_type.__name__}("):
            return rule_type(**{field.name: attributes[field.name] for field in fields(rule_type)})
    raise ValueError(
        f"The state was saved with rule {state['rule']}, which is not built in. Pass that rule to "
        "the loader."
    )


def _describe_class_attributes(rule: Rule) -> str:
    return f"keep={rule.keep:g}, memory={rule.memory:g}, refresh_every={rule.refresh_every}"
