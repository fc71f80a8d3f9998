"""Selection under the Hugging Face `Trainer` and its subclasses, with the loss left as it is."""

from sbloader.integrations.transformers._padding import merge_padded
from sbloader.integrations.transformers._trainer import SelectiveTrainer, SelectiveTrainerMixin

__all__ = ["SelectiveTrainer", "SelectiveTrainerMixin", "merge_padded"]
