"""Selection, and resolution and depth scheduling under Lightning's `Trainer.fit`."""

from sbloader.integrations.lightning._depth import DepthCallback
from sbloader.integrations.lightning._resolution import ResolutionCallback
from sbloader.integrations.lightning._selection import SelectionCallback

__all__ = ["DepthCallback", "ResolutionCallback", "SelectionCallback"]
